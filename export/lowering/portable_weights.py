"""Stores checkpoint tensors in the forms that stock operators read."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor
from torch.nn import functional

from foretree.export.lowering.builder import Builder
from foretree.export.lowering.weights import WeightFile, WeightSource
from foretree.export.quantize.rounding import CHUNK_WEIGHTS, balance, column_mean_squares, hadamard, quantize, rotate
from foretree.runtime.errors import ForetreeError

PRECISIONS = {
    "fp16": (torch.float16, TensorProto.FLOAT16),
    "bf16": (torch.bfloat16, TensorProto.BFLOAT16),
    "fp32": (torch.float32, TensorProto.FLOAT),
}
# By group size: what the Hadamard matrix is divided by, so that the rotated inputs are no larger than before.
DAMPING = {64: 8, 128: 16}
HIDDEN = -30000.0  # added to a masked score; finite, so that a padding row that sees nothing gives no NaN


@dataclass(frozen=True)
class QuantizedMatrix:
    levels: str  # [inputs, columns], both padded
    scales: str
    gain: Tensor  # undoes the balancing: one factor for each input
    group: int  # inputs that are rotated together and share a scale; 0 if each column has one scale
    columns: int
    padded_columns: int


def _power_of_two(factors: Tensor) -> float:
    """To divide the balancing factors by, so that fp16 sees inputs of their usual size."""
    return float(2.0 ** round(math.log2(factors.median())))


class PortableWeights:
    def __init__(self, source: WeightSource, file: WeightFile, precision: str) -> None:
        self.source, self.file = source, file
        self._precision = precision
        self._quantized: dict[str, QuantizedMatrix] = {}
        self._dtype, self.data_type = PRECISIONS[precision]

    def number(self, value: float) -> Any:
        return np.asarray(value, helper.tensor_dtype_to_np_dtype(self.data_type))

    def additive(self, ops: Builder, seen: str) -> str:
        """A mask as what is added to the scores."""
        return ops.Where(seen, self.number(0), self.number(HIDDEN))

    def floats(self, name: str, values: Tensor) -> str:
        if name not in self.file.initializers:
            values = values.to(self._dtype).contiguous()
            if not all(bound.isfinite() for bound in values.aminmax()):
                raise ForetreeError(f"{name} is too large for {self._precision}: export with --precision bf16")
            self.file.add(name, values.view(torch.uint8).numpy(), self.data_type, values.shape)
        return name

    def plain(self, names: list[str], axis: int = 0) -> str:
        """The checkpoint's tensors, joined along this axis. A tied matrix is stored once."""
        if names[0] not in self.file.initializers:
            self.floats(names[0], self._stacked(names, axis))
        return names[0]

    def rotation(self, group: int) -> str:
        return self.floats(f"hadamard.{group}", hadamard(group) / DAMPING[group])

    def quantized(self, names: list[str], bits: int) -> QuantizedMatrix:
        if names[0] not in self._quantized:
            self._quantized[names[0]] = self._quantize(names, bits)
        return self._quantized[names[0]]

    def quantized_experts(self, names: list[str], bits: int, axis: int) -> QuantizedMatrix:
        """One matrix of them all, which has one balance. So each weight goes to its nearest level."""
        if names[0] not in self._quantized:
            matrix, known = self._stacked(names, axis), self.source.input_mean_squares
            measured = [known[name] for name in names if name in known]
            inputs = (torch.cat(measured) if axis else torch.stack(measured).mean(0)) if measured else None
            group = _group_size(matrix.shape[1], bits)
            self._quantized[names[0]] = self._store(names[0], group, *_round_to_nearest(matrix, inputs, group, bits))
        return self._quantized[names[0]]

    def _quantize(self, names: list[str], bits: int) -> QuantizedMatrix:
        shapes = [self.source.parameters.shapes[name] for name in names]
        outputs, count = sum(shape[0] for shape in shapes), shapes[0][1]
        group = _group_size(count, bits)
        rounded = self.source.rounded and self.source.rounded.get(names[0])
        if rounded and rounded.group == group:
            unit = _power_of_two(rounded.factors)
            factors, parts = rounded.factors / unit, [(rounded.levels, rounded.scales.float() * DAMPING[group] / unit)]
            self.source.advance(outputs * count)
        else:
            factors, parts = _round_to_nearest(self._stacked(names), self.source.measured(names[0]), group, bits)
        return self._store(names[0], group, factors, parts)

    def _store(self, name: str, group: int, factors: Tensor, parts: list[tuple[Tensor, Tensor]]) -> QuantizedMatrix:
        outputs = sum(len(levels) for levels, _ in parts)
        padding = (0, -outputs % 8)
        levels, scales = (functional.pad(torch.cat(own).T, padding) for own in zip(*parts, strict=True))
        scales = scales.where(scales > 0, 1)  # their levels are 0
        if group:
            nibbles = levels.contiguous().view(torch.uint8).flatten() & 15
            stored = (nibbles[::2] | nibbles[1::2] << 4).numpy(), TensorProto.INT4, levels.shape
        else:
            stored, scales = (levels.numpy(), TensorProto.INT8, levels.shape), scales[0]
        return QuantizedMatrix(
            self.file.add(f"{name}.levels", *stored),
            self.floats(f"{name}.scales", scales),
            1 / factors,
            group,
            outputs,
            levels.shape[1],
        )

    def _stacked(self, names: list[str], axis: int = 0) -> Tensor:
        parts = list(map(self.source.parameters.tensor, names))
        self.source.advance(sum(part.numel() for part in parts if part.ndim == 2))
        return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _group_size(inputs: int, bits: int) -> int:
    """The block sizes, and the one form of int8, that every TensorRT takes."""
    return 0 if bits == 8 else 128 if inputs % 128 == 0 else 64


def _round_to_nearest(
    matrix: Tensor, input_mean_squares: Tensor | None, group: int, bits: int
) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """The balancing factors, and the levels and scales of a few rows at a time."""
    count = matrix.shape[1]
    chunks = matrix.split(CHUNK_WEIGHTS // count + 1)
    factors = balance(
        torch.ones(count) if input_mean_squares is None else input_mean_squares, column_mean_squares(matrix)
    )
    factors /= _power_of_two(factors)

    def chunk_levels(chunk: Tensor) -> tuple[Tensor, Tensor]:
        chunk = chunk * factors
        if group:
            chunk = rotate(functional.pad(chunk, (0, -count % group)), group) * DAMPING[group]
        return quantize(chunk, group or count, bits, positive=True)

    return factors, list(map(chunk_levels, chunks))
