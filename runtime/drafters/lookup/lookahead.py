"""Lookahead decoding: spare rows run Jacobi iteration, and the n-grams of its trajectories become guesses."""

import weakref

from foretree.runtime.drafters.base import Drafter, Guesses
from foretree.runtime.drafters.lookup.phrases import PhrasePool
from foretree.runtime.request.sequence import Sequence
from foretree.runtime.tree import Node


class LookaheadDrafter(Drafter):
    """Keeps `size` - 1 levels of `window` past guesses. The first is a chain, with a column below each."""

    name = "lookahead"
    needs_top = True
    window, size = 2, 3

    def __init__(self) -> None:
        self._levels: weakref.WeakKeyDictionary[Sequence, list[list[int]]] = weakref.WeakKeyDictionary()
        self.reset()

    def guess(self, nodes: list[Node]) -> list[Guesses]:
        return [self._pool.guess(node) for node in nodes]

    def probes(self, root: Node) -> list[list[int]]:
        if root.sequence not in self._levels:
            seeds = root.ending(self.window * self.size) * self.window * self.size
            self._levels[root.sequence] = [seeds[level :: self.size][: self.window] for level in range(self.size - 1)]
        chain, *below = self._levels[root.sequence]
        chain[0] = root.token
        return [[*chain[1 : column + 1], *(level[column] for level in below)] for column in range(self.window)]

    def observe(self, root: Node, emitted: list[int]) -> None:
        ends = [root.descendant(path) for path in self.probes(root)]
        newest = [end.top[0][0] for end in ends if end and end.top]
        if len(newest) == self.window:  # unless the pass had no room for them
            levels = self._levels[root.sequence]
            for column in zip(*levels, newest, strict=True):
                for length in range(1, self.size):
                    self._pool.add(column[:length], column[length])
            self._levels[root.sequence] = [*levels[1:], newest]

    def reset(self) -> None:
        self._pool = PhrasePool(self.size - 1, branches=2)


class JacobiDrafter(LookaheadDrafter):
    """One level: a chain, in which each guess is replaced by the target's choice before it."""

    name = "jacobi"
    window, size = 4, 2
