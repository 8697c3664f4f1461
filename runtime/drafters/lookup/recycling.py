"""Token Recycling: for each token, what the target last ranked highest after it, at any node of any tree."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.bundle.archives import Arrays, checked
from foretree.runtime.bundle.constants import TOP
from foretree.runtime.drafters.base import Guesses, LearningDrafter
from foretree.runtime.request.sequence import Sequence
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
        return [[(token, chance * CARRY_OVER) for token, chance in self._row(node.token)[:BRANCHES]] for node in nodes]

    def observe(self, root: Node, emitted: list[int]) -> None:
        # Where a token stands at several nodes, the likeliest wins.
        self._recent |= {node.token: node.top for node in sorted(root.rows(), key=lambda node: node.reach)}

    def finish(self, sequence: Sequence) -> None:
        self._store()

    def reset(self) -> None:
        self._tokens = np.zeros((self._vocabulary, TOP), np.int32)
        self._chances = np.zeros((self._vocabulary, TOP), np.float16)
        self._recent: dict[int, Guesses] = {}  # NumPy is slow right after a pass, so its rows wait for a request's end

    def state(self) -> dict[str, NDArray[Any]]:
        self._store()
        rows = np.flatnonzero(self._chances[:, 0]).astype(np.int32)
        return {"rows": rows, "tokens": self._tokens[rows], "chances": self._chances[rows]}

    def restore(self, state: Arrays) -> None:
        rows = checked(state["rows"], np.int32, None, below=self._vocabulary)
        self._tokens[rows] = checked(state["tokens"], np.int32, len(rows), TOP, below=self._vocabulary)
        self._chances[rows] = checked(state["chances"], np.float16, len(rows), TOP, below=2)

    def _row(self, token: int) -> Guesses:
        return self._recent.get(token) or list(
            zip(self._tokens[token].tolist(), self._chances[token].tolist(), strict=True)
        )

    def _store(self) -> None:
        if recent := self._recent:
            self._tokens[list(recent)], self._chances[list(recent)] = np.array(list(recent.values())).transpose(2, 0, 1)
            self._recent = {}
