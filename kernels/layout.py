"""How the kernels want weights and the KV cache laid out. One layout serves every instruction set.

A matrix is cut into panels of 32 output columns, each contiguous. Within a panel, four bytes hold four
consecutive inputs of one column (eight at int4, the later four in the high nibbles), and the 32 columns
follow one another: 64 bytes are then one operand of AVX-512, two of AVX2 or four of NEON.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

DOMAIN = "foretree.cpu"
# A test holds these seven to kernels.h.
PANEL = 32  # output columns that are packed together, and that a trimmed head computes or skips together
BLOCK = 32  # cache slots that are stored together
MAX_HEAD_DIM = 512
MAX_TAPS = 16
MAX_EXPERTS = 1024
SCALE_ROWS = 2  # of 32 bytes: the fp16 scales that follow a block's keys, and its values, at int8
BIAS_MARGIN = 16  # equal entries at each end of a table of relative biases
NORMS = ("none", "rms", "layer")
ACTIVATIONS = ("none", "swiglu", "geglu", "gelu", "softcap", "silu", "exact_gelu", "relu")
GATES = ("sigmoid", "silu", "gelu")


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def group_size(inputs: int) -> int:
    """How many inputs share a scale: as many as divide the row, since larger groups are faster."""
    return next((size for size in (128, 64) if inputs % size == 0), 32)


def column_order(sizes: list[int], gated: bool) -> NDArray[np.int64]:
    """For each packed column, its row in the stacked matrices of these sizes; -1 is padding.

    A gated pair alternates by half panels, so that each panel yields 16 finished outputs.
    """

    def padded(start: int, count: int, multiple: int) -> NDArray[np.int64]:
        rows = np.arange(start, start + count, dtype=np.int64)
        return np.pad(rows, (0, -count % multiple), constant_values=-1).reshape(-1, multiple)

    if not gated:
        return padded(0, sum(sizes), PANEL).ravel()
    half = sum(sizes) // 2
    return np.hstack([padded(0, half, PANEL // 2), padded(half, half, PANEL // 2)]).ravel()


def pack_values(values: NDArray[Any], bits: int) -> NDArray[Any]:
    """Pack [columns, inputs] of floats (32 bits), or of signed levels (8 or 4)."""
    # Four bytes move as one word, which NumPy does many times as fast.
    words: NDArray[Any] = np.ascontiguousarray(values, np.float32 if bits == 32 else np.int8).view(np.uint32)
    if bits == 4:
        words = (words[:, ::2] & 0x0F0F0F0F | words[:, 1::2] << 4 & 0xF0F0F0F0) ^ 0x88888888  # each level plus 8
    packed = np.ascontiguousarray(words.reshape(len(values) // PANEL, PANEL, -1).swapaxes(1, 2))
    return packed.view(np.float32) if bits == 32 else packed[..., None].view(np.int8 if bits == 8 else np.uint8)


def pack_scales(scales: NDArray[Any]) -> NDArray[np.float16]:
    """Pack [columns, groups] as [panels, groups, 32]."""
    return np.ascontiguousarray(scales.reshape(len(scales) // PANEL, PANEL, -1).swapaxes(1, 2), np.float16)


def cache_shape(heads: int, head_dim: int, scaled: bool = False) -> list[int | str]:
    """Blocks of 32 slots come first, so a short sequence touches only the start of its memory."""
    return ["sequences", "blocks", heads, 2, round_up(head_dim, BLOCK) + scaled * SCALE_ROWS, BLOCK]


def state_shapes(heads: int, key_size: int, value_size: int, span: int) -> tuple[list[int | str], list[int | str]]:
    """Of a recurrence's state, in strips of 32 values; and of its stash, with each slot's change, key and decay."""
    values = round_up(value_size, PANEL)
    stashed = round_up(values + key_size + 1, 16)  # to whole cache lines
    return ["sequences", heads, values // PANEL, key_size, PANEL], ["sequences", heads, span, stashed]
