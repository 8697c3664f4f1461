"""EAGLE-1, 2 and 3, and MTP. A row is a token with the hidden state before it: the target's, or else its own."""

import collections.abc
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.cache.kv_cache import STATES, Row, SequenceCache
from foretree.runtime.drafters.neural.base import DraftContext, NeuralDrafter, Read, T
from foretree.runtime.drafters.neural.runner import DraftRunner
from foretree.runtime.drafters.neural.trimming import trimming_for
from foretree.runtime.execution.runner import ModelRunner
from foretree.runtime.request.sequence import Sequence
from foretree.runtime.tree import Node


class _HeadRunner(ModelRunner):
    """Its cache holds the target's tokens from the second on."""

    targets: list[SequenceCache]
    predicted: dict[tuple[SequenceCache, int], NDArray[np.float32]]  # by pending slot

    def run(self, rows: collections.abc.Sequence[Row]) -> None:
        inputs, known = self.buffers[STATES].host, {row.cache: self.targets[row.cache.index].states for row in rows}
        for at, (cache, slot, _) in enumerate(rows):
            position, states = cache.length + cache.pending.depths[slot], known[cache]
            inputs[at] = (
                states[position] if position < len(states) else self.predicted[cache, cache.pending.parents[slot]]
            )
        super().run(rows)
        picked = [(cache, slot) for cache, slot, wanted in rows if wanted]
        self.predicted.update(zip(picked, self.buffers["next_states"].host[: len(picked)].copy(), strict=True))


class EagleDrafter(NeuralDrafter):
    by_level = True  # a child reads its parent's output

    def __init__(self, context: DraftContext) -> None:
        super().__init__(context.vocabulary)
        self._kind, self._trimming = context.spec.kind, trimming_for(context, "draft")
        head = context.open_runner(_HeadRunner)
        head.targets, head.predicted = context.target.kv_cache.sequences, {}
        self._runner = DraftRunner(head, context.noise, context.vocabulary, first=1)

    @property
    def name(self) -> str:
        return self._kind

    def run(self, nodes: list[Node], read: Read[T]) -> Mapping[Node, T]:
        if self._trimming:
            texts = {node.sequence: node.sequence.tokens for node in nodes}
            self._trimming.mark(self._runner.model.buffers["wanted"].host, texts)
        asked = self._runner.run(nodes)
        return dict(zip(asked, read(self._runner.model.buffers, len(asked)), strict=True))

    def observe(self, root: Node, emitted: list[int]) -> None:
        # Only the root's rows are kept: accepted guesses run again, with the target's own states.
        self._runner.commit(root, emitted[:1])

    def lag_seconds(self, sequence: Sequence) -> float:
        """It reads a prompt only after the target, whose states it needs."""
        if not sequence.stats.rounds or sequence.cache.length < len(sequence.tokens) - 1:
            return 0.0
        return self._runner.lag_seconds(sequence)

    def catch_up(self, sequence: Sequence) -> None:
        self._runner.catch_up(sequence)

    def reset(self) -> None:
        self._runner.reset()
