"""Other runtimes as contestants: llama.cpp's server and ONNX Runtime GenAI, each plain and with its own speculation."""

import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import foretree

# Answers messages, yielding the text and the token count of each piece as it arrives.
Runner = Callable[[list[dict[str, str]]], Iterator[tuple[str, int]]]

# Short guesses, since an extra token costs much to verify on a CPU.
DRAFT_TOKENS = 3
LLAMA_NGRAMS = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7"
GENAI_NGRAMS = {"ngram_size": 3, "max_draft_tokens": 4}


class Settings(NamedTuple):
    threads: int
    context: int
    max_tokens: int
    temperature: float


def llama_cpp(
    stack: ExitStack, settings: Settings, program: Path, gguf: Path, draft: Path | None, ngrams: bool, *more: str
) -> Runner:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"-t {settings.threads} -c {settings.context} -np 1 --cache-ram 0 --host 127.0.0.1 --port {port}".split()
    if draft:
        flags += ["--spec-type", "draft-simple", "--spec-draft-n-max", str(DRAFT_TOKENS), "-md", str(draft)]
    flags += LLAMA_NGRAMS.split() if ngrams else []
    server = subprocess.Popen([program, "-m", gguf, *flags, *more], stderr=subprocess.DEVNULL)
    stack.callback(server.kill)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while True:
        if server.poll() is not None:
            raise SystemExit("llama-server did not start")
        with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
            break
        time.sleep(0.1)

    def answer(messages: list[dict[str, str]]) -> Iterator[tuple[str, int]]:
        body = {"messages": messages, "max_tokens": settings.max_tokens, "stream": True, "timings_per_token": True}
        body |= {"temperature": settings.temperature, "seed": 1, "top_k": 0, "top_p": 1, "min_p": 0}
        url, before = f"http://127.0.0.1:{port}/v1/chat/completions", 0
        with direct.open(
            urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        ) as lines:
            for event in (json.loads(line.removeprefix(b"data:")) for line in lines if b"predicted_n" in line):
                count, text = event["timings"]["predicted_n"], event["choices"][0]["delta"].get("content") or ""
                if count > before or text:
                    yield text, count - before
                    before = count

    return answer


def genai(settings: Settings, ours: foretree.Model, target: Path, draft: Path | None, ngrams: bool) -> Runner:
    """The folders are from GenAI's model builder. `ours` lends its tokenizer and template."""
    import onnxruntime_genai

    onnxruntime_genai.disable_telemetry_events()
    config = json.loads((target / "genai_config.json").read_text())
    # GenAI takes a target and its draft from one folder.
    with tempfile.TemporaryDirectory(dir=target.parent) as joined:
        for role, folder in {"decoder": target, "draft": draft}.items():
            if folder:
                config["model"][role] = _linked_model(folder, Path(joined, role), settings.threads, bool(draft))
        Path(joined, "genai_config.json").write_text(json.dumps(config))
        model = onnxruntime_genai.Model(joined)

    def answer(messages: list[dict[str, str]]) -> Iterator[tuple[str, int]]:
        prompt, parameters = ours.tokenize(messages), onnxruntime_genai.GeneratorParams(model)
        search: dict[str, Any] = {
            "max_length": len(prompt) + settings.max_tokens,
            "do_sample": settings.temperature > 0,
        }
        if settings.temperature:
            search |= {"temperature": settings.temperature, "random_seed": 1, "top_k": 0, "top_p": 1.0}
        parameters.set_search_options(**search)
        if draft or ngrams:
            parameters.set_speculative_options(**GENAI_NGRAMS if ngrams else {"max_draft_tokens": DRAFT_TOKENS})
        generator = onnxruntime_genai.Generator(model, parameters)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
            yield ours.detokenize([int(generator.get_next_tokens()[0])]), 1

    return answer


def _linked_model(folder: Path, to: Path, threads: int, takes_turns: bool) -> dict[str, Any]:
    to.mkdir()
    for path in folder.glob("model.onnx*"):
        os.link(path, to / path.name)
    described = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    described["session_options"]["intra_op_num_threads"] = threads
    if takes_turns:  # an idle session's threads must not spin on the other's cores
        described["session_options"]["session.force_spinning_stop"] = "1"
    return dict(described, filename=f"{to.name}/model.onnx")
