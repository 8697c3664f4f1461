"""What a KV cache holds for each sequence, and the rows of a pass."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np


class Lane:
    """One sequence's share of a cache: settled tokens, then open slots that hold this round's tree."""

    def __init__(self, index: int, span: int) -> None:
        self.index = index
        self.tokens: list[int] = []
        self.states = np.zeros((0, 0), np.float32)  # of each settled token, if a head reads them
        self.last_seated = 0
        self.open_tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self.masks = np.zeros((span + 1, span), np.bool_)  # the last stays empty: it is the mask of parent -1

    def open(self, token: int, parent: int) -> int:
        """Takes the next open slot for a child of `parent`, or of the settled tokens if that is -1."""
        slot = len(self.open_tokens)
        self.open_tokens.append(token)
        self.parents.append(parent)
        self.depths.append(self.depths[parent] + 1 if parent >= 0 else 0)
        self.masks[slot] = self.masks[parent]
        self.masks[slot, slot] = True
        return slot

    def open_chain(self, tokens: Iterable[int]) -> list[int]:
        """Starts a round with tokens that directly follow the settled ones."""
        self.discard_open()
        return [self.open(token, slot - 1) for slot, token in enumerate(tokens)]

    def discard_open(self) -> None:
        self.open_tokens.clear()
        self.parents.clear()
        self.depths.clear()

    def shared_length(self, tokens: Sequence[int]) -> int:
        pairs = enumerate(zip(self.tokens, tokens, strict=False))
        return next((at for at, (own, other) in pairs if own != other), min(len(self.tokens), len(tokens)))

    def rewind_for(self, tokens: Sequence[int]) -> None:
        """Keeps what `tokens` can reuse. Their last one must run again, for its logits."""
        del self.tokens[min(self.shared_length(tokens), len(tokens) - 1) :]


class Row(NamedTuple):
    lane: Lane
    slot: int
    wants_logits: bool
