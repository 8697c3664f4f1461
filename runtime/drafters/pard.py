"""PARD: a draft model that was taught to fill masks, so that one pass guesses for every depth."""

from collections.abc import Mapping
from typing import Any

from foretree.runtime.drafters.model import ModelDrafter, open_passes
from foretree.runtime.drafters.network import Read, Setting, T
from foretree.runtime.tree import Node

DEPTH = 8  # what the published models were trained for


class PardDrafter(ModelDrafter):
    name = "pard"

    def __init__(self, setting: Setting) -> None:
        super().__init__(open_passes(setting))
        self._mask = setting.facts.mask_token
        self._by_depth: dict[int, list[Any]] = {}  # of each lane, in this round

    def run(self, nodes: list[Node], read: Read[T]) -> Mapping[Node, T]:
        if chains := self._masked(nodes):
            # The masks are nobody's children, so their keys and values are never settled.
            filled = super().run([node for chain in chains for node in chain], read)
            self._by_depth |= {
                chain[0].sequence.lane: [filled[node] for node in chain if node in filled] for chain in chains
            }
        known = {node: self._by_depth[node.sequence.lane] for node in nodes}
        return {node: own[node.depth] for node, own in known.items() if node.depth < len(own)}

    def step_seconds(self, nodes: list[Node]) -> float:
        """A root's share of the pass, which also buys the next steps."""
        rows = [node for chain in self._masked(nodes) for node in chain]
        return super().step_seconds(rows) / 2 if rows else 0.0

    def _masked(self, nodes: list[Node]) -> list[list[Node]]:
        chains = [[node] for node in nodes if node.parent is None]
        for chain in chains:
            for _ in range(min(DEPTH, self.passes.decoder.max_picks // len(chains)) - 1):
                chain.append(Node(chain[0].sequence, self._mask, chain[-1]))
        return chains
