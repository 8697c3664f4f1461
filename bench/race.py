"""Decode speed and time to first token, with drafting on and off, beside llama.cpp and ONNX Runtime GenAI.

Each contestant is a separate instance and answers each prompt once, in turn, so none has seen an answer
before and a slow minute hits them all. Decode speed is the tokens after the first over the time after it.
"""

import argparse
import functools
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import peers
from workloads import chat, long_text

import foretree
from foretree.bench.machine import describe_machine, machine_facts
from foretree.bench.prompts import BUILT_IN, read_cases
from foretree.cli.tables import print_table

# Spec-Bench counts these categories of MT-Bench as one task.
MT_BENCH = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}


def contestants(
    args: argparse.Namespace, stack: ExitStack, model: foretree.Model
) -> dict[str, Callable[[], peers.Runner]]:
    """A name is that of a runtime, and after a plus how it speculates."""
    settings = peers.Settings(args.threads, max(4096, args.long + 256), args.max_tokens, args.temperature)

    def ours(drafter: str) -> peers.Runner:
        own = stack.enter_context(foretree.load(args.bundle, threads=args.threads))
        options = {"max_tokens": args.max_tokens, "temperature": args.temperature, "seed": 1, "drafter": drafter}
        return lambda messages: ((chunk.text, len(chunk.tokens)) for chunk in own.stream(messages, **options))

    found: dict[str, Callable[[], peers.Runner]] = {}
    for name, start, target, draft in [
        ("llama", functools.partial(peers.llama_cpp, stack, settings, args.llama_server), args.gguf, args.draft_gguf),
        ("genai", functools.partial(peers.genai, settings, model), args.genai, args.draft_genai),
    ]:
        if target:
            found[name] = functools.partial(start, target, None, False)
            found |= {f"{name}+draft": functools.partial(start, target, draft, False)} if draft else {}
            found[f"{name}+ngram"] = functools.partial(start, target, None, True)
    found |= {"foretree": functools.partial(ours, "off"), "foretree+auto": functools.partial(ours, "auto")}
    if unknown := set(args.only or []) - set(found):
        raise SystemExit(f"--only names {', '.join(sorted(unknown))}, but these flags give: {', '.join(found)}")
    return {name: start for name, start in found.items() if not args.only or name in args.only}


def chosen_prompts(path: Path, per_task: int | None) -> list[tuple[str, list[dict[str, str]]]]:
    """Evenly spaced within each task."""
    cases, by_task = read_cases(path), defaultdict(list)
    merged = MT_BENCH if {case.task for case in cases} >= MT_BENCH else set()
    for case in cases:
        prompt = chat(case.prompt) if isinstance(case.prompt, str) else case.prompt
        by_task["chat" if case.task in merged else case.task].append(prompt)
    counts = {task: min(per_task or len(own), len(own)) for task, own in by_task.items()}
    return [(task, own[at * len(own) // counts[task]]) for task, own in by_task.items() for at in range(counts[task])]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--llama-server", type=Path, default="llama-server", metavar="PROGRAM")
    parser.add_argument("--gguf", type=Path, help="the same model, for llama.cpp")
    parser.add_argument("--draft-gguf", type=Path, help="the same draft, for llama.cpp")
    parser.add_argument("--genai", type=Path, metavar="FOLDER", help="the same model, from GenAI's builder")
    parser.add_argument("--draft-genai", type=Path, metavar="FOLDER", help="the same draft, from GenAI's builder")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="contestants, such as llama+draft or foretree+auto")
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--per-task", type=int, metavar="N", help="prompts of each task (default: all)")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--long", type=int, default=0, metavar="TOKENS", help="race on one prompt of this length instead"
    )
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    tokens, seconds = defaultdict(Counter), defaultdict(lambda: defaultdict(float))
    first_token, texts = defaultdict(list), defaultdict(list)
    with ExitStack() as stack:
        model = stack.enter_context(foretree.load(args.bundle, threads=args.threads))
        print(describe_machine(machine_facts(model)), flush=True)
        cases = chosen_prompts(args.prompts, args.per_task)
        if args.long:
            cases = [("long", chat(long_text(model, args.long - 50) + "\nDescribe the text above at length."))]
        runners = {name: start() for name, start in contestants(args, stack, model).items()}
        for runner in runners.values():
            list(runner(chat("Name a colour, in one word.")))
        for task, messages in cases:
            for name, runner in runners.items():
                time.sleep(0.2)  # until the last contestant's threads have stopped spinning
                start = time.perf_counter()
                pieces = [(time.perf_counter(), *piece) for piece in runner(messages)]
                first_token[name].append(pieces[0][0] - start)
                seconds[name][task] += pieces[-1][0] - pieces[0][0]
                tokens[name][task] += sum(count for *_, count in pieces[1:])
                texts[name].append("".join(text for _, text, _ in pieces))
                print(f"{task}, {name}: {time.perf_counter() - start:.1f} s", file=sys.stderr)

    tasks = [task for task in dict(cases) if all(own[task] for own in tokens.values())]
    rates = {name: [tokens[name][task] / seconds[name][task] for task in tasks] for name in runners}
    lines, base = [["tokens/s", *tasks, "mean", "ratio", "first token", "same text"]], None
    for name, own in rates.items():
        mean, plain = statistics.geometric_mean(own), name.partition("+")[0]
        base, same = base or mean, "-"
        if plain != name and plain in runners:
            same = f"{sum(a == b for a, b in zip(texts[name], texts[plain], strict=True))}/{len(cases)}"
        figures = [f"{rate:.1f}" for rate in [*own, mean]]
        lines.append([name, *figures, f"{mean / base:.2f}x", f"{statistics.fmean(first_token[name]):.2f} s", same])
    print_table(lines)
    if {"foretree", "foretree+auto"} <= set(runners) and texts["foretree"] != texts["foretree+auto"]:
        raise SystemExit("drafting changed the text")


if __name__ == "__main__":
    main()
