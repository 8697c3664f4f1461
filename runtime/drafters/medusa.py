"""Medusa. All nodes of one depth get the same guesses, and a depth's weights are read only if it is asked about."""

from collections.abc import Mapping
from typing import Any

from foretree.runtime.drafters.network import NetworkDrafter, Read, Setting, T
from foretree.runtime.drafters.stages import Stages
from foretree.runtime.tree import Node


class MedusaDrafter(NetworkDrafter):
    name = "medusa"
    by_level = True  # each depth is a graph of its own, to be weighed on its own

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting.bridge)
        self._stages = Stages(setting, setting.facts.stages)
        self._by_depth: dict[int, dict[int, Any]] = {}  # of each lane, in this round

    def run(self, nodes: list[Node], read: Read[T]) -> Mapping[Node, T]:
        known, found = self._by_depth, dict[Node, T]()
        for depth, level in self._stages.levels(nodes):
            if not depth:
                known |= {root.sequence.lane: {} for root in level}
            if new := {node.sequence.lane: node for node in level if depth not in known[node.sequence.lane]}:
                buffers = self._stages.run(depth, [*new.values()], [*map(self._stages.state_before_root, new.values())])
                for lane, outcome in zip(new, read(buffers, len(new)), strict=True):
                    known[lane][depth] = outcome
            found |= {node: known[node.sequence.lane][depth] for node in level}
        return found
