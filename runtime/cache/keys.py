"""What cached state is looked up by."""

from typing import NamedTuple


class CacheKey(NamedTuple):
    tokens: list[int]
    digest: bytes = b""  # of whatever else shaped their state

    def shared_length(self, other: "CacheKey") -> int:
        """Of the longest common prefix."""
        if self.digest != other.digest:
            return 0
        own, theirs = self.tokens, other.tokens
        if own[: len(theirs)] == theirs[: len(own)]:  # the usual case, at the speed of C
            return min(len(own), len(theirs))
        return next(at for at, token in enumerate(own) if token != theirs[at])
