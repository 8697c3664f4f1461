"""Swap space: host memory for pinned prefixes and preempted sequences, once their place in the cache is taken."""

import logging
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.bundle.archives import Arrays
from foretree.runtime.cache.keys import CacheKey
from foretree.runtime.cache.snapshots import Snapshot
from foretree.runtime.request.source import Source

logger = logging.getLogger("foretree")


class Owner(Protocol):
    """Whoever a sequence's cache is in use for."""

    @property
    def source(self) -> Source: ...

    @property
    def ended(self) -> bool: ...


class Segment(NamedTuple):
    """A copy of the state of the tokens from `start` to `end`."""

    start: int
    end: int
    arrays: Arrays
    gaps: NDArray[np.bool_] | None = None  # for each block: whether a sliding window has left it behind


@dataclass(eq=False)
class KeptText:
    """Tokens that must survive eviction. Only what eviction would have lost is copied out."""

    key: CacheKey
    owner: "weakref.ref[Owner] | None"  # None for a pinned prefix
    snapshots: Sequence[Snapshot] = ()  # of any recurrent state: at its end, and shortly before
    segments: list[Segment] = field(default_factory=list)  # in order, up to its last token

    @property
    def resident(self) -> int:
        """How many of its leading tokens have no copy, and so must stay in some sequence's cache."""
        return self.segments[0].start if self.segments else len(self.key.tokens)

    @property
    def swapped(self) -> int:
        return len(self.key.tokens) - self.resident


class SwapSpace:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity  # in tokens
        self._texts: list[KeptText] = []  # least recently used first

    def __iter__(self) -> Iterator[KeptText]:
        return iter(self._texts)

    def keep(self, key: CacheKey, owner: Owner | None = None, snapshots: Sequence[Snapshot] = ()) -> None:
        own = None if owner is None else weakref.ref(owner)
        others = (text for text in self if (text.key, text.owner) != (key, own))
        self._texts = [*others, KeptText(key, own, snapshots)]

    def touch(self, text: KeptText) -> None:
        self._texts = [*(other for other in self if other is not text), text]

    def unpin(self, key: CacheKey | None) -> bool:
        """That prefix, or all. Returns whether there was one."""
        before = len(self._texts)
        self._texts = [text for text in self if text.owner or key not in (None, text.key)]
        return len(self._texts) < before

    def release(self, resumed: Owner | None = None) -> None:
        """Drops the texts of sequences that have ended, and that of one that is back in the cache."""
        self._texts = [
            text
            for text in self
            if not text.owner or ((owner := text.owner()) not in (None, resumed) and not owner.ended)
        ]

    def trim(self) -> None:
        """Sequences go before pinned prefixes: they are prefilled again when they resume."""
        while sum(text.swapped for text in self) > self._capacity:
            dropped = min((text for text in self if text.swapped), key=lambda text: text.owner is None)
            self._texts.remove(dropped)
            if dropped.owner is None:
                logger.warning("a prefix of %d tokens is unpinned, for lack of room", len(dropped.key.tokens))

    def clear(self) -> None:
        self._texts = []
