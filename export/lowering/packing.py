"""Turns checkpoint matrices into the kernels' packed form."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from foretree.export.quantize.rounded import Rounded
from foretree.export.quantize.rounding import CHUNK_WEIGHTS, balance, column_mean_squares, quantize, rotate
from foretree.kernels import layout


@dataclass(frozen=True)
class PackedMatrix:
    values: NDArray[Any]
    scales: NDArray[np.float16] | None
    gain: Tensor  # undoes the balancing: one factor for each input, padded like the values


def pack_matrix(
    parts: Sequence[Tensor], gated: bool, bits: int, input_mean_squares: Tensor | None, rough: bool = False
) -> PackedMatrix:
    """Packs matrices [outputs, inputs] that share their input, side by side."""
    stacked = parts[0] if len(parts) == 1 else torch.cat(list(parts))
    order = torch.from_numpy(layout.column_order([len(part) for part in parts], gated))
    group = layout.group_size(stacked.shape[1])
    padding = (0, -stacked.shape[1] % group)

    def chunks() -> Iterator[Tensor]:
        for rows in order.split(layout.round_up(CHUNK_WEIGHTS // stacked.shape[1] + 1, layout.PANEL)):
            yield stacked[rows].float() * (rows >= 0)[:, None]

    if bits == 32:
        values = [layout.pack_values(functional.pad(chunk, padding).numpy(), bits) for chunk in chunks()]
        return PackedMatrix(np.concatenate(values), None, functional.pad(torch.ones(stacked.shape[1]), padding))
    weight_mean_squares = column_mean_squares(stacked)
    factors = balance(
        torch.ones_like(weight_mean_squares) if input_mean_squares is None else input_mean_squares, weight_mean_squares
    )
    values, scales = [], []
    for chunk in chunks():
        levels, steps = quantize(rotate(functional.pad(chunk * factors, padding), group), group, bits, rough=rough)
        values.append(layout.pack_values(levels.numpy(), bits))
        scales.append(layout.pack_scales(steps.numpy()))
    return PackedMatrix(np.concatenate(values), np.concatenate(scales), functional.pad(1 / factors, padding))


def pack_rounded(matrix: Rounded, sizes: list[int], gated: bool) -> PackedMatrix:
    """`sizes` are the outputs of each of its parts."""
    order = layout.column_order(sizes, gated)
    levels, scales = matrix.levels.numpy()[order], matrix.scales.numpy()[order]
    levels[order < 0] = scales[order < 0] = 0
    gain = functional.pad(1 / matrix.factors, (0, levels.shape[1] - len(matrix.factors)))
    return PackedMatrix(layout.pack_values(levels, matrix.bits), layout.pack_scales(scales), gain)


def pack_bias(parts: Sequence[Tensor], gated: bool) -> NDArray[np.float32]:
    order = torch.from_numpy(layout.column_order([len(part) for part in parts], gated))
    return (torch.cat(list(parts)).float()[order] * (order >= 0)).numpy()
