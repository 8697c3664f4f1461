"""What drafting earns, measured finely: the contestants take turns every few tokens."""

import argparse
import itertools
import json
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from workloads import Wrong

import foretree
from foretree.bench.machine import describe_machine, machine_facts
from foretree.bench.prompts import BUILT_IN, read_cases, spread
from foretree.bench.spread import interval
from foretree.runtime.bundle.manifest import read_manifest
from foretree.runtime.cache.kv_cache import SequenceCache
from foretree.runtime.model import internals_of

TURN_TOKENS = 16
FILTERS = {"top_k": 20, "top_p": 0.8}
SETTLE_SECONDS = 0.003  # for the last model's threads to stop spinning

Variant = tuple[Path, dict[str, Any]]  # each loads its bundle anew, since their runs overlap


@dataclass
class Run:
    tokens: list[int]
    rounds: int = 0  # after the first token, as are the seconds
    seconds: float = 0.0


@contextmanager
def shuffled_states(model: foretree.Model) -> Iterator[None]:
    """Each token's state becomes that of a random earlier one. The target itself never reads them."""
    kv_cache, chooser = internals_of(model).loop.kv_cache, random.Random(0)
    commit, true_states = kv_cache.commit, {}

    def commit_and_shuffle(paths: dict[SequenceCache, list[int]]) -> None:
        commit(paths)
        for cache, slots in paths.items():
            for position in range(cache.length - len(slots), cache.length):
                true_states[position] = cache.states[position].copy()
                cache.states[position] = true_states[chooser.randrange(1, position) if position > 1 else position]

    with mock.patch.object(kv_cache, "commit", commit_and_shuffle):
        yield


def tokens_per_round(runs: list[Run]) -> float:
    return sum(len(run.tokens) - 1 for run in runs) / sum(run.rounds for run in runs)


def rate(runs: list[Run]) -> float:
    return sum(len(run.tokens) - 1 for run in runs) / sum(run.seconds for run in runs)


def held_out(model: foretree.Model, head: Path) -> None:
    """The head is made to draft for the trainer's own text, which another quantization might not have written."""
    report = json.loads((head / "training.json").read_text())
    results = []
    for case in report["held_out"]:
        sampler_choice = iter(case["answer"])
        with mock.patch("foretree.runtime.sampling.sampler.Sampler.choose", lambda *_, own=sampler_choice: next(own)):
            options = {"max_tokens": len(case["answer"]), "logit_bias": {0: 1.0}, "tree": (1, 1, 1)}
            result = model.generate(case["prompt"], drafter="model", **options)
        assert result.tokens == case["answer"]
        results.append(Run(result.tokens, result.stats.rounds - 1))
    ours, theirs = tokens_per_round(results), report["tokens_per_round"]
    print(f"held out: {ours:.3f} tokens a round here, {theirs:.3f} in the trainer ({ours / theirs - 1:+.2%})")


def take_turns(streams: dict[str, Iterator[foretree.Chunk]]) -> dict[str, Run]:
    """A few tokens each, in turn, so that all meet the same load on the machine. The first token is not timed."""
    runs = {name: Run(list(next(stream).tokens)) for name, stream in streams.items()}
    for goal in itertools.count(TURN_TOKENS, TURN_TOKENS):
        for name, run in runs.items():
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            while len(run.tokens) < goal and (chunk := next(streams[name], None)):
                run.tokens += chunk.tokens
                run.rounds += 1
            run.seconds += time.perf_counter() - start
        if all(len(run.tokens) < goal for run in runs.values()):
            break
    return runs


def race(variants: dict[str, Variant], load: Callable[[Path], foretree.Model], args: argparse.Namespace) -> None:
    """Each run starts from `reset`, or with --fresh from `load`."""
    runs: dict[str, dict[str, list[Run]]] = {name: defaultdict(list) for name in variants}
    sampling = {"max_tokens": args.max_tokens, "temperature": args.temperature, "seed": 1}
    models: dict[str, foretree.Model] = {}
    for case in spread(read_cases(args.prompts), args.limit):
        for name, (bundle, _) in variants.items():
            if args.fresh and name in models:
                models.pop(name).close()
            models[name] = models.get(name) or load(bundle)
            models[name].reset()
        prompt = internals_of(models["plain"]).tokenizer.as_question(case.prompt)
        with shuffled_states(models["shuffled"]) if "shuffled" in variants else nullcontext():
            streams = {name: models[name].stream(prompt, **sampling, **own) for name, (_, own) in variants.items()}
            for name, run in take_turns(streams).items():
                runs[name][case.task].append(run)
        alike = [own for name, own in runs.items() if "filtered" not in name]
        assert len({tuple(own[case.task][-1].tokens) for own in alike}) == 1, "drafting changed the text"
    print(describe_machine(machine_facts(models["plain"])))
    plain = [run for own in runs["plain"].values() for run in own]
    for name, by_task in runs.items():
        speedups = {task: rate(own) / rate(runs["plain"][task]) for task, own in by_task.items()}
        results, mean = [run for own in by_task.values() for run in own], statistics.geometric_mean(speedups.values())
        ratios = [
            rate([ours]) / rate([theirs])
            for ours, theirs in zip(results, plain, strict=True)
            if ours.rounds and theirs.rounds
        ]
        low, high = interval(mean, ratios) or (0, math.inf)
        print(
            f"{name:15}{tokens_per_round(results):5.2f} tokens a round, {rate(results):6.1f} a second, "
            f"{mean:.3f}x plain ({low:.2f} to {high:.2f}):",
            ", ".join(f"{task} {speedup:.2f}" for task, speedup in speedups.items()),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--alone", action="store_true", help="also run each bundle's draft with no other drafter")
    parser.add_argument("--against", type=Path, nargs="+", default=[], help="bundles of the same target, run in auto")
    parser.add_argument("--trained", type=Path, metavar="HEAD", help="only compare with this head's held-out figure")
    parser.add_argument("--tree", type=int, nargs="+", help="also draft this shape, with true and with shuffled states")
    parser.add_argument("--wrong", action="store_true", help="also run a drafter that is always wrong")
    parser.add_argument("--filters", action="store_true", help="also run with top_k=20 and top_p=0.8")
    parser.add_argument("--fresh", action="store_true", help="load the models again for each prompt")
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    with ExitStack() as stack:

        def load(bundle: Path) -> foretree.Model:
            model = stack.enter_context(foretree.load(bundle, threads=args.threads))
            if not args.fresh:
                model.generate("Here are some colours:", max_tokens=32, ignore_eos=True)  # first touches of memory
            return model

        if args.trained:
            return held_out(load(args.bundle), args.trained)
        options: dict[str, dict[str, Any]] = {"plain": {"drafter": "off"}, "auto": {}}
        if args.alone:
            options["alone"] = {"drafter": "model"}
        if args.tree:
            options["fixed tree"] = options["shuffled"] = {"drafter": "model", "tree": args.tree}
        if args.wrong:
            options["always wrong"] = {"drafter": Wrong()}
        if args.filters:
            options |= {f"{name}, filtered": options[name] | FILTERS for name in ("plain", "auto")}
        variants: dict[str, Variant] = {name: (args.bundle, own) for name, own in options.items()}
        for other in args.against:
            variants[str(other)] = other, {}
            if args.alone and read_manifest(other).draft:
                variants[f"{other}, alone"] = other, options["alone"]
        race(variants, load, args)


if __name__ == "__main__":
    main()
