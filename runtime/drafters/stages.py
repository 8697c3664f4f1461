"""Runs a head that has no cache, and a graph for each depth of the tree."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.drafters.network import Setting
from foretree.runtime.feeds import Buffers
from foretree.runtime.frozen import FrozenGraph
from foretree.runtime.tree import Node


class Stages:
    def __init__(self, setting: Setting, count: int) -> None:
        self._noise, self._lanes = setting.noise, setting.target.lanes
        self._graphs, given = list[FrozenGraph](), {"noise": setting.noise.table}
        for depth in range(count):
            self._graphs.append(FrozenGraph(setting.engine, f"stage_{depth}", setting.noise.sizes, given))
            given["logits"] = self._graphs[0].buffers["logits"]

    def levels(self, nodes: list[Node]) -> Iterator[tuple[int, list[Node]]]:
        """By depth, as far as there are stages."""
        for depth in sorted({node.depth for node in nodes if node.depth < len(self._graphs)}):
            yield depth, [node for node in nodes if node.depth == depth]

    def state_before_root(self, node: Node) -> NDArray[np.float32]:
        """The target's, from which it chose the root's token."""
        return self._lanes[node.sequence.lane].states[node.position - node.depth - 1]  # type: ignore[no-any-return]

    def run(self, stage: int, nodes: list[Node], states: Sequence[NDArray[np.float32]]) -> Buffers:
        """Returns the outputs, with a row for each node."""
        buffers = self._graphs[stage].buffers
        buffers["states"].host[: len(nodes)] = states
        if "tokens" in buffers:
            buffers["tokens"].host[: len(nodes)] = [node.token for node in nodes]
        self._noise.prepare_choices(nodes, buffers)
        self._graphs[stage].run(len(nodes))
        return buffers
