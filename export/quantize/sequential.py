"""Rounds a model's matrices to int4 in the order of a pass, each on the inputs that the rounded ones give it."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from foretree import kernels
from foretree.export.checkpoint.source import SourceModel
from foretree.export.quantize.calibrate import attended_by
from foretree.export.quantize.efforts import Effort
from foretree.export.quantize.feedback import plan_steps, round_with_feedback, strong_directions
from foretree.export.quantize.kernel_product import multiply_on_kernels
from foretree.export.quantize.rounded import Rounded, RoundedMatrices
from foretree.export.quantize.rounding import balance, column_mean_squares, hadamard, quantize, rotate
from foretree.export.quantize.sensitivity import int8_matrices
from foretree.export.quantize.streaming import CHUNK, StreamedWeights, empty_caches, rows_of
from foretree.kernels.layout import group_size, round_up
from foretree.models.base import Projection

DRIFT_SHARE = 0.5  # of the earlier layers' errors that is undone: all of it would also fit the text's accidents
MOST_OUTPUTS = 4096  # that are rounded at a time
MOST_NORM = 50  # times the median. A text's first token can be 10,000 times larger, and would hide the rest


def round_model(
    source: SourceModel,
    texts: list[list[int]],
    effort: Effort,
    positive: bool,
    folder: Path,
    advance: Callable[[int], object],
) -> RoundedMatrices:
    """`positive` is for graphs that take no negative scale. `advance` is told of the parameters that are done."""
    if source.spec.get("expert_parameters"):  # two passes would choose other experts, and all have the same bits
        effort = effort._replace(corrects_drift=False, int8_share=0)
    at_int8 = int8_matrices(source, texts, effort.int8_share)
    texts = texts * 2 if effort.corrects_drift else texts
    run = _Rounding(source, effort, positive, at_int8, RoundedMatrices(folder), advance)
    attended = attended_by(source, texts)
    with torch.inference_mode(), run:
        source.model(rows_of(texts, attended), empty_caches(source.sizes, texts, attended))
    return run.rounded


class _Rounding(StreamedWeights):
    """To correct drift, the texts come twice: first for the exact weights, and then for the rounded ones."""

    def __init__(
        self,
        source: SourceModel,
        effort: Effort,
        positive: bool,
        at_int8: set[str],
        rounded: RoundedMatrices,
        advance: Callable[[int], object],
    ) -> None:
        super().__init__(source.parameters)
        self.rounded, self._effort, self._positive, self._advance = rounded, effort, positive, advance
        self._at_int8, self._output = at_int8, source.model.parts.output

    def multiply(self, x: Tensor, parts: Sequence[Projection], stream: Tensor | None) -> Tensor:
        name, weights = str(self.parameters.name_of(parts[0].weight)), self.stacked(parts)
        exact, inputs = x.tensor_split([len(x) // 2 if self._effort.corrects_drift else 0])
        is_output = parts[0] is self._output  # it may also be the embedding, so it must stay as it is
        if name in self._at_int8:
            rounded = round_to_int8(weights, inputs)
        elif len(exact) and not is_output:
            drift = [own[: len(exact)] - own[len(exact) :] for own in (x, stream) if own is not None]
            rounded = round_matrix(weights, inputs, self._effort, self._positive, drift)
        else:
            rounded = round_matrix(weights, inputs, self._effort, self._positive)
        self.rounded.add(name, rounded)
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
    weights: Tensor, inputs: Tensor, effort: Effort, positive: bool, drift: Sequence[Tensor] = ()
) -> Rounded:
    """`drift` is what the inputs lack of the exact model's, and then what any stream that takes the outputs lacks."""
    count, group = weights.shape[1], group_size(weights.shape[1])
    norms = torch.linalg.vector_norm(inputs, dim=1, keepdim=True)
    factors = balance(column_mean_squares(inputs), column_mean_squares(weights))
    importance = (MOST_NORM * norms.median() / norms).nan_to_num(1).clamp(max=1)
    found = strong_directions((inputs * factors.reciprocal()).mul_(importance), effort.rank)
    directions = _rotated(found.inputs.T, torch.full_like(factors, group**-0.5), group)
    steps = plan_steps(directions, group)
    regression = (found.regression * importance).T * (DRIFT_SHARE / group**0.5)
    lacks = [(regression @ own).nan_to_num(0, 0, 0) for own in drift]
    levels = torch.empty(len(weights), round_up(count, group), dtype=torch.int8)
    scales = torch.empty(len(weights), len(steps), dtype=torch.float16)
    for rows in (slice(first, first + MOST_OUTPUTS) for first in range(0, len(weights), MOST_OUTPUTS)):
        aim = _rotated(weights[rows], factors / group, group)
        if lacks:
            of_inputs, *of_stream = lacks
            aim.addmm_(directions, of_inputs @ weights[rows].float().T + sum(own[:, rows] for own in of_stream))
        levels[rows], scales[rows] = (own.T for own in round_with_feedback(aim, steps, positive, effort.stretches))
    return Rounded(levels, scales, factors)


def round_to_int8(weights: Tensor, inputs: Tensor) -> Rounded:
    """Its errors are too small to be worth feeding back."""
    group = group_size(weights.shape[1])
    factors = balance(column_mean_squares(inputs), column_mean_squares(weights))
    padded = (functional.pad(rows * factors, (0, -len(factors) % group)) for rows in weights.split(CHUNK))
    levels, scales = map(torch.cat, zip(*(quantize(rotate(rows, group), group, 8) for rows in padded), strict=True))
    return Rounded(levels, scales, factors, bits=8)


def _rotated(rows: Tensor, factors: Tensor, group: int) -> Tensor:
    """The Hadamard transform of rows * factors, padded to whole groups, and transposed."""
    result = torch.empty(round_up(len(factors), group), len(rows))
    for own in (slice(start, start + group) for start in range(0, len(factors), group)):
        torch.mm(hadamard(group)[:, : len(factors[own])] * factors[own], rows[:, own].float().T, out=result[own])
    return result
