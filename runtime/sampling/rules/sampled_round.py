"""One round of a request under a `verify` rule: draws its tree into the nodes, and then judges it."""

import functools
from collections.abc import Callable

import numpy as np

from foretree.kernels import Logits
from foretree.runtime.sampling.rules.draws import Distribution, Draw, Path, draw_tree
from foretree.runtime.sampling.rules.verification import RULES
from foretree.runtime.tree import Node


class SampledRound:
    def __init__(self, root: Node) -> None:
        self._rule = RULES[root.sequence.options.verify]
        self._sampler = root.sequence.sampler
        self._nodes: dict[Path, Node] = {(): root}
        self._drawn_from: dict[Path, Distribution] = {}
        self._tree = Draw()

    def draw(self, shape: tuple[int, ...], logits: Callable[[list[Node]], list[Logits | None]]) -> None:
        def distributions(paths: list[Path]) -> list[Distribution | None]:
            for path, row in zip(paths, logits(list(map(self._node, paths))), strict=True):
                if row is not None and (distribution := self._sampler.distribution(row, path)) is not None:
                    self._drawn_from[path] = distribution
            return [self._drawn_from.get(path) for path in paths]

        self._tree = draw_tree(shape, distributions, self._sampler.sample, self._rule.replacement)
        waiting = [self._tree]
        for draw in waiting:
            self._node(draw.path)
            waiting += draw.children

    def judge(self, logits: Callable[[Node], Logits]) -> Path:
        @functools.cache
        def target(path: Path) -> Distribution:
            distribution = self._sampler.distribution(row := logits(self._nodes[path]), path)
            return np.eye(1, len(row))[0] if distribution is None else distribution  # the grammar will refuse it

        return self._rule.verify(self._tree, target, self._drawn_from.__getitem__, self._sampler.sample)

    def _node(self, path: Path) -> Node:
        if path not in self._nodes:
            self._nodes[path] = self._nodes[path[:-1]].child(path[-1])
            self._nodes[path].verified = True
        return self._nodes[path]
