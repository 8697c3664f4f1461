"""Medusa. All nodes of one depth get the same guesses, and a depth's weights are read only if it is asked about."""

from collections.abc import Mapping
from typing import Any

from foretree.runtime.drafters.neural.base import DraftContext, NeuralDrafter, Read, T
from foretree.runtime.drafters.neural.per_depth import PerDepthHead
from foretree.runtime.tree import Node


class MedusaDrafter(NeuralDrafter):
    name = "medusa"
    by_level = True  # each depth is a graph of its own, to be weighed on its own

    def __init__(self, context: DraftContext) -> None:
        super().__init__(context.vocabulary)
        self._head = PerDepthHead(context, context.spec.stages)
        self._by_depth: dict[int, dict[int, Any]] = {}  # by the index of each sequence's cache, in this round

    def run(self, nodes: list[Node], read: Read[T]) -> Mapping[Node, T]:
        known, found = self._by_depth, dict[Node, T]()
        for depth, level in self._head.levels(nodes):
            if not depth:
                known |= {root.sequence.cache.index: {} for root in level}
            if new := {
                node.sequence.cache.index: node for node in level if depth not in known[node.sequence.cache.index]
            }:
                buffers = self._head.run(depth, [*new.values()], [*map(self._head.state_before_root, new.values())])
                for index, outcome in zip(new, read(buffers, len(new)), strict=True):
                    known[index][depth] = outcome
            found |= {node: known[node.sequence.cache.index][depth] for node in level}
        return found
