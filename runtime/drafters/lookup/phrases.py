"""A pool of short phrases, and the drafter that fills one from the draft model's trees (Ouroboros)."""

from collections import OrderedDict
from collections.abc import Sequence

from foretree.runtime.drafters.base import Drafter, Guesses
from foretree.runtime.tree import Node

MAX_ENTRIES = 16384


class PhrasePool:
    """From a few tokens to those that came next. The least recently added are dropped."""

    def __init__(self, longest: int, branches: int) -> None:
        self._longest, self._branches = longest, branches
        self._entries: OrderedDict[tuple[int, ...], list[int]] = OrderedDict()

    def add(self, before: Sequence[int], token: int) -> None:
        key = tuple(before[-self._longest :])
        self._entries[key] = [token, *(other for other in self._entries.pop(key, []) if other != token)][
            : self._branches
        ]
        if len(self._entries) > MAX_ENTRIES:
            self._entries.popitem(last=False)

    def guess(self, node: Node) -> Guesses:
        ending = tuple(node.ending(self._longest))
        for size in range(len(ending), 0, -1):
            if tokens := self._entries.get(ending[-size:]):
                return [(token, size / (size + 3) / 3**rank) for rank, token in enumerate(tokens)]
        return []


class PhraseDrafter(Drafter):
    """What the draft model wrote past a rejected token often fits again after the right one."""

    name = "phrases"

    def __init__(self, authors: Sequence[str]) -> None:
        """`authors` are the names that the draft model goes by."""
        self._authors = authors
        self.reset()

    def guess(self, nodes: list[Node]) -> list[Guesses]:
        return [self._pool.guess(node) for node in nodes]

    def observe(self, root: Node, emitted: list[int]) -> None:
        corrected, waiting = dict(root.follow(emitted)), [root]
        author = next((name for name in self._authors if name in root.proposals), "")
        for node in waiting:
            if proposal := node.proposals.get(author):
                token = corrected.get(node, max(proposal, key=proposal.__getitem__))
                self._pool.add([node.token], token)
                self._pool.add(node.ending(2), token)
                waiting += node.children.values()

    def reset(self) -> None:
        self._pool = PhrasePool(longest=2, branches=1)
