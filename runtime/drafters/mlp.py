"""The MLP speculator. A node's stage reads its token, and the state that its parent's stage left."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.drafters.network import NetworkDrafter, Read, Setting, T
from foretree.runtime.drafters.stages import Stages
from foretree.runtime.tree import Node


class MlpDrafter(NetworkDrafter):
    name = "mlp"
    by_level = True

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting.bridge)
        self._stages = Stages(setting, setting.facts.stages)
        self._states: dict[int, dict[Node | None, NDArray[np.float32]]] = {}  # of each lane, in this round

    def run(self, nodes: list[Node], read: Read[T]) -> Mapping[Node, T]:
        states, found = self._states, dict[Node, T]()
        for depth, level in self._stages.levels(nodes):
            if not depth:
                states |= {root.sequence.lane: {None: self._stages.state_before_root(root)} for root in level}
            buffers = self._stages.run(depth, level, [states[node.sequence.lane][node.parent] for node in level])
            found.update(zip(level, read(buffers, len(level)), strict=True))
            if "next_states" in buffers:
                for node, state in zip(level, buffers["next_states"].host, strict=False):
                    states[node.sequence.lane][node] = state.copy()
        return found
