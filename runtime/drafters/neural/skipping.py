"""Drafts with the target itself, less some sublayers: one set (SWIFT), or one chosen for each prompt (KNN-SSD).

Self-speculation: it shares the target's weights and KV cache. What it writes there is never committed.
"""

import weakref
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.bundle.archives import checked, read_archive
from foretree.runtime.cache.kv_cache import Row
from foretree.runtime.drafters.neural.base import DraftContext, NeuralDrafter, Read, T
from foretree.runtime.engines.base import Buffers
from foretree.runtime.execution.runner import ModelRunner
from foretree.runtime.request.sequence import Sequence
from foretree.runtime.tree import Node


def best_speedup(agreement: float, share: float, row_share: float) -> float:
    """Of the best chain from a draft that is right this often. A step and a further row cost these shares of a pass."""
    return max(
        sum(agreement**at for at in range(depth + 1)) / (1 + depth * (share + row_share)) for depth in range(1, 9)
    )


class SkipDrafter(NeuralDrafter):
    name = "skip"

    def __init__(self, context: DraftContext) -> None:
        super().__init__(context.vocabulary)
        self._target, self._noise, bundle = context.target, context.noise, context.engine.bundle
        self._runner = context.open_runner(ModelRunner, context.target.kv_cache)
        self._slots: dict[int, dict[Node | None, int]] = {}  # by the index of each sequence's cache, in this round
        self._chosen: weakref.WeakKeyDictionary[Sequence, int] = weakref.WeakKeyDictionary()
        if bundle.manifest.skip_sets:  # the export's search runs before there are any
            with read_archive(bundle.folder / bundle.manifest.skip_sets, "skip sets", "") as arrays:
                self._kept = checked(arrays["kept"], np.bool_, None, 2 * context.spec.layers)
                self._shares, self._exported_agreement = (
                    checked(arrays[name], np.float64, len(self._kept), below=2) for name in ("shares", "agreement")
                )
                self._examples = checked(arrays["examples"], np.float32, None, None)
                self._labels = checked(arrays["labels"], np.int32, len(self._examples), below=len(self._kept))

    def run(self, nodes: list[Node], read: Read[T]) -> Mapping[Node, T]:
        groups, found = defaultdict[int, dict[Node, Row]](dict), dict[Node, T]()
        for node in sorted(nodes, key=lambda node: node.sequence.cache.index):
            kv_cache, cache = self._target.kv_cache, node.sequence.cache
            if node.parent is None:
                kv_cache.begin(cache)
                self._slots[cache.index] = {None: -1}
            if node.parent in (slots := self._slots[cache.index]) and len(cache.pending.tokens) < self._runner.max_rows:
                slots[node] = kv_cache.open(cache, node.token, slots[node.parent])
                groups[self.set_for(node.sequence)][node] = Row(cache, slots[node], True)
        for chosen, rows in groups.items():
            self._noise.prepare_choices(list(rows), self._runner.buffers)
            found.update(
                zip(rows, read(self.run_rows(list(rows.values()), self._kept[chosen]), len(rows)), strict=True)
            )
        return found

    def run_rows(self, rows: list[Row], kept: NDArray[np.bool_]) -> Buffers:
        """`kept` marks the sublayers that run: each layer's attention, then its MLP."""
        buffers = self._runner.buffers
        buffers["lives"].host[:] = kept * len(rows)
        self._runner.run(rows)
        return buffers

    def set_for(self, sequence: Sequence) -> int:
        """That of the example whose last state is nearest to the prompt's."""
        if not len(self._examples):
            return 0
        if sequence not in self._chosen:
            state = sequence.cache.states[sequence.prompt_length - 1]
            self._chosen[sequence] = int(self._labels[(self._examples @ state).argmax()])
        return self._chosen[sequence]

    def step_seconds(self, nodes: list[Node]) -> float:
        sequences = {node.sequence for node in nodes}
        share = sum(self._shares[list(set(map(self.set_for, sequences)))])
        return float(share) * self._target.latency.seconds(len(nodes), [len(each.tokens) for each in sequences])
