"""The operators of encoders and of cross-attention, in stock nodes."""

import functools
from typing import Any

import numpy as np
from onnx import TensorProto
from torch import Tensor

from foretree.export.lowering.builder import Builder
from foretree.export.lowering.portable_weights import PortableWeights
from foretree.export.lowering.trace import Trace
from foretree.export.lowering.weights import WeightSource
from foretree.runtime.bundle.constants import UPDATED


def side_by_side(ops: Builder, x: str, indices: Tensor) -> str:
    """A plain copy, so the cpu lowering takes it too."""
    return ops.Flatten(ops.Gather(ops.Pad(x, [0, 0, 1, 0]), indices.numpy()))


def bias_table(source: WeightSource, weight: str, buckets: Tensor) -> Tensor:
    """[heads, distances]"""
    return source.parameters.tensor(weight).float()[buckets].T.contiguous()


class EncodingLowering:
    def __init__(self, shared: Builder, weights: PortableWeights, trace: Trace, shapes: dict[str, list[Any]]) -> None:
        self._shared, self._weights, self._buffers, self._shapes = shared, weights, trace.buffers, shapes
        # All layers of a graph add the same to their scores.
        self.tree_mask, self.cross_mask = functools.cache(self._tree_mask), functools.cache(self._cross_mask)
        self._text_mask = functools.cache(self._padded_text_mask)

    def side_by_side(self, ops: Builder, x: str, indices: str) -> list[str]:
        return [side_by_side(ops, x, self._buffers[indices])]

    def full_attention(
        self, ops: Builder, qkv: str, live: str, *bias: str, heads: int, head_size: int, scale: float
    ) -> list[str]:
        by_head = self._by_head(ops, qkv, 3, heads, head_size)
        attended = ops.Attention(*by_head, *([self._text_mask(live, *bias)] if bias else []), scale=scale)
        return [ops.Reshape(ops.Transpose(attended, perm=[0, 2, 1, 3]), [-1, heads * head_size])]

    def store_cross(self, ops: Builder, kv: str, cache: str, live: str, head_size: int) -> list[str]:
        """The last frame fills the rest, which a mask hides."""
        heads, capacity = self._shapes[cache][2:4]
        last = ops.Max(ops.Sub(live, np.int32(1)), np.int32(0))
        kv = ops.Gather(kv, ops.Min(np.arange(capacity, dtype=np.int32), last))
        for half, x in zip(("keys", "values"), self._by_head(ops, kv, 2, heads, head_size), strict=True):
            ops.name(x, f"{cache}.{half}{UPDATED}")
        return []

    def _by_head(self, ops: Builder, x: str, parts: int, heads: int, size: int) -> list[str]:
        """Each part of its columns as [1, heads, rows, size]."""
        split = ops.several("Split", parts, x, axis=1, num_outputs=parts)
        return [ops.Transpose(ops.Reshape(own, [1, -1, heads, size]), perm=[0, 2, 1, 3]) for own in split]

    def _padded_text_mask(self, live: str, positions: str, weight: str, buckets: str) -> str:
        ops = self._shared
        keys = ops.Cast(positions, to=TensorProto.FLOAT)
        distances = ops.Unsqueeze(ops.Sub(keys, ops.Unsqueeze(keys, [1])), [0])
        return ops.Add(self._biases(distances, weight, buckets), self._weights.additive(ops, ops.Less(positions, live)))

    def _tree_mask(self, additive: str, order: str, weight: str, buckets: str) -> str:
        """With relative biases. A key's position is the count of those before it that the row sees."""
        ops = self._shared
        counts = ops.CumSum(ops.Cast("mask", to=TensorProto.FLOAT), 1)
        own = ops.Unsqueeze(ops.Add(ops.Cast("positions", to=TensorProto.FLOAT), 1.0), [1])
        return ops.Add(self._biases(ops.Gather(ops.Sub(counts, own), order), weight, buckets), additive)

    def _cross_mask(self, lengths: str, order: str, capacity: int) -> str:
        """[sequences, 1, rows, capacity]"""
        ops = self._shared
        by_row = ops.Add(ops.Mul(order, np.int32(0)), ops.Unsqueeze(lengths, [1]))
        return self._weights.additive(ops, ops.Less(np.arange(capacity, dtype=np.int32), ops.Unsqueeze(by_row, [1, 3])))

    def _biases(self, distances: str, weight: str, buckets: str) -> str:
        """[sequences, heads, queries, keys]"""
        ops, table = self._shared, bias_table(self._weights.source, weight, self._buffers[buckets])
        reach = float(table.shape[1] // 2)
        places = ops.Cast(ops.Add(ops.Clip(distances, -reach, reach), reach), to=TensorProto.INT32)
        return ops.Transpose(ops.Gather(self._weights.floats(weight, table), places, axis=1), perm=[1, 0, 2, 3])
