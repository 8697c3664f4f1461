"""Runs contestants over prompts, and sums up their laps."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from foretree.bench.prompts import Case
from foretree.runtime.decoder import Decoder
from foretree.runtime.errors import ForetreeError
from foretree.runtime.lanes import Row
from foretree.runtime.loop import Round
from foretree.runtime.model import Model
from foretree.runtime.results import Result
from foretree.runtime.tree import Node


class Contestant(NamedTuple):
    drafter: str  # names, with commas between
    verify: str = "keyed"

    @property
    def title(self) -> str:
        return self.drafter if self.verify == "keyed" else f"{self.drafter}, verify={self.verify}"


PLAIN = Contestant("off")


class Branch(NamedTuple):
    """What is kept of a verified node."""

    token: int
    drafter: str  # the one that was surest of it
    chance: float
    accepted: bool
    children: list["Branch"]

    @classmethod
    def of(cls, node: Node, accepted: set[Node]) -> "Branch":
        support = node.support() or dict.fromkeys(node.parent.offers if node.parent else [], 0.0)
        children = sorted(
            (child for child in node.children.values() if child.verified), key=lambda child: -child.chance
        )
        drafter = max(support, key=support.__getitem__, default="")
        return cls(node.token, drafter, node.reach, node in accepted, [cls.of(child, accepted) for child in children])


@dataclass
class Lap:
    contestant: Contestant
    case: Case
    result: Result
    stages: Counter[str] = field(default_factory=Counter)  # seconds
    rounds: list[tuple[Branch, list[int]]] = field(default_factory=list)  # each tree, and the tokens emitted


def race(
    model: Model,
    contestants: list[Contestant],
    cases: list[Case],
    options: dict[str, Any],
    keep_trees: Callable[[Contestant], bool],
) -> Iterator[Lap]:
    """They take turns on each prompt, so that a slow minute hits them all. Every lap starts from the loaded state."""
    for contestant in contestants:
        model.stream([0], **_options_of(contestant, options))  # what would be refused is refused now
    for case in cases:
        try:
            model.stream(case.prompt)
        except ForetreeError as error:
            raise ForetreeError(f"{case.place}: {error}") from error
    model.generate(model.tokenize(cases[0].prompt)[:8], max_tokens=24, ignore_eos=True)  # the first timings of passes
    for case in cases:
        for contestant in contestants:
            yield _lap(model, contestant, case, options, keep_trees(contestant))


def _options_of(contestant: Contestant, options: dict[str, Any]) -> dict[str, Any]:
    own = {"drafter": contestant.drafter.split(","), "verify": contestant.verify}
    return options | own | ({"tree": None} if contestant == PLAIN else {})


def _lap(model: Model, contestant: Contestant, case: Case, options: dict[str, Any], keep_trees: bool) -> Lap:
    stages, rounds = Counter[str](), []

    def note(finished: Round) -> None:
        stages.update(finished.seconds)
        for root, emitted in finished.emitted.items() if keep_trees else []:
            rounds.append((Branch.of(root, {node for node, _ in root.follow(emitted)}), emitted))

    model.reset()
    with model._scheduler.exclusive() as loop:
        loop.on_round = note
    try:
        return Lap(contestant, case, model.generate(case.prompt, **_options_of(contestant, options)), stages, rounds)
    finally:
        loop.on_round = None


def summarise(laps: list[Lap]) -> list[dict[str, Any]]:
    """A row for each contestant. Speed is the tokens after the first over the time after it, by task."""
    plain = [lap for lap in laps if lap.contestant == PLAIN]
    plain_rates, rows = _rates(plain), []
    for contestant in dict.fromkeys(lap.contestant for lap in laps):
        own = [lap for lap in laps if lap.contestant == contestant]
        rates, rounds = _rates(own), sum(max(0, lap.result.stats.rounds - 1) for lap in own)
        speedups = {task: rate / plain_rates[task] for task, rate in rates.items() if task in plain_rates}
        rows.append(
            {
                "drafter": contestant.drafter,
                "verify": contestant.verify,
                "tokens_per_second": statistics.geometric_mean(rates.values()) if rates else None,
                "speedup": statistics.geometric_mean(speedups.values()) if speedups else None,
                "speedup_by_task": speedups,
                "request_speedup": _seconds_per_token(plain) / _seconds_per_token(own),
                "tokens_per_round": sum(len(lap.result.tokens[1:]) for lap in own) / rounds if rounds else None,
                "first_token_seconds": statistics.fmean(lap.result.stats.first_token_seconds for lap in own),
                "same_text": sum(a.result.tokens == b.result.tokens for a, b in zip(own, plain, strict=True)),
                "prompts": len(own),
                "round_seconds": {
                    stage: sum(lap.stages[stage] for lap in own) / rounds
                    for stage in dict.fromkeys(stage for lap in own for stage in lap.stages)
                },
            }
        )
    return rows


def _seconds_per_token(laps: list[Lap]) -> float:
    return max(1e-9, sum(lap.result.stats.seconds for lap in laps)) / max(
        1, sum(len(lap.result.tokens) for lap in laps)
    )


def _rates(laps: list[Lap]) -> dict[str, float]:
    tokens, seconds = Counter[str](), dict[str, float]()
    for lap in laps:
        if count := len(lap.result.tokens[1:]):
            tokens[lap.case.task] += count
            stats = lap.result.stats
            seconds[lap.case.task] = seconds.get(lap.case.task, 0) + stats.seconds - stats.first_token_seconds
    return {task: count / seconds[task] for task, count in tokens.items()}


def time_passes(decoder: Decoder, cached: int, counts: list[int], repeats: int) -> dict[int, list[float]]:
    """Seconds for passes of each count of rows, after `cached` tokens."""
    lane = decoder.lanes[0]
    lane.tokens.clear()
    while len(lane.tokens) < cached:
        decoder.prefill(lane, [1] * min(decoder.span, cached - len(lane.tokens)))
    if wanted := decoder.buffers.get("wanted"):
        wanted.host[:] = True
    times: dict[int, list[float]] = {count: [] for count in counts}
    for _ in range(repeats):
        for count in counts:
            rows = [Row(lane, slot, count <= decoder.max_picks) for slot in lane.open_chain([1] * count)]
            start = time.perf_counter()
            decoder.run(rows)
            times[count].append(time.perf_counter() - start)
    return times
