"""What cached state is looked up by."""

from typing import NamedTuple


class CacheKey(NamedTuple):
    tokens: list[int]
    digest: bytes = b""  # of whatever else shaped their state
    placed: tuple[tuple[int, bytes], ...] = ()  # the same for what only shapes it from a position on, as pictures do

    def shared_length(self, other: "CacheKey") -> int:
        """Of the longest common prefix."""
        if self.digest != other.digest:
            return 0
        own, theirs = self.tokens, other.tokens
        if self.placed != other.placed:
            own = own[: min(position for position, _ in {*self.placed} ^ {*other.placed})]
        if own[: len(theirs)] == theirs[: len(own)]:  # the usual case, at the speed of C
            return min(len(own), len(theirs))
        return next(at for at, token in enumerate(own) if token != theirs[at])
