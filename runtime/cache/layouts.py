"""Where a token's keys and values lie in a cache tensor. docs/bundle.md gives both shapes."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foretree.kernels.layout import BLOCK, SCALE_ROWS, round_up
from foretree.runtime.engines.base import Buffer, Buffers


class Move(NamedTuple):
    """An accepted token's keys and values go from a pending slot to the slot of its position."""

    sequence: int
    source: int
    destination: int


class BlockLayout:
    """For our kernels: [sequences, blocks, KV heads, 2, head dim, 32]. Only live slots are read."""

    keeps_nan = False

    def __init__(self, context: int, max_rows: int) -> None:
        self.sizes = {"blocks": round_up(context + max_rows, BLOCK) // BLOCK}

    def byte_ranges(self, tensor: Buffer, sequence: int, start: int, end: int) -> tuple[list[int], int]:
        """The offsets of the blocks that hold these slots, and the bytes at each. `start` begins a block."""
        sequences, blocks = tensor.shape[:2]
        block = tensor.size // (sequences * blocks)
        return [(sequence * blocks + start // BLOCK) * block], (round_up(end, BLOCK) - start) // BLOCK * block

    def clear_past(self, tensor: Buffer, data: NDArray[np.uint8], end: int) -> None:
        """Zeroes the rest of the last block in a copy, which may hold another request's keys and values."""
        if used := end % BLOCK:
            last = data.view(tensor.host_dtype).reshape(-1, *tensor.shape[2:])[-1]
            size = last.shape[2] // BLOCK * BLOCK
            last[:, 0, :size, used:] = 0  # keys are [dimension, slot]
            for strip in range(0, size, BLOCK):
                last[:, 1, strip + used : strip + BLOCK] = 0  # values are [strip, slot, dimension]
            if size < last.shape[2]:
                last.reshape(len(last), 2, -1)[:, :, size * BLOCK + used * SCALE_ROWS :] = 0

    def write_moves(self, buffers: Buffers, moves: Mapping[int, list[Move]]) -> Iterator[None]:
        """Fills the commit graph's inputs from each sequence's moves. Yields whenever it should run."""
        table, waiting = buffers["moves"].host, [move for own in moves.values() for move in own]
        for start in range(0, len(waiting), len(table)):
            some = waiting[start : start + len(table)]
            table[: len(some)], buffers["live_moves"].host[0] = some, len(some)
            yield


class FlatLayout:
    """For stock operators: [sequences, KV heads, capacity, head dim].

    Every pass writes a whole bucket of slots for every sequence. Padding lands past a sequence's own rows, and an
    absent sequence takes it in its last slots.
    """

    keeps_nan = True  # masked slots are multiplied by zero, so one NaN spoils every later pass

    def __init__(self, context: int, max_rows: int) -> None:
        self.sizes = {"capacity": round_up(context + 2 * max_rows, 64)}  # fused attention wants a round number
        self.spare_slot = self.sizes["capacity"] - max_rows

    def byte_ranges(self, tensor: Buffer, sequence: int, start: int, end: int) -> tuple[list[int], int]:
        _, heads, capacity, head_dim = tensor.shape
        slot = head_dim * tensor.host_dtype.itemsize
        return [((sequence * heads + head) * capacity + start) * slot for head in range(heads)], (end - start) * slot

    def clear_past(self, tensor: Buffer, data: NDArray[np.uint8], end: int) -> None:
        """A copy ends at its last slot."""

    def write_moves(self, buffers: Buffers, moves: Mapping[int, list[Move]]) -> Iterator[None]:
        sources, starts = buffers["sources"].host, buffers["starts"].host
        for sequence, own in moves.items():
            if own:
                sources[:], starts[:] = 0, self.spare_slot
                sources[: len(own)], starts[sequence] = [move.source for move in own], own[0].destination
                yield


def layout_for(portable: bool, context: int, max_rows: int) -> BlockLayout | FlatLayout:
    return (FlatLayout if portable else BlockLayout)(context, max_rows)
