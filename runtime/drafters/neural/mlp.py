"""The MLP speculator. A node's stage reads its token, and the state that its parent's stage left."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.drafters.neural.base import DraftContext, NeuralDrafter, Read, T
from foretree.runtime.drafters.neural.per_depth import PerDepthHead
from foretree.runtime.tree import Node


class MlpDrafter(NeuralDrafter):
    name = "mlp"
    by_level = True

    def __init__(self, context: DraftContext) -> None:
        super().__init__(context.vocabulary)
        self._head = PerDepthHead(context, context.spec.stages)
        self._states: dict[
            int, dict[Node | None, NDArray[np.float32]]
        ] = {}  # by the index of each sequence's cache, in this round

    def run(self, nodes: list[Node], read: Read[T]) -> Mapping[Node, T]:
        states, found = self._states, dict[Node, T]()
        for depth, level in self._head.levels(nodes):
            if not depth:
                states |= {root.sequence.cache.index: {None: self._head.state_before_root(root)} for root in level}
            buffers = self._head.run(depth, level, [states[node.sequence.cache.index][node.parent] for node in level])
            found.update(zip(level, read(buffers, len(level)), strict=True))
            if "next_states" in buffers:
                for node, state in zip(level, buffers["next_states"].host, strict=False):
                    states[node.sequence.cache.index][node] = state.copy()
        return found
