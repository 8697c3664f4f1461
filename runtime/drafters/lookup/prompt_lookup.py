"""Copies on from where the last few tokens stood before: prompt lookup, and CopySpec."""

import weakref
from dataclasses import dataclass, field

from foretree.runtime.drafters.base import Drafter, Guesses
from foretree.runtime.request.sequence import Sequence
from foretree.runtime.tree import Node


@dataclass
class _Index:
    read: int = 0
    following: dict[tuple[int, ...], int] = field(default_factory=dict)  # by n-gram: the place after it


class LookupDrafter(Drafter):
    name = "lookup"
    sizes: tuple[int, ...] = (3, 2, 1)
    prefers_latest = True

    def __init__(self) -> None:
        self._indexes: weakref.WeakKeyDictionary[Sequence, _Index] = weakref.WeakKeyDictionary()
        self._cursors: dict[Node, tuple[int, int]] = {}  # of this round: the place to copy, and the tokens matched

    def guess(self, nodes: list[Node]) -> list[Guesses]:
        return [self._guess_after(node) for node in nodes]

    def observe(self, root: Node, emitted: list[int]) -> None:
        self._cursors.clear()

    def _guess_after(self, node: Node) -> Guesses:
        tokens = node.sequence.tokens
        place, matched = self._cursors.get(node.parent or node, (0, 0))
        if matched and tokens[place] == node.token and place + 1 < len(tokens):
            place, matched = place + 1, matched + 1
        else:
            following, ending = self._index(node.sequence), tuple(node.ending(self.sizes[0]))
            found = ((following[ending[-size:]], size) for size in self.sizes if ending[-size:] in following)
            place, matched = next(found, (0, 0))
        self._cursors[node] = place, matched
        return [(tokens[place], matched / (matched + 2.5))] if matched else []

    def _index(self, sequence: Sequence) -> dict[tuple[int, ...], int]:
        index, tokens = self._indexes.setdefault(sequence, _Index()), sequence.tokens
        note = index.following.__setitem__ if self.prefers_latest else index.following.setdefault
        for place in range(index.read, len(tokens)):
            for size in self.sizes:
                if size <= place:
                    note(tuple(tokens[place - size : place]), place)
        index.read = len(tokens)
        return index.following


class CopyDrafter(LookupDrafter):
    """Speaks only on a whole 3-gram, and leaves the rest to another drafter."""

    name = "copy"
    sizes = (3,)
    prefers_latest = False
