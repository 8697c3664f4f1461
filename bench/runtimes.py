"""The native runtime beside the Python one: speed in a loaded model and in a new process, then start and memory."""

import argparse
import ctypes
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from ctypes import byref, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p, sizeof
from pathlib import Path
from typing import Any, NamedTuple

from race import chosen_prompts

import foretree
from foretree.bench.prompts import BUILT_IN

Chat = list[dict[str, str]]
CONTESTANTS = [(runtime, drafter) for runtime in ("python", "native") for drafter in ("off", "auto")]


class Answer(NamedTuple):
    text: str
    rate: float  # the tokens after the first, over the time after it
    first_seconds: float
    peak_bytes: int = 0


def struct(**fields: Any) -> Callable[..., Any]:
    """As foretree.h declares it. An array stands for a run of fields that stay as they are."""
    kind = type("Struct", (ctypes.Structure,), {"_fields_": [("size", c_size_t), *fields.items()]})
    return lambda **values: kind(size=sizeof(kind), **values)


LoadOptions = struct(threads=c_int32, rest=c_int32 * 2)
Info = struct(texts=c_char_p * 7, weight_bytes=c_uint64, cache_bytes=c_uint64, counts=c_int32 * 4)
Message = struct(role=c_char_p, content=c_char_p)
Prompt = struct(text=c_char_p, messages=c_void_p, message_count=c_size_t, rest=c_int64 * 3)
Options = struct(
    max_tokens=c_int64, seed=c_uint64, temperature=c_double, others=c_int64 * 13, ignore_eos=c_int32, plain=c_int32,
    callbacks=c_void_p * 3,
)  # fmt: skip
Result = struct(
    text=c_char_p, length=c_size_t, tokens=c_void_p, count=c_size_t, others=c_int64 * 4, first=c_double, all=c_double
)


class NativeModel:
    def __init__(self, args: argparse.Namespace) -> None:
        self._library, self._model = ctypes.CDLL(str(args.build.resolve() / "libforetree.so")), c_void_p()
        self._library.foretree_last_error.restype = c_char_p
        self._call("load", bytes(args.bundle), byref(LoadOptions(threads=args.threads)), byref(self._model))
        self._call("get_info", self._model, byref(info := Info()))
        self._args, self.weight_bytes = args, info.weight_bytes

    def answer(self, chat: Chat, drafter: str) -> Answer:
        given = [Message(role=own["role"].encode(), content=own["content"].encode()) for own in chat]
        messages = (type(given[0]) * len(given))(*given)
        self._call("default_options", self._model, byref(options := Options()))
        options.max_tokens, options.temperature = self._args.max_tokens, self._args.temperature
        options.seed, options.plain = 0, drafter == "off"
        prompt = Prompt(messages=ctypes.addressof(messages), message_count=len(given))
        self._call("generate", self._model, byref(prompt), byref(options), byref(result := Result()))
        return Answer(result.text.decode(), (result.count - 1) / (result.all - result.first), result.first)

    def _call(self, name: str, *arguments: Any) -> None:
        if getattr(self._library, f"foretree_{name}")(*arguments):
            raise SystemExit(self._library.foretree_last_error().decode())


def loaded(args: argparse.Namespace, runtime: str) -> Callable[[Chat, str], Answer]:
    if runtime == "native":
        return NativeModel(args).answer
    model = foretree.load(args.bundle, threads=args.threads)

    def answer(chat: Chat, drafter: str) -> Answer:
        result = model.generate(chat, max_tokens=args.max_tokens, temperature=args.temperature, seed=0, drafter=drafter)
        first = result.stats.first_token_seconds
        return Answer(result.text, (len(result.tokens) - 1) / (result.stats.seconds - first), first)

    return answer


def in_a_new_process(args: argparse.Namespace, runtime: str, question: str, drafter: str) -> Answer:
    """Its first seconds run from the start of the process to its first byte."""
    program = [args.build / "foretree-run"] if runtime == "native" else [sys.executable, "-Pm", "foretree", "generate"]
    flags = f"--chat --stats --seed 0 --drafter {drafter} --threads {args.threads} --max-tokens {args.max_tokens}"
    command = [*program, args.bundle, question, *flags.split(), "--temperature", str(args.temperature)]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout and process.stderr
        text, first = process.stdout.read(1), time.perf_counter() - start
        while True:  # wait4 would report this process's own peak, which a child inherits
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = int(found[1]) * 1024
            if process.poll() is not None:
                break
            time.sleep(0.1)
        text, report = text + process.stdout.read(), process.stderr.read().decode()
    if not (rate := re.search(r"at ([\d.]+) a second", report)):
        raise SystemExit(report)
    return Answer(text.decode(), float(rate[1]), first, peak)


def race(title: str, answer: Callable[[str, Chat, str], Answer], prompts: list[tuple[str, Chat]]) -> None:
    answers: dict[tuple[str, str], list[Answer]] = {contestant: [] for contestant in CONTESTANTS}
    for task, chat in prompts:
        for (runtime, drafter), own in answers.items():
            time.sleep(0.2)  # until the last contestant's threads have stopped spinning
            own.append(answer(runtime, chat, drafter))
        print(task, *(f"{own[-1].rate:.1f}" for own in answers.values()), file=sys.stderr)
        if len({own[-1].text for own in answers.values()}) > 1:
            raise SystemExit("the texts differ")
    tasks = list(dict.fromkeys(task for task, _ in prompts))
    print(f"| {title} | {' | '.join(tasks)} | Mean | First token |\n|{' --- |' * (len(tasks) + 3)}")
    for (runtime, drafter), own in answers.items():
        by_task = [[one.rate for (its, _), one in zip(prompts, own, strict=True) if its == task] for task in tasks]
        rates = [f"{statistics.geometric_mean(rates):.1f}" for rates in [*by_task, [one.rate for one in own]]]
        first = statistics.geometric_mean(one.first_seconds for one in own)
        print(f"| {runtime}, drafter {drafter} | {' | '.join(rates)} | {first:.2f} s |")


def starts(args: argparse.Namespace) -> None:
    args.max_tokens, weights = 64, NativeModel(args).weight_bytes
    runs = [
        [in_a_new_process(args, own, "Why is the sky blue?", "auto") for own in ("python", "native")] for _ in range(7)
    ]
    for runtime, own in zip(("python", "native"), zip(*runs, strict=True), strict=True):
        first, peak = statistics.median(one.first_seconds for one in own), max(one.peak_bytes for one in own)
        print(f"{runtime}: first token after {first:.2f} s; {(peak - weights) / 1e6:.0f} MB beside weights")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--build", type=Path, default=Path("build"), help="the folder of libforetree and foretree-run")
    parser.add_argument("--only", nargs="+", choices=(parts := ["loaded", "new", "start"]), default=parts)
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--per-task", type=int, metavar="N", help="prompts of each task (default: all)")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    prompts = chosen_prompts(args.prompts, args.per_task)
    if "loaded" in args.only:  # a model for each, so that none finds another's prompt in its cache
        models = {contestant: loaded(args, contestant[0]) for contestant in CONTESTANTS}
        race("Loaded", lambda runtime, chat, drafter: models[runtime, drafter](chat, drafter), prompts)
    if "new" in args.only:
        race(
            "New process", lambda own, chat, drafter: in_a_new_process(args, own, chat[-1]["content"], drafter), prompts
        )
    if "start" in args.only:
        starts(args)


if __name__ == "__main__":
    main()
