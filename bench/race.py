"""Decode speed and time to first token, with drafting on and off, beside a llama.cpp server.

Each variant is a separate instance and answers each prompt once, in turn, so none has seen an answer
before and a slow minute hits them all. Decode speed is the tokens after the first over the time after it.
"""

import argparse
import json
import socket
import statistics
import subprocess
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from workloads import long_text

import foretree
from foretree.bench.prompts import BUILT_IN, read_cases

# Answers messages, yielding the text and the token count of each piece as it arrives.
Runner = Callable[[list[dict[str, str]]], Iterator[tuple[str, int]]]


def ours(args: argparse.Namespace, stack: ExitStack, drafter: str) -> Runner:
    model = stack.enter_context(foretree.load(args.bundle, threads=args.threads))
    options = {"max_tokens": args.max_tokens, "temperature": args.temperature, "seed": 1, "drafter": drafter}
    return lambda messages: ((chunk.text, len(chunk.tokens)) for chunk in model.stream(messages, **options))


def llama_cpp(args: argparse.Namespace, stack: ExitStack) -> Runner:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = (
        f"-t {args.threads} -c {max(4096, args.long + 256)} -np 1 --cache-ram 0 --host 127.0.0.1 --port {port}".split()
    )
    server = subprocess.Popen([args.llama_server, "-m", args.gguf, *command], stderr=subprocess.DEVNULL)
    stack.callback(server.kill)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while True:
        if server.poll() is not None:
            raise SystemExit("llama-server did not start")
        with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
            break
        time.sleep(0.1)

    def answer(messages: list[dict[str, str]]) -> Iterator[tuple[str, int]]:
        sampling = {"temperature": args.temperature, "seed": 1, "top_k": 0, "top_p": 1, "min_p": 0}
        body = {
            "messages": messages,
            "max_tokens": args.max_tokens,
            "stream": True,
            "timings_per_token": True,
            **sampling,
        }
        url, before = f"http://127.0.0.1:{port}/v1/chat/completions", 0
        with direct.open(
            urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        ) as lines:
            for event in (json.loads(line.removeprefix(b"data:")) for line in lines if b"predicted_n" in line):
                if (count := event["timings"]["predicted_n"]) > before:
                    yield event["choices"][0]["delta"].get("content") or "", count - before
                    before = count

    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--llama-server", type=Path, metavar="PROGRAM")
    parser.add_argument("--gguf", type=Path, help="the same model, for llama.cpp")
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--long", type=int, default=0, metavar="TOKENS", help="race on one prompt of this length instead"
    )
    args = parser.parse_args()
    cases = [(case.task, case.prompt) for case in read_cases(args.prompts)]
    if args.long:
        with foretree.load(args.bundle) as model:
            cases = [("long", long_text(model, args.long - 50) + "\nDescribe the text above at length.")]

    tokens, seconds = defaultdict(lambda: defaultdict(int)), defaultdict(lambda: defaultdict(float))
    first_token, texts = defaultdict(list), defaultdict(list)
    with ExitStack() as stack:
        runners = {"llama.cpp": llama_cpp(args, stack)} if args.llama_server else {}
        runners |= {drafter: ours(args, stack, drafter) for drafter in ("off", "auto")}
        for runner in runners.values():
            list(runner([{"role": "user", "content": "Name a colour."}]))
        for task, prompt in cases:
            for name, runner in runners.items():
                time.sleep(0.2)  # until the last variant's threads have stopped spinning
                start = time.perf_counter()
                pieces = [(time.perf_counter(), *piece) for piece in runner([{"role": "user", "content": prompt}])]
                first_token[name].append(pieces[0][0] - start)
                seconds[name][task] += pieces[-1][0] - pieces[0][0]
                tokens[name][task] += sum(count for *_, count in pieces[1:])
                texts[name].append("".join(text for _, text, _ in pieces))

    rates = {name: [tokens[name][task] / spent for task, spent in seconds[name].items()] for name in runners}
    means = {name: statistics.geometric_mean(own) for name, own in rates.items()}
    print("".join(f"{title:>11}" for title in ["tokens/s", *seconds["off"], "mean", "ratio", "first s"]))
    for name, mean in means.items():
        figures = [*rates[name], mean, mean / next(iter(means.values())), statistics.fmean(first_token[name])]
        print(f"{name:>11}" + "".join(f"{figure:11.2f}" for figure in figures))
    if texts["auto"] != texts["off"]:
        raise SystemExit("drafting changed the text")
    print("The text is the same with drafting on and off.")


if __name__ == "__main__":
    main()
