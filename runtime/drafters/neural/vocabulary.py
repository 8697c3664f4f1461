"""How a draft model's tokens and the target's stand for each other."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.bundle.archives import checked, read_archive

MAX_PIECES = 8  # draft tokens for one of the target's


class VocabularyMap:
    """For a shared tokenizer, though either vocabulary may be padded further."""

    def __init__(self, target_size: int, draft_size: int) -> None:
        self._target_size, self._draft_size = target_size, draft_size

    def to_draft(self, tokens: list[int]) -> list[int]:
        return [token if token < self._draft_size else 0 for token in tokens]

    def guesses(self, tokens: list[int], chances: list[float]) -> list[tuple[int, float]]:
        return list(zip(tokens, chances, strict=True))

    def logits(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        shared = logits[: self._target_size]
        return np.pad(shared, (0, self._target_size - len(shared)), constant_values=-np.inf)


class ReducedVocabularyMap(VocabularyMap):
    """For a head that reads the target's tokens, but scores only some."""

    to_target: NDArray[np.int32]

    def __init__(self, target_size: int, draft_size: int, path: Path) -> None:
        super().__init__(target_size, draft_size)
        with read_archive(path, "vocabulary bridge", "") as arrays:
            self.to_target = checked(arrays["to_target"], np.int32, draft_size, below=target_size)

    def to_draft(self, tokens: list[int]) -> list[int]:
        return tokens

    def guesses(self, tokens: list[int], chances: list[float]) -> list[tuple[int, float]]:
        return list(zip(self.to_target[tokens].tolist(), chances, strict=True))

    def logits(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        widened = np.full(self._target_size, -np.inf, np.float32)
        widened[self.to_target] = logits
        return widened


class TokenizerMap(ReducedVocabularyMap):
    """The draft reads each target token as the pieces that spell it, and its guess stands for its own first piece.

    Tokens are never merged across a boundary, so nothing that is committed has to be read again.
    """

    def __init__(self, target_size: int, draft_size: int, path: Path) -> None:
        super().__init__(target_size, draft_size, path)
        with read_archive(path, "vocabulary bridge", "") as arrays:
            self._pieces = checked(arrays["pieces"], np.int32, target_size, MAX_PIECES, below=draft_size)
            self._counts = checked(arrays["counts"], np.int32, target_size, below=MAX_PIECES + 1).clip(1)

    def to_draft(self, tokens: list[int]) -> list[int]:
        return [piece for token in tokens for piece in self._pieces[token, : self._counts[token]].tolist()]

    def guesses(self, tokens: list[int], chances: list[float]) -> list[tuple[int, float]]:
        merged: dict[int, float] = {}
        for token, chance in zip(self.to_target[tokens].tolist(), chances, strict=True):
            merged[token] = merged.get(token, 0.0) + chance
        return list(merged.items())

    def logits(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        with np.errstate(divide="ignore"):
            weights = np.bincount(self.to_target, np.exp(logits - logits.max()), self._target_size)
            return np.log(weights).astype(np.float32)
