"""EAGLE-1, 2 and 3. A row of the head is a token with the state before it: the target's, or else its own last."""

import collections.abc
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.decoder import Decoder
from foretree.runtime.drafters.draft_passes import DraftPasses
from foretree.runtime.drafters.network import NetworkDrafter, Read, Setting, T
from foretree.runtime.lanes import Lane, Row
from foretree.runtime.sequence import Sequence
from foretree.runtime.tree import Node


class _HeadDecoder(Decoder):
    """Its lanes hold the target's tokens from the second on."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(*setting.for_decoder())
        self._sources = setting.target.lanes
        self._first_tokens: dict[Lane, int] = {}
        self._predicted: dict[tuple[Lane, int], NDArray[np.float32]] = {}  # by open slot

    def run(self, rows: collections.abc.Sequence[Row]) -> None:
        states = self.buffers["states"].host
        for at, (lane, slot, _) in enumerate(rows):
            source, position = self._sources[lane.index], len(lane.tokens) + lane.depths[slot]
            known = position < len(source.tokens)
            states[at] = source.states[position] if known else self._predicted[lane, lane.parents[slot]]
        super().run(rows)
        picked = [(lane, slot) for lane, slot, wanted in rows if wanted]
        self._predicted.update(zip(picked, self.buffers["next_states"].host[: len(picked)].copy(), strict=True))

    def reuse(self, lane: Lane, tokens: collections.abc.Sequence[int]) -> None:
        """Every state also depends on the first token."""
        if self._first_tokens.get(lane) != (first := self._sources[lane.index].tokens[0]):
            self._first_tokens[lane] = first
            lane.tokens.clear()
        lane.rewind_for(tokens)


class EagleDrafter(NetworkDrafter):
    by_level = True  # a child reads its parent's output

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting.bridge)
        self._kind, self._sources = setting.facts.kind, setting.target.lanes
        self._passes = DraftPasses(_HeadDecoder(setting), setting.noise, setting.bridge, first=1)

    @property
    def name(self) -> str:
        return self._kind

    def run(self, nodes: list[Node], read: Read[T]) -> Mapping[Node, T]:
        asked = self._passes.run(nodes)
        return dict(zip(asked, read(self._passes.decoder.buffers, len(asked)), strict=True))

    def observe(self, root: Node, emitted: list[int]) -> None:
        # Only the root's rows are kept: accepted guesses run again, with the target's own states.
        self._passes.settle(root, emitted[:1])

    def lag_seconds(self, sequence: Sequence) -> float:
        """It reads a prompt only after the target, whose states it needs."""
        if not sequence.stats.rounds or len(self._sources[sequence.lane].tokens) < len(sequence.tokens) - 1:
            return 0.0
        return self._passes.lag_seconds(sequence)

    def catch_up(self, sequence: Sequence) -> None:
        self._passes.catch_up(sequence)

    def reset(self) -> None:
        self._passes.reset()
