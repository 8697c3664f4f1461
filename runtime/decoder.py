"""One model's passes: its buffers, its frozen widths, and what its KV cache holds."""

import bisect
import time
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.costs import PassCosts
from foretree.runtime.engines.base import Buffer, Engine, allocate_for
from foretree.runtime.engines.memory import zeroed_bytes
from foretree.runtime.feeds import CACHE_BLOCK, KernelFeed, PortableFeed
from foretree.runtime.lanes import Lane, Row
from foretree.runtime.manifest import ModelFacts


class Decoder:
    def __init__(
        self,
        engine: Engine,
        role: str,
        facts: ModelFacts,
        sizes: Mapping[str, int],
        context: int,
        given: Mapping[str, Buffer],
        like: PassCosts | None = None,
        host: "Decoder | None" = None,
    ) -> None:
        """`like` is the costs of another model on this device.

        With a `host`, it shares that one's cache, runs rows in its open slots, and settles none.
        """
        manifest = engine.bundle.manifest
        self.facts = facts
        self.context = min(context, self.facts.context)
        self.costs = PassCosts(engine, facts, like)
        self.widths = sorted(manifest.widths)
        self.span, self.max_picks = self.widths[-1], manifest.max_picks
        self.lanes: list[Lane] = host.lanes if host else [Lane(index, self.span) for index in range(sizes["sequences"])]
        if host:
            given = {**given, **{name: host.buffers[name] for name in host.caches}}

        self._feed = (PortableFeed if engine.portable else KernelFeed)(
            self.lanes, self.context, self.span, self.facts.window
        )
        sizes = {**sizes, **self._feed.sizes}
        frozen = [sizes | {"rows": width, "picked": min(width, self.max_picks)} for width in self.widths]
        self.buffers: dict[str, Buffer] = allocate_for(engine, role, frozen[-1], given)
        if not engine.portable and self.buffers["mask"].shape[1] != self.span:
            raise engine.bundle.damaged("its widths do not match its graphs")
        self.caches: list[str] = [name for name in self.buffers if name.startswith("cache.")]
        self._passes = [engine.bind(role, width, self.buffers) for width in frozen]
        if host is None:
            self.buffers = allocate_for(engine, f"{role}_commit", sizes, self.buffers)
            self._commit = engine.bind(f"{role}_commit", sizes, self.buffers)
        self.keeps_states = "states" in engine.graphs[role].outputs
        self._last_rows: Sequence[Row] = ()
        for lane in self.lanes if self.keeps_states else ():
            size = self.buffers["states"].shape[1]
            lane.states = zeroed_bytes((self.context + self.span) * size * 4).view(np.float32).reshape(-1, size)

    def run(self, rows: Sequence[Row]) -> None:
        """One pass, at the smallest width that fits. The logits of the rows that want them come out in order."""
        start = time.perf_counter()
        count, buffers, fitting = len(rows), self.buffers, bisect.bisect_left(self.widths, len(rows))
        picks = [at for at, row in enumerate(rows) if row.wants_logits]
        buffers["tokens"].host[:count] = [lane.open_tokens[slot] for lane, slot, _ in rows]
        buffers["positions"].host[:count] = [len(lane.tokens) + lane.depths[slot] for lane, slot, _ in rows]
        buffers["picks"].host[:] = picks + [0] * (self.max_picks - len(picks))
        if "live_picks" in buffers:
            buffers["live_picks"].host[0] = len(picks)
        self._feed.write_rows(buffers, rows, self.widths[fitting])
        self._passes[fitting]()
        self._last_rows = rows
        if rows:
            lengths = [len(lane.tokens) for lane in {row.lane for row in rows}]
            self.costs.observe(count, lengths, time.perf_counter() - start)

    def commit(self, paths: Mapping[Lane, Sequence[int]]) -> None:
        """Settles a path of open slots in each lane, and drops the rest."""
        for _ in self._feed.write_commits(self.buffers, paths):
            self._commit()
        for lane, slots in paths.items():
            if self.keeps_states:  # the path's rows were all in the last pass
                rows = {row.slot: at for at, row in enumerate(self._last_rows) if row.lane is lane}
                lane.states[len(lane.tokens) :][: len(slots)] = self.buffers["states"].host[
                    [rows[slot] for slot in slots]
                ]
            lane.tokens += [lane.open_tokens[slot] for slot in slots]
            lane.discard_open()

    def prefill(self, lane: Lane, tokens: Sequence[int]) -> None:
        """Settles one chunk of tokens, which need no logits."""
        slots = lane.open_chain(tokens)
        self.run([Row(lane, slot, False) for slot in slots])
        self.commit({lane: slots})

    def reuse(self, lane: Lane, tokens: Sequence[int]) -> None:
        """Leaves in a lane the longest start of `tokens` that any lane holds, short of the last."""
        lane.rewind_for(tokens)
        shared = {other: min(other.shared_length(tokens), len(tokens) - 1) for other in self.lanes}
        donor = max(shared, key=shared.__getitem__)
        if shared[donor] >= len(lane.tokens) + CACHE_BLOCK // 2:
            start = len(lane.tokens) // CACHE_BLOCK * CACHE_BLOCK
            for name in self.caches:
                self.write_cache(name, lane, start, shared[donor], self.read_cache(name, donor, start, shared[donor]))
            lane.states[start : shared[donor]] = donor.states[start : shared[donor]]
            lane.tokens = donor.tokens[: shared[donor]]

    def read_cache(self, name: str, lane: Lane, start: int, end: int) -> NDArray[np.uint8]:
        """The bytes of these slots, with a row for each stretch of memory. `start` begins a block."""
        offsets, size = self._feed.stretches(self.buffers[name], lane, start, end)
        data = np.empty((len(offsets), size), np.uint8)
        for offset, row in zip(offsets, data, strict=True):
            self.buffers[name].read(offset, row)
        return data

    def write_cache(self, name: str, lane: Lane, start: int, end: int, data: NDArray[np.uint8]) -> None:
        offsets, size = self._feed.stretches(self.buffers[name], lane, start, end)
        if data.shape != (len(offsets), size):
            raise ValueError(f"{name} has the wrong size")
        for offset, row in zip(offsets, np.ascontiguousarray(data), strict=True):
            self.buffers[name].write(offset, row)

    def reset(self) -> None:
        for lane in self.lanes:
            lane.tokens.clear()
