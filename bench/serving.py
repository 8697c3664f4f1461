"""Times `foretree serve` against the library, and loads it with mixed requests from many clients on loopback."""

import argparse
import http.client
import itertools
import json
import operator
import random
import re
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import uvicorn

import foretree
from foretree.bench.prompts import BUILT_IN, read_cases
from foretree.server.app import ServerOptions, create_app

CHATS = [[{"role": "user", "content": case.prompt}] for case in read_cases(BUILT_IN) if len(case.prompt) < 250]
MALFORMED = ["{", "[]", '{"messages": 3}', '{"messages": [{}]}', json.dumps({"messages": CHATS[0], "top_p": 9})]


def post(port: int, body: str, route: str = "chat/completions") -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", f"/v1/{route}", body)
    return connection


def ask(port: int, **request: Any) -> tuple[int, str]:
    with closing(post(port, json.dumps(request))) as connection:
        response = connection.getresponse()
        if response.status != 200:
            return response.status, ""
        if not request.get("stream"):
            return 200, json.load(response)["choices"][0]["message"]["content"]
        events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
        return 200, "".join(event["choices"][0]["delta"]["content"] for event in events)


def respond(port: int, **request: Any) -> str:
    with closing(post(port, json.dumps(request | {"stream": True}), "responses")) as connection:
        events = [json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: ")]
    return "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta")


def overhead(model: foretree.Model) -> None:
    """All use one model, since two copies of the weights can differ in speed by more than the server costs."""
    options = ServerOptions("model", api_key=None, capacity=8, max_body=1 << 20, origins=[])
    server = uvicorn.Server(uvicorn.Config(create_app(model, options), log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        pool.submit(server.run, [listener])
        port = listener.getsockname()[1]
        runs = {
            "library": lambda messages: model.generate(messages, max_tokens=64).content,
            "/v1/chat/completions": lambda messages: ask(port, messages=messages, max_tokens=64, stream=True)[1],
            "/v1/responses": lambda messages: respond(port, input=messages, max_output_tokens=64),
        }
        orders, seconds = itertools.cycle(itertools.permutations(runs)), {name: [] for name in runs}
        try:
            for messages in CHATS * 6:
                texts = set()
                for name in next(orders):
                    model.reset()
                    start = time.perf_counter()
                    texts.add(runs[name](messages))
                    seconds[name].append(time.perf_counter() - start)
                assert len(texts) == 1
        finally:
            server.should_exit = True
    library = seconds.pop("library")
    for route, times in seconds.items():
        ratio = statistics.median(map(operator.truediv, times, library))
        print(f"streaming through {route} takes {ratio:.3f}x the library's time (median)", flush=True)


def soak(port: int, pid: int, model: foretree.Model, count: int, clients: int) -> None:
    kinds = [{}, {"temperature": 0.8, "seed": 5}, {"regex": "[A-Za-z ]{5,30}"}, {"stop": " the"}]
    cases = [(messages, {"max_tokens": 8} | kind) for messages in CHATS for kind in kinds]
    expected = [model.generate(messages, drafter="off", **options).content for messages, options in cases]
    megabytes = []

    def one(number: int) -> str:
        chooser = random.Random(number)
        if number % (count // 10 or 1) == 0:
            megabytes.append(int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) // 1000)
        (messages, options), text = chooser.choice(list(zip(cases, expected, strict=True)))
        if (roll := chooser.random()) < 0.1:
            with closing(post(port, chooser.choice(MALFORMED))) as connection:
                return f"malformed, {connection.getresponse().status}"
        if roll < 0.2:
            with closing(post(port, json.dumps({"messages": messages, "stream": roll < 0.15, "ignore_eos": True}))):
                time.sleep(chooser.random())
                return "abandoned"
        status, answer = ask(port, messages=messages, stream=roll < 0.6, **options)
        return f"status {status}" if status != 200 else "right text" if answer == text else "WRONG TEXT"

    with ThreadPoolExecutor(clients) as pool:
        outcomes = Counter(pool.map(one, range(count)))
    print(dict(outcomes), "\nthe server's memory along the way, in MB:", *megabytes)
    if outcomes.keys() - {"right text", "abandoned", "malformed, 400", "status 503"}:
        sys.exit("some requests went wrong")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    command = [sys.executable, "-m", "foretree", "serve", args.bundle, "--port", "0", "--threads", str(args.threads)]
    with subprocess.Popen([*command, "--no-request-log"], stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.findall(r":(\d+)/v1", server.stderr.readline())[0])
            with foretree.load(args.bundle, threads=args.threads) as model:
                overhead(model)
                if args.requests:
                    soak(port, server.pid, model, args.requests, args.clients)
        finally:
            server.terminate()
            print(server.stderr.read(), end="", file=sys.stderr)


if __name__ == "__main__":
    main()
