"""Weight quantization: balance the inputs, rotate each group, and search for each group's scale."""

import functools

import torch
from torch import Tensor

BITS = {"int4": 4, "int8": 8, "none": 32}
CHUNK_WEIGHTS = 1 << 18  # small enough to stay in cache while a scale is searched for
# Where a group's largest weight may land, in levels. Past 8 it is clipped, for finer steps among the rest.
INT4_REACHES = (7.6, 8.0, 8.4, 8.8, 9.3, 9.9)


def column_mean_squares(matrix: Tensor) -> Tensor:
    chunks = matrix.split(CHUNK_WEIGHTS // matrix.shape[1] + 1)
    return torch.stack([chunk.float().square().sum(0) for chunk in chunks]).sum(0) / len(matrix)


def balance(input_mean_squares: Tensor, weight_mean_squares: Tensor) -> Tensor:
    """A factor for each input, to multiply its weights by and to divide it by.

    Rounding adds equal noise to all weights of a rotated group, and the fourth root of this ratio
    minimises what that noise does to the output. The balanced weights have a mean square of 1,
    which keeps their scales well inside fp16.
    """

    def damped(mean_squares: Tensor) -> Tensor:
        mean_squares = mean_squares.double().nan_to_num(0, 0, 0)
        return mean_squares + 0.02 * mean_squares.median() + 1e-9 * mean_squares.mean() + 1e-60

    weight_mean_squares = damped(weight_mean_squares)
    factors = (damped(input_mean_squares) / weight_mean_squares) ** 0.25
    return (factors / (factors.square() * weight_mean_squares).mean().sqrt()).clamp(1e-15, 1e15).float()


@functools.cache
def hadamard(size: int) -> Tensor:
    """Sylvester's matrix of ones and minus ones. It is its own inverse, times `size`."""
    return torch.ones(1, 1) if size == 1 else torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard(size // 2))


def rotate(weights: Tensor, group: int) -> Tensor:
    """Undoes the kernels' transform of the inputs. It also leaves a group with no outliers to waste levels on."""
    return (weights.reshape(-1, group) @ (hadamard(group) / group)).reshape(weights.shape)


def quantize(
    weights: Tensor, group: int, bits: int, positive: bool = False, rough: bool = False
) -> tuple[Tensor, Tensor]:
    """Signed levels [rows, inputs] and fp16 scales [rows, groups]. `rough` spares the search for scales."""
    groups = weights.reshape(-1, group)
    if bits == 8:
        scales, lowest, highest = groups.abs().amax(1, keepdim=True) / 127, -127, 127
    elif rough:
        scales, lowest, highest = groups.abs().amax(1, keepdim=True) / 7.5, -8, 7
    else:
        scales, lowest, highest = _int4_scales(groups, positive), -8, 7
    scales = scales.clamp(-65504, 65504).half()
    levels = (groups / scales.float().where(scales != 0, 1)).round_().clamp_(lowest, highest)
    return levels.to(torch.int8).reshape(weights.shape), scales.reshape(len(weights), -1)


def _int4_scales(groups: Tensor, positive: bool) -> Tensor:
    """The least-squares scale of the best rounding. Unless it must be positive, the largest weight gets -8."""
    lowest, highest = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    peak = torch.where(highest > -lowest, highest, lowest)
    if positive:
        peak = -torch.maximum(highest * (8 / 7), -lowest)
    unit = groups / -peak.where(peak != 0, -1)
    best_fit, best_scale = torch.zeros_like(peak), torch.zeros_like(peak)
    for reach in INT4_REACHES:
        levels = (unit * reach).round_().clamp_(-8, 7)
        overlap = (levels * groups).sum(1, keepdim=True)
        scale = overlap / levels.square_().sum(1, keepdim=True).clamp_(min=1)
        best_scale = torch.where(overlap * scale > best_fit, scale, best_scale)
        best_fit = torch.maximum(best_fit, overlap * scale)
    return best_scale
