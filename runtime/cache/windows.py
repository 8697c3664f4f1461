"""Sliding windows: gives back the memory of keys and values that a layer has left behind, and knows which are gone."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from foretree.kernels.layout import BLOCK, round_up
from foretree.runtime.cache.layouts import BlockLayout
from foretree.runtime.cache.swap import Segment
from foretree.runtime.engines.base import Buffer

# In tokens. A later request can reuse a prefix that ends in a text's start, or in its last stretch.
KEPT_START, KEPT_STRETCH = 1024, 1024


class SlidingWindows:
    def __init__(self, tensors: Sequence[Buffer], layout: BlockLayout, window: int) -> None:
        """`tensors` are the caches of the layers that have a window."""
        self._tensors, self._layout, self._window = tensors, layout, window
        self._released = np.zeros(tensors[0].shape[:2], np.bool_)  # [sequence, block]

    def is_due(self, sequence: int, length: int) -> bool:
        end = self._end_of_unused(length)
        return end * BLOCK > KEPT_START and not self._released[sequence, end - 1]

    def slide(self, sequence: int, length: int, kept: int) -> None:
        """The first `kept` tokens stay, whatever their age."""
        self._release(sequence, _blocks(max(kept, KEPT_START)), self._end_of_unused(length))

    def resumable(self, sequence: int, length: int) -> int:
        """The most tokens, up to `length`, after which the whole window is still there."""
        return self._resumable(self._released[sequence], length)

    def resumable_from(self, segments: Iterable[Segment], length: int) -> int:
        """The same for a text that was swapped out."""
        released = np.zeros(self._released.shape[1], np.bool_)
        for start, end, _, gaps in segments:
            released[start // BLOCK : _blocks(end)] |= False if gaps is None else gaps
        return self._resumable(released, length)

    def whole(self, sequence: int, length: int) -> int:
        """The most tokens, up to `length`, of which none is gone."""
        return min([length, *(BLOCK * np.flatnonzero(self._released[sequence])[:1]).tolist()])

    def rewind(self, sequence: int, length: int) -> None:
        self._released[sequence, _blocks(length) :] = False

    def gaps(self, sequence: int, start: int, end: int) -> NDArray[np.bool_]:
        """For a copy of these tokens: which of its blocks are gone."""
        return self._released[sequence, start // BLOCK : _blocks(end)].copy()

    def restore_gaps(self, sequence: int, start: int, end: int, gaps: NDArray[np.bool_] | None) -> None:
        """After such a copy was written."""
        self._released[sequence, start // BLOCK : _blocks(end)] = False if gaps is None else gaps
        for block in [] if gaps is None else (start // BLOCK + np.flatnonzero(gaps)).tolist():
            self._give_back(sequence, block, block + 1)

    def _resumable(self, released: NDArray[np.bool_], length: int) -> int:
        for block in np.flatnonzero(released[: _blocks(length)])[::-1].tolist():
            if (block + 1) * BLOCK <= length - self._window:
                break
            length = block * BLOCK
        return length

    def _end_of_unused(self, length: int) -> int:
        return (length - self._window - KEPT_STRETCH) // BLOCK

    def _release(self, sequence: int, first: int, end: int) -> None:
        if first < end:
            self._released[sequence, first:end] = True
            self._give_back(sequence, first, end)

    def _give_back(self, sequence: int, first: int, end: int) -> None:
        for tensor in self._tensors:
            (offset,), size = self._layout.byte_ranges(tensor, sequence, first * BLOCK, end * BLOCK)
            tensor.release(offset, size)


def _blocks(length: int) -> int:
    return round_up(length, BLOCK) // BLOCK
