"""Attention within an encoder and to its output, and a convolution's gather. models/operators.py has the others."""

import torch
from torch import Tensor
from torch.nn import functional

from foretree.models.base import RelativeBias, Rows
from foretree.models.operators import node


def side_by_side(x: Tensor, indices: Tensor) -> Tensor:
    """A row for each row of `indices`, with those rows of x in it. The index past the last stands for zeros."""
    if torch.onnx.is_in_onnx_export():
        return node("SideBySide", [x, indices], [(torch.float32, (indices.shape[0], indices.shape[1] * x.shape[1]))])[0]
    return functional.pad(x, (0, 0, 0, 1))[indices].flatten(1)


def full_attention(
    qkv: Tensor, live: Tensor, heads: int, scale: float, positions: Tensor, bias: RelativeBias | None
) -> Tensor:
    """Each live row attends to all of them. Only a text, which has a `bias`, has padding."""
    size = qkv.shape[1] // (3 * heads)
    if torch.onnx.is_in_onnx_export():
        inputs = [qkv, live, *([positions, bias.weight, bias.buckets] if bias else [])]
        shape = qkv.shape[0], heads * size
        return node("FullAttention", inputs, [(torch.float32, shape)], heads=heads, head_size=size, scale=scale)[0]
    queries, keys, values = qkv.unflatten(1, (3, 1, heads, size)).permute(1, 2, 3, 0, 4)
    added = bias.at(positions - positions[:, None]) if bias else None
    return (
        functional.scaled_dot_product_attention(queries, keys, values, added, scale=scale)[0].transpose(0, 1).flatten(1)
    )


def store_cross(kv: Tensor, cache: Tensor, live: Tensor) -> Tensor:
    """Writes the cross-attention cache of one sequence."""
    size = cache.shape[4]
    if torch.onnx.is_in_onnx_export():
        return node("StoreCross", [kv, cache, live], [(cache.dtype, cache.shape)], head_size=size)[0]
    cache[:, 0, :, : len(kv)] = kv.unflatten(1, (2, -1, size)).permute(1, 2, 0, 3)
    return cache


def cross_attention(queries: Tensor, cache: Tensor, rows: Rows, scale: float) -> Tensor:
    """Each row attends to all that its sequence's cache holds."""
    heads, size = cache.shape[2], cache.shape[4]
    assert rows.cross_lengths is not None
    if torch.onnx.is_in_onnx_export():
        inputs = [queries, cache, rows.sequences, rows.cross_lengths, rows.live]
        outputs = [(torch.float32, queries.shape)]
        return node("CrossAttention", inputs, outputs, heads=heads, head_size=size, scale=scale)[0]
    output = torch.empty_like(queries)
    for sequence in rows.sequences.unique():
        own, (keys, values) = rows.sequences == sequence, cache[:, sequence, :, : rows.cross_lengths[sequence]]
        scores = queries[own].unflatten(1, (heads, size)).transpose(0, 1) @ keys.transpose(1, 2) * scale
        output[own] = (scores.softmax(2) @ values).transpose(0, 1).flatten(1)
    return output
