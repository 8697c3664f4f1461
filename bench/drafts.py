"""What a bundle's head or self-draft earns: alone, with shuffled states, and in `auto` against `auto` without it."""

import argparse
import json
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import foretree
from foretree.bench.prompts import BUILT_IN, read_cases, spread
from foretree.runtime.lanes import Lane


@contextmanager
def shuffled_states(model: foretree.Model) -> Iterator[None]:
    """Each token's state becomes that of a random earlier one. The target itself never reads them."""
    target, chooser = model._scheduler._loop.target, random.Random(0)
    commit, true_states = target.commit, {}

    def commit_and_shuffle(paths: dict[Lane, list[int]]) -> None:
        commit(paths)
        for lane, slots in paths.items():
            for position in range(len(lane.tokens) - len(slots), len(lane.tokens)):
                true_states[position] = lane.states[position].copy()
                lane.states[position] = true_states[chooser.randrange(1, position) if position > 1 else position]

    with mock.patch.object(target, "commit", commit_and_shuffle):
        yield


def tokens_per_round(results: list[foretree.Result]) -> float:
    return sum(len(result.tokens) - 1 for result in results) / sum(result.stats.rounds - 1 for result in results)


def rate(results: list[foretree.Result]) -> float:
    seconds = sum(result.stats.seconds - result.stats.first_token_seconds for result in results)
    return sum(len(result.tokens) - 1 for result in results) / seconds


def held_out(model: foretree.Model, head: Path) -> None:
    """The head is made to draft for the trainer's own text, which another quantization might not have written."""
    report = json.loads((head / "training.json").read_text())
    results = []
    for case in report["held_out"]:
        sampler_choice = iter(case["answer"])
        with mock.patch("foretree.runtime.sampler.Sampler.choose", lambda *_, own=sampler_choice: next(own)):
            options = {"max_tokens": len(case["answer"]), "logit_bias": {0: 1.0}, "tree": (1, 1, 1)}
            results.append(model.generate(case["prompt"], drafter="model", **options))
        assert results[-1].tokens == case["answer"]
    ours, theirs = tokens_per_round(results), report["tokens_per_round"]
    print(f"held out: {ours:.3f} tokens a round here, {theirs:.3f} in the trainer ({ours / theirs - 1:+.2%})")


def race(contestants: dict[str, tuple[foretree.Model, dict[str, Any]]], args: argparse.Namespace) -> None:
    """They take turns on each prompt, in rotating order, and each run starts from `reset`."""
    runs: dict[str, dict[str, list[foretree.Result]]] = {name: defaultdict(list) for name in contestants}
    names, sampling = list(contestants), {"max_tokens": args.max_tokens, "temperature": args.temperature, "seed": 1}
    for at, case in enumerate(spread(read_cases(args.prompts), args.limit)):
        prompt = [{"role": "user", "content": case.prompt}] if isinstance(case.prompt, str) else case.prompt
        for name in names[at % len(names) :] + names[: at % len(names)]:
            model, options = contestants[name]
            model.reset()
            with shuffled_states(model) if name == "shuffled" else nullcontext():
                runs[name][case.task].append(model.generate(prompt, **sampling, **options))
        assert len({tuple(own[case.task][-1].tokens) for own in runs.values()}) == 1, "drafting changed the text"
    for name, by_task in runs.items():
        speedups = {task: rate(own) / rate(runs["plain"][task]) for task, own in by_task.items()}
        results = [result for own in by_task.values() for result in own]
        print(
            f"{name:14}{tokens_per_round(results):5.2f} tokens a round, {rate(results):6.1f} a second, "
            f"{statistics.geometric_mean(speedups.values()):.2f}x plain:",
            ", ".join(f"{task} {speedup:.2f}" for task, speedup in speedups.items()),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--without", type=Path, metavar="BUNDLE", help="the same target, exported with no draft")
    parser.add_argument("--trained", type=Path, metavar="HEAD", help="only compare with this head's held-out figure")
    parser.add_argument("--tree", type=int, nargs="+", help="also draft this shape, with true and with shuffled states")
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    with ExitStack() as stack:

        def load(bundle: Path) -> foretree.Model:
            model = stack.enter_context(foretree.load(bundle, threads=args.threads))
            model.generate("Here are some colours:", max_tokens=32, ignore_eos=True)  # first touches of memory
            return model

        model = load(args.bundle)
        if args.trained:
            return held_out(model, args.trained)
        contestants = {
            "plain": (model, {"drafter": "off"}),
            "alone": (model, {"drafter": "model"}),
            "auto": (model, {}),
        }
        if args.tree:
            contestants["fixed tree"] = contestants["shuffled"] = model, {"drafter": "model", "tree": args.tree}
        if args.without:
            contestants["auto without"] = load(args.without), {}
        race(contestants, args)


if __name__ == "__main__":
    main()
