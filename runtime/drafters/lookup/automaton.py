"""An online suffix automaton over tokens, with approximate counts."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from foretree import kernels

COUNTED_LINKS = 12  # exact counts would take quadratic time on repetitive text


class Match(NamedTuple):
    """The longest ending of some text that occurs in the automaton's, followed by at least one token."""

    state: int
    length: int


class SuffixAutomaton(ABC):
    length = 0
    is_whole = True  # unless an interrupt struck while it was extended

    @abstractmethod
    def extend(self, tokens: Iterable[int]) -> None: ...

    @abstractmethod
    def ending(self) -> Match:
        """The match of the automaton's own text."""

    @abstractmethod
    def advance(self, match: Match, token: int) -> Match: ...

    @abstractmethod
    def continuations(self, match: Match, most: int) -> list[tuple[int, float]]:
        """The tokens that followed a match, with their shares: the commonest first, and then the latest."""


def new_automaton() -> SuffixAutomaton:
    return KernelAutomaton() if kernels.library_path() else PlainAutomaton()


class KernelAutomaton(SuffixAutomaton):
    """The kernels' own, which the native runtime drafts from too."""

    def __init__(self) -> None:
        self._index = kernels.SuffixIndex()

    def extend(self, tokens: Iterable[int]) -> None:
        self.is_whole = False
        self.length += self._index.extend(tokens)
        self.is_whole = True

    def ending(self) -> Match:
        length, state = divmod(self._index.ending(), 1 << 32)
        return Match(state, length)

    def advance(self, match: Match, token: int) -> Match:
        length, state = divmod(self._index.advance(*match, token), 1 << 32)
        return Match(state, length)

    def continuations(self, match: Match, most: int) -> list[tuple[int, float]]:
        return self._index.continuations(*match, most)


class PlainAutomaton(SuffixAutomaton):
    """For an installation with no kernels."""

    def __init__(self) -> None:
        self._last = 0
        # By state: where each token leads, the state of its next shorter suffix, its longest string's
        # length, how often it occurs, and where it last ended.
        self._edges: list[dict[int, int]] = [{}]
        self._links = [-1]
        self._longest = [0]
        self._counts = [0]
        self._ends = [0]

    def extend(self, tokens: Iterable[int]) -> None:
        edges, links, longest = self._edges, self._links, self._longest
        self.is_whole = False
        for token in tokens:
            self.length += 1
            state, added = self._last, self._add_state({}, 0, self.length, 0)
            while state >= 0 and token not in edges[state]:
                edges[state][token] = added
                state = links[state]
            if state >= 0:
                links[added] = known = edges[state][token]
                if longest[known] != longest[state] + 1:
                    clone = self._add_state(dict(edges[known]), links[known], longest[state] + 1, self._counts[known])
                    while state >= 0 and edges[state].get(token) == known:
                        edges[state][token] = clone
                        state = links[state]
                    links[known] = links[added] = clone
            state = self._last = added
            for _ in range(COUNTED_LINKS):
                self._counts[state] += 1
                self._ends[state] = self.length
                if (state := links[state]) <= 0:
                    break
        self.is_whole = True

    def ending(self) -> Match:
        return self._continued(self._last, self.length)

    def advance(self, match: Match, token: int) -> Match:
        state, length = match
        while token not in self._edges[state]:
            if state == 0:
                return Match(0, 0)
            state = self._links[state]
            length = self._longest[state]
        return self._continued(self._edges[state][token], length + 1)

    def continuations(self, match: Match, most: int) -> list[tuple[int, float]]:
        if match.length == 0:
            return []
        edges = self._edges[match.state]
        if len(edges) == 1:
            return [(next(iter(edges)), 1.0)]
        weights = {token: self._counts[state] + self._ends[state] / (2 * self.length) for token, state in edges.items()}
        total = sum(weights.values())
        return [(token, weights[token] / total) for token in heapq.nlargest(most, weights, weights.__getitem__)]

    def _continued(self, state: int, length: int) -> Match:
        """Only the whole text's state has no edges."""
        if state and not self._edges[state]:
            state = self._links[state]
            length = self._longest[state]
        return Match(state, length)

    def _add_state(self, edges: dict[int, int], link: int, longest: int, count: int) -> int:
        self._edges.append(edges)
        self._links.append(link)
        self._longest.append(longest)
        self._counts.append(count)
        self._ends.append(self.length)
        return len(self._edges) - 1
