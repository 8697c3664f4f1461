"""Times the phases of the loop, and single passes, from outside."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from foretree.runtime.cache.keys import CacheKey
from foretree.runtime.cache.kv_cache import Row
from foretree.runtime.execution.runner import ModelRunner
from foretree.runtime.loop import Loop, Round

STAGES = {
    "draft": "planning",
    "forward": "target",
    "verify": "verifying",
    "commit": "verifying",
    "emit": "verifying",
    "learn": "learning",
}


@contextmanager
def profiled(loop: Loop, on_round: Callable[[Round], object]) -> Iterator[dict[str, float]]:
    """The seconds of each stage, over the rounds after a first token. `on_round` sees each one's trees."""
    seconds = dict.fromkeys(["drafting", *STAGES.values()], 0.0)

    def timed(name: str, phase: Callable[[Round], None]) -> Callable[[Round], None]:
        def call(this: Round) -> None:
            if name == "learn":
                on_round(this)
            start = time.perf_counter()
            phase(this)
            spent = time.perf_counter() - start
            if this.decoding:
                in_drafters = 0.0
                if name == "draft":  # with no roots, a drafter was catching up
                    in_drafters = loop.planner.pool.seconds_spent() if this.roots else spent
                seconds["drafting"] += in_drafters
                seconds[STAGES[name]] += spent - in_drafters

        return call

    for name in STAGES:
        setattr(loop, name, timed(name, getattr(loop, name)))
    try:
        yield seconds
    finally:
        for name in STAGES:
            delattr(loop, name)


def time_passes(runner: ModelRunner, cached: int, counts: list[int], repeats: int) -> dict[int, list[float]]:
    """Seconds for passes of each count of rows, after `cached` tokens."""
    kv_cache, chooser = runner.kv_cache, random.Random(0)
    runner.prefill(cache := kv_cache.acquire(CacheKey([])), [1] * cached)
    if wanted := runner.buffers.get("wanted"):  # a trimmed draft may have left some out
        wanted.host[:] = True
    times: dict[int, list[float]] = {count: [] for count in counts}
    for _ in range(repeats):
        for count in counts:
            tokens = chooser.choices(range(runner.spec.vocabulary), k=count)  # equal ones would share their experts
            rows = [Row(cache, slot, count <= runner.max_picks) for slot in kv_cache.begin(cache, tokens)]
            start = time.perf_counter()
            runner.run(rows)
            times[count].append(time.perf_counter() - start)
    return times
