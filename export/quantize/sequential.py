"""Rounds a model's matrices to int4 in the order of a forward pass, each on the inputs that the rounded ones give it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from foretree.export.checkpoint.source import SourceModel
from foretree.export.quantize.efforts import Effort
from foretree.export.quantize.feedback import damped_cholesky, round_with_feedback
from foretree.export.quantize.rounding import balance, rotate
from foretree.export.quantize.streaming import CHUNK, StreamedWeights, empty_caches, rows_of
from foretree.kernels.layout import group_size, round_up
from foretree.models.base import Projection

DRIFT_SHARE = 0.5  # of the earlier layers' errors that is undone: all of it would also fit the text's accidents
MOST_NORM = 50  # times the median. A text's first token can be 10,000 times larger, which fp32 cannot factorise


class Rounded(NamedTuple):
    levels: Tensor  # [outputs, inputs padded to whole groups]
    scales: Tensor  # [outputs, groups]
    factors: Tensor  # that balanced the inputs

    @property
    def group(self) -> int:
        return self.levels.shape[1] // self.scales.shape[1]

    def weights(self, rows: slice) -> Tensor:
        """As the checkpoint would hold them."""
        rotated = self.levels[rows].unflatten(1, (-1, self.group)) * (self.scales[rows, :, None].float() * self.group)
        return rotate(rotated.flatten(1), self.group)[:, : len(self.factors)] / self.factors


class RoundedMatrices:
    """By the name of a matrix's first part. They wait on the disk, since together they take a byte for each weight."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._paths = folder, dict[str, Path]()

    def add(self, name: str, matrix: Rounded) -> None:
        self._paths[name] = self._folder / f"{len(self._paths)}.pt"
        with self._paths[name].open("wb") as file:  # so that a full disk is an OSError
            torch.save(tuple(matrix), file)

    def get(self, name: str) -> Rounded | None:
        return Rounded(*torch.load(self._paths[name])) if name in self._paths else None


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
    """To correct drift, the texts come twice: the first rows meet the exact weights, and the others the rounded ones."""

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
        for start in range(0, len(weights), CHUNK):
            rows = slice(start, start + CHUNK)
            product[: len(exact), rows] = exact @ weights[rows].float().T
            product[len(exact) :, rows] = inputs @ rounded.weights(rows).T
        return product


def round_matrix(
    weights: Tensor, inputs: Tensor, effort: Effort, positive: bool, drift: tuple[Tensor, Tensor | None] | None = None
) -> Rounded:
    """`drift` is what the inputs lack of the exact model's, and what the stream that takes the outputs lacks."""
    count, group = weights.shape[1], group_size(weights.shape[1])
    mean_squares = torch.stack([chunk.float().square().sum(0) for chunk in weights.split(CHUNK)]).sum(0) / len(weights)
    norms = torch.linalg.vector_norm(inputs, dim=1, keepdim=True)
    factors = balance(torch.linalg.vector_norm(inputs, dim=0).square() / len(inputs), mean_squares)
    importance = (MOST_NORM * norms.median() / norms).nan_to_num(1).clamp(max=1)
    levels = torch.empty(len(weights), round_up(count, group), dtype=torch.int8)
    scales = torch.empty(len(weights), levels.shape[1] // group, dtype=torch.float16)
    width = round_up(-(-count // -(-count // effort.most_inputs)), group)
    for start in range(0, count, width):
        own, padding = slice(start, start + width), (0, -min(width, count - start) % group)
        seen = rotate(functional.pad(inputs[:, own] * (group / factors[own]), padding).mul_(importance), group)
        factor = damped_cholesky(seen)
        for first in range(0, len(weights), 8 * CHUNK):
            rows = slice(first, first + 8 * CHUNK)
            exact = weights[rows, own].float()
            aim = rotate(functional.pad(exact * factors[own], padding), group).T.contiguous()
            if drift:
                lacking = drift[0][:, own] @ exact.T
                if drift[1] is not None and not start:
                    lacking += drift[1][:, rows]
                aim += DRIFT_SHARE * torch.cholesky_solve(seen.T @ lacking.mul_(importance), factor).nan_to_num(0, 0, 0)
            own_levels, own_scales = round_with_feedback(aim, factor, group, positive, effort.stretches)
            levels[rows, own], scales[rows, start // group : (start + width) // group] = own_levels.T, own_scales.T
    return Rounded(levels, scales, factors)
