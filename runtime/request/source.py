"""What a sequence is conditioned on beside its own tokens: a text or a sound that it attends to, or pictures."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.cache.keys import CacheKey


class EncoderInput(NamedTuple):
    """One run of an encoder."""

    digest: bytes
    read: Callable[[], NDArray[Any]]  # only called if the encoder's output is not cached

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        values = np.ascontiguousarray(values)
        return cls(hashlib.sha256(values.data).digest(), lambda: values)


class Source(NamedTuple):
    attended: EncoderInput | None = None  # through cross-attention
    tokens: tuple[int, ...] = ()  # of that, if it is a text
    placed: tuple[tuple[int, EncoderInput], ...] = ()  # in order: from each position on, outputs replace embeddings
    pictures: tuple[range, ...] = ()  # the positions of each, with the tokens that mark it

    def key_for(self, tokens: list[int]) -> CacheKey:
        placed = tuple((position, tile.digest) for position, tile in self.placed)
        return CacheKey(tokens, self.attended.digest if self.attended else b"", placed)

    def without_pictures(self, tokens: list[int]) -> list[int]:
        kept = list(tokens)
        for picture in reversed(self.pictures):
            del kept[picture.start : picture.stop]
        return kept


NO_SOURCE = Source()
