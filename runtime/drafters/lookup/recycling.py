"""Token Recycling: for each token, what the target last ranked highest after it, at any node of any tree."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.bundle.archives import Arrays, checked
from foretree.runtime.bundle.constants import TOP
from foretree.runtime.drafters.base import Guesses, LearningDrafter
from foretree.runtime.tree import Node

BRANCHES = 4
CARRY_OVER = 0.4  # how much of a probability holds in another context


class RecyclingDrafter(LearningDrafter):
    name = "recycling"
    needs_top = True
    trust = 0.5

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self.reset()

    def guess(self, nodes: list[Node]) -> list[Guesses]:
        rows = [node.token for node in nodes]
        tokens, chances = self._tokens[rows, :BRANCHES].tolist(), (self._chances[rows, :BRANCHES] * CARRY_OVER).tolist()
        return [list(zip(*row, strict=True)) for row in zip(tokens, chances, strict=True)]

    def observe(self, root: Node, emitted: list[int]) -> None:
        # Where a token stands at several nodes, the likeliest wins.
        winners = {node.token: node.top for node in sorted(root.rows(), key=lambda node: node.reach)}
        self._tokens[list(winners)], self._chances[list(winners)] = np.array(list(winners.values())).transpose(2, 0, 1)

    def reset(self) -> None:
        self._tokens = np.zeros((self._vocabulary, TOP), np.int32)
        self._chances = np.zeros((self._vocabulary, TOP), np.float16)

    def state(self) -> dict[str, NDArray[Any]]:
        rows = np.flatnonzero(self._chances[:, 0]).astype(np.int32)
        return {"rows": rows, "tokens": self._tokens[rows], "chances": self._chances[rows]}

    def restore(self, state: Arrays) -> None:
        rows = checked(state["rows"], np.int32, None, below=self._vocabulary)
        self._tokens[rows] = checked(state["tokens"], np.int32, len(rows), TOP, below=self._vocabulary)
        self._chances[rows] = checked(state["chances"], np.float16, len(rows), TOP, below=2)
