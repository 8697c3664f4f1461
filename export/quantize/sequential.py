"""Rounds a model's matrices to int4 in the order of a pass, each on the inputs that the rounded ones give it."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from foretree import kernels
from foretree.export.checkpoint.source import SourceModel
from foretree.export.quantize.efforts import Effort
from foretree.export.quantize.feedback import damped_cholesky, round_with_feedback
from foretree.export.quantize.kernel_product import multiply_on_kernels
from foretree.export.quantize.rounded import Rounded, RoundedMatrices
from foretree.export.quantize.rounding import balance, column_mean_squares, hadamard
from foretree.export.quantize.streaming import CHUNK, StreamedWeights, empty_caches, rows_of
from foretree.kernels.layout import group_size, round_up
from foretree.models.base import Projection

DRIFT_SHARE = 0.5  # of the earlier layers' errors that is undone: all of it would also fit the text's accidents
MOST_OUTPUTS = 4096  # that are rounded at a time
MOST_NORM = 50  # times the median. A text's first token can be 10,000 times larger, which fp32 cannot factorise


def round_model(
    source: SourceModel,
    texts: list[list[int]],
    effort: Effort,
    positive: bool,
    folder: Path,
    advance: Callable[[int], object],
) -> RoundedMatrices:
    """`positive` is for graphs that take no negative scale. `advance` is told of the parameters that are done."""
    texts = texts * 2 if effort.corrects_drift else texts
    run = _Rounding(source, effort, positive, RoundedMatrices(folder), advance)
    with torch.inference_mode(), run:
        source.model(rows_of(texts), empty_caches(source.sizes, texts))
    return run.rounded


class _Rounding(StreamedWeights):
    """To correct drift, the texts come twice: first for the exact weights, and then for the rounded ones."""

    def __init__(
        self,
        source: SourceModel,
        effort: Effort,
        positive: bool,
        rounded: RoundedMatrices,
        advance: Callable[[int], object],
    ) -> None:
        super().__init__(source.parameters)
        self.rounded, self._effort, self._positive, self._advance = rounded, effort, positive, advance
        self._output = source.model.parts.output

    def multiply(self, x: Tensor, parts: Sequence[Projection], stream: Tensor | None) -> Tensor:
        weights = torch.cat([self.parameters.value_of(part.weight) for part in parts])
        exact, inputs = x.tensor_split([len(x) // 2 if self._effort.corrects_drift else 0])
        is_output = parts[0] is self._output  # it may also be the embedding, so it must stay as it is
        drift = None
        if len(exact) and not is_output:
            drift = exact - inputs, None if stream is None else stream[: len(exact)] - stream[len(exact) :]
        rounded = round_matrix(weights, inputs, self._effort, self._positive, drift)
        self.rounded.add(str(self.parameters.name_of(parts[0].weight)), rounded)
        self._advance(weights.numel())
        if is_output:
            return x.new_zeros(1, len(weights))  # nothing reads the logits
        product = x.new_empty(len(x), len(weights))
        if has_kernels := bool(kernels.instruction_sets()):
            multiply_on_kernels(inputs, rounded, product[len(exact) :])
        for rows in (slice(start, start + CHUNK) for start in range(0, len(weights), CHUNK)):
            if len(exact):
                product[: len(exact), rows] = exact @ weights[rows].float().T
            if not has_kernels:
                product[len(exact) :, rows] = inputs @ rounded.weights(rows).T
        return product


def round_matrix(
    weights: Tensor, inputs: Tensor, effort: Effort, positive: bool, drift: tuple[Tensor, Tensor | None] | None = None
) -> Rounded:
    """`drift` is what the inputs lack of the exact model's, and what the stream that takes the outputs lacks."""
    count, group = weights.shape[1], group_size(weights.shape[1])
    norms = torch.linalg.vector_norm(inputs, dim=1, keepdim=True)
    factors = balance(column_mean_squares(inputs), column_mean_squares(weights))
    importance = (MOST_NORM * norms.median() / norms).nan_to_num(1).clamp(max=1)
    levels = torch.empty(round_up(count, group), len(weights), dtype=torch.int8)
    scales = torch.empty(len(levels) // group, len(weights), dtype=torch.float16)
    width = round_up(math.ceil(count / math.ceil(count / effort.most_inputs)), group)
    for start in range(0, count, width):
        own = slice(start, start + width)
        seen = _rotated(inputs[:, own], 1 / factors[own], group).mul_(importance.T)
        factor = damped_cholesky(seen)
        for rows in (slice(first, first + MOST_OUTPUTS) for first in range(0, len(weights), MOST_OUTPUTS)):
            exact = weights[rows, own].float()
            aim = _rotated(exact, factors[own] / group, group)
            if drift:
                lacking = drift[0][:, own] @ exact.T
                if drift[1] is not None and not start:
                    lacking += drift[1][:, rows]
                aim += DRIFT_SHARE * torch.cholesky_solve(seen @ lacking.mul_(importance), factor).nan_to_num(0, 0, 0)
            rounded = round_with_feedback(aim, factor, group, positive, effort.stretches)
            levels[own, rows], scales[start // group : (start + width) // group, rows] = rounded
    return Rounded(levels.T.contiguous(), scales.T.contiguous(), factors)


def _rotated(rows: Tensor, factors: Tensor, group: int) -> Tensor:
    """The Hadamard transform of rows * factors, padded to whole groups, and transposed."""
    result = rows.new_empty(round_up(len(factors), group), len(rows))
    for start in range(0, len(factors), group):
        own = factors[start : start + group]
        torch.mm(
            hadamard(group)[:, : len(own)] * own, rows[:, start : start + group].T, out=result[start : start + group]
        )
    return result
