"""Copies of recurrent state. A state cannot be cut back, so a prefix is reused up to the last snapshot inside it."""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from foretree.runtime.bundle.archives import Arrays
from foretree.runtime.cache.keys import CacheKey

PERIOD = 512  # tokens between the snapshots that any text gets
NEAR = 32  # tokens that are prefilled again, rather than spared by a snapshot of their own
BYTES, LEAST, MOST = 128 << 20, 5, 32  # kept for each sequence: as many as fit, within these counts


@dataclass(eq=False)
class Snapshot:
    """The state after these tokens. It is the same whichever sequence read them."""

    key: CacheKey
    arrays: Arrays
    last_used: int = 0

    @property
    def length(self) -> int:
        return len(self.key.tokens)

    def begins(self, key: CacheKey) -> bool:
        return self.key.digest == key.digest and self.key.tokens == key.tokens[: self.length]


def marks_for(prompt: Sequence[int], end_tokens: Collection[int]) -> set[int]:
    """Where a later prompt is likely to part from this one: after its first message and its last two, or at its end."""
    ends = [at + 1 for at, token in enumerate(prompt) if token in end_tokens]
    return {*ends[:1], *ends[-2:], *([] if ends and len(prompt) - ends[-1] < NEAR else [len(prompt)])}


class Snapshots:
    def __init__(self, sequences: int, size: int, pinned: Callable[[], Iterable[Snapshot]]) -> None:
        """Each takes `size` bytes. `pinned` lists those that others hold on to."""
        self.capacity = sequences * min(max(BYTES // size, LEAST), MOST)
        self._pinned, self._own = pinned, list[Snapshot]()
        self._clock = itertools.count(1)

    def within(self, key: CacheKey, length: int) -> list[Snapshot]:
        """Those that lie in the first `length` tokens of `key`, shortest first."""
        found = {own.length: own for own in [*self._own, *self._pinned()] if own.length <= length and own.begins(key)}
        return [found[at] for at in sorted(found)]

    def add(self, snapshot: Snapshot, is_of_use: Callable[[Snapshot], bool]) -> None:
        """Room is made by those that are of no use, and then by the one that spares the fewest tokens for its age."""
        self.touch(snapshot)
        if len(self._own) >= self.capacity:
            self._own = list(filter(is_of_use, self._own))
        if len(self._own) >= self.capacity:
            self._own.remove(min(self._own, key=lambda own: self._spared(own) / (snapshot.last_used - own.last_used)))
        self._own.append(snapshot)

    def touch(self, snapshot: Snapshot) -> None:
        snapshot.last_used = next(self._clock)

    def clear(self) -> None:
        self._own = []

    def _spared(self, snapshot: Snapshot) -> int:
        return snapshot.length - max((own.length for own in self.within(snapshot.key, snapshot.length - 1)), default=0)
