"""Runs a head that has no cache, and a graph for each depth of the tree."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.drafters.neural.base import DraftContext
from foretree.runtime.engines.base import Buffers
from foretree.runtime.execution.buckets import BucketedGraph
from foretree.runtime.tree import Node


class PerDepthHead:
    def __init__(self, context: DraftContext, count: int) -> None:
        self._noise = context.noise
        self._graphs, given = list[BucketedGraph](), {"noise": context.noise.table}
        for depth in range(count):
            self._graphs.append(BucketedGraph(context.engine, f"stage_{depth}", context.noise.sizes, given))
            given["logits"] = self._graphs[0].buffers["logits"]

    def levels(self, nodes: list[Node]) -> Iterator[tuple[int, list[Node]]]:
        """By depth, as far as there are stages."""
        for depth in sorted({node.depth for node in nodes if node.depth < len(self._graphs)}):
            yield depth, [node for node in nodes if node.depth == depth]

    def state_before_root(self, node: Node) -> NDArray[np.float32]:
        """The target's, from which it chose the root's token."""
        return node.sequence.cache.states[node.position - node.depth - 1]  # type: ignore[no-any-return]

    def run(self, stage: int, nodes: list[Node], states: Sequence[NDArray[np.float32]]) -> Buffers:
        """Returns the outputs, with a row for each node."""
        buffers = self._graphs[stage].buffers
        buffers["states"].host[: len(nodes)] = states
        if "tokens" in buffers:
            buffers["tokens"].host[: len(nodes)] = [node.token for node in nodes]
        self._noise.prepare_choices(nodes, buffers)
        self._graphs[stage].run(len(nodes))
        return buffers
