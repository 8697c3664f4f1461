"""PARD: a draft model that was taught to fill masks, so that one pass guesses for every depth."""

from collections.abc import Mapping
from typing import Any

from foretree.runtime.drafters.neural.base import DraftContext, Read, T
from foretree.runtime.drafters.neural.draft_model import ModelDrafter, open_draft_model
from foretree.runtime.tree import Node

DEPTH = 8  # what the published models were trained for


class PardDrafter(ModelDrafter):
    name = "pard"

    def __init__(self, context: DraftContext) -> None:
        super().__init__(open_draft_model(context))
        self._mask = context.spec.mask_token
        self._by_depth: dict[int, list[Any]] = {}  # by the index of each sequence's cache, in this round

    def run(self, nodes: list[Node], read: Read[T]) -> Mapping[Node, T]:
        if chains := self._masked(nodes):
            # The masks are nobody's children, so their keys and values are never committed.
            filled = super().run([node for chain in chains for node in chain], read)
            self._by_depth |= {
                chain[0].sequence.cache.index: [filled[node] for node in chain if node in filled] for chain in chains
            }
        known = {node: self._by_depth[node.sequence.cache.index] for node in nodes}
        return {node: own[node.depth] for node, own in known.items() if node.depth < len(own)}

    def step_seconds(self, nodes: list[Node]) -> float:
        """A root's share of the pass, which also buys the next steps."""
        rows = [node for chain in self._masked(nodes) for node in chain]
        return super().step_seconds(rows) / 2 if rows else 0.0

    def _masked(self, nodes: list[Node]) -> list[list[Node]]:
        chains = [[node] for node in nodes if node.parent is None]
        for chain in chains:
            for _ in range(min(DEPTH, self.runner.model.max_picks // len(chains)) - 1):
                chain.append(Node(chain[0].sequence, self._mask, chain[-1]))
        return chains
