"""Convolutions and recurrences in stock operators. A pass must hold all the pending rows of its sequences.

A recurrence is computed in closed form under the tree's mask, in fp32. models/recurrence.py has the same in torch.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from onnx import TensorProto

from foretree.export.lowering.builder import Builder
from foretree.export.lowering.portable_weights import PortableWeights
from foretree.runtime.bundle.constants import MAX_PICKS, MAX_ROWS, STASH, TAIL, UPDATED

Ports = dict[str, tuple[int, list[int | str]]]


def recurrent_ports(cache: str, shape: list[Any], data_type: int, is_output: bool, folds: bool) -> Ports:
    """A pass reads a cache, and puts out a stash for its rows. A fold reads both, and updates the cache."""
    if cache.endswith(TAIL):
        shape, stashed = [shape[0], 1, *shape[1:]], shape[2:]  # TensorScatter needs four axes
    else:
        data_type, stashed = TensorProto.FLOAT, [shape[1], shape[2] + shape[3] + 1]
    if is_output:
        return {cache + UPDATED: (data_type, shape)} if folds else {cache + STASH: (data_type, ["rows", *stashed])}
    return {cache: (data_type, shape)} | ({cache + STASH: (data_type, [MAX_ROWS, *stashed])} if folds else {})


def recurrent_placement(shapes: Mapping[str, list[Any]]) -> Ports:
    """The inputs that say where rows go. docs/bundle.md describes each."""
    kept = next((shape[1] for name, shape in shapes.items() if name.endswith(TAIL)), 0)
    return {
        "history": (TensorProto.INT32, ["rows", kept + 1]),
        "tree_mask": (TensorProto.BOOL, ["rows", MAX_ROWS]),
        "counting": (TensorProto.INT32, ["rows"]),
        "path": (TensorProto.INT32, ["sequences", MAX_PICKS]),
        "accepted": (TensorProto.BOOL, ["sequences", MAX_PICKS]),
        "tails": (TensorProto.INT32, ["sequences", kept]),
        "state_starts": (TensorProto.INT64, ["sequences"]),
    }


class RecurrenceLowering:
    def __init__(self, shared: Builder, weights: PortableWeights, shapes: Mapping[str, list[Any]]) -> None:
        """`shared` takes the nodes that all layers use, and `shapes` are of the trace's ports."""
        self._shared, self._weights, self._shapes = shared, weights, shapes

    def convolve(self, ops: Builder, x: str, cache: str, *inputs: str, gated: int) -> list[str]:
        (weight, bias), channels = (*inputs, "")[5:7], self._shapes[cache][2]
        own = _columns(ops, x, 0, channels, axis=1)
        if gated:
            own = ops.Mul(own, _columns(ops, x, 2 * channels, channels, axis=1))
        own = ops.name(own, cache + STASH)
        taps = ops.Gather(ops.Concat(ops.Reshape(cache, [-1, channels]), own, axis=0), "history")
        y = ops.ReduceSum(ops.Mul(taps, self._weights.plain([weight])), [1], keepdims=0)
        y = ops.Add(y, self._weights.plain([bias])) if bias else y
        return [ops.Mul(y, _columns(ops, x, channels, channels, axis=1) if gated else ops.Sigmoid(y))]

    def recur(self, ops: Builder, x: str, state: str, *inputs: str, key_heads: int, value_size: int) -> list[str]:
        gates, log_rates, step_bias, skip = (*inputs, "")[5:9]
        _, heads, key_size, _ = self._shapes[state]
        x, gates = (self._cast(ops, own, TensorProto.FLOAT) for own in (x, gates))

        def by_head(x: str, first: int, count: int, size: int) -> str:
            """[sequences, heads, rows, size]"""
            x = ops.Reshape(_columns(ops, x, first, count * size, axis=1), [-1, count, size])
            if count < heads:
                x = ops.Gather(x, np.arange(heads) // (heads // count), axis=1)
            return ops.Transpose(ops.Gather(x, self._order), perm=[0, 2, 1, 3])

        def for_each_head(name: str) -> np.ndarray[Any, Any]:
            return self._weights.source.parameters.tensor(name).float().view(-1, 1, 1).numpy()

        queries, keys = (by_head(x, at * key_heads * key_size, key_heads, key_size) for at in range(2))
        values = by_head(x, 2 * key_heads * key_size, heads, value_size)
        if not skip:
            queries, keys = ops.Mul(_unit(ops, queries), key_size**-0.5), _unit(ops, keys)
        steps = ops.Softplus(ops.Add(by_head(gates, 0, heads, 1), for_each_head(step_bias)))
        log_decays = ops.Mul(steps, -np.exp(for_each_head(log_rates)))
        reach = ops.MatMul(self._seen, log_decays)
        decays = ops.Mul(ops.Exp(ops.Min(ops.Sub(reach, _transposed(ops, reach)), 0.0)), self._seen)
        kept, across = ops.Exp(reach), _transposed(ops, keys)
        if skip:
            changes = ops.Mul(steps, values)
        else:
            betas = ops.Sigmoid(by_head(gates, heads, heads, 1))
            wanted = ops.Mul(betas, ops.Sub(values, ops.Mul(kept, ops.MatMul(keys, state))))
            overlaps = ops.Mul(ops.Mul(betas, decays), ops.MatMul(keys, across))
            changes = ops.MatMul(self._inverse(ops, overlaps), wanted)
        stashed = ops.Concat(keys, changes, log_decays, axis=3)
        ops.name(_by_row(ops, stashed, heads, key_size + value_size + 1), state + STASH)
        from_rows = ops.MatMul(ops.Mul(decays, ops.MatMul(queries, across)), changes)
        y = ops.Add(ops.Mul(kept, ops.MatMul(queries, state)), from_rows)
        y = ops.Add(y, ops.Mul(values, for_each_head(skip))) if skip else y
        return [self._cast(ops, _by_row(ops, y, heads * value_size), self._weights.data_type)]

    def fold(self, ops: Builder, cache: str) -> list[str]:
        """Takes in rows of the last pass."""
        if cache.endswith(TAIL):
            inputs = ops.Concat(ops.Reshape(cache, [-1, self._shapes[cache][2]]), cache + STASH, axis=0)
            folded = ops.Unsqueeze(ops.Gather(inputs, "tails"), [1])
        else:
            _, _, key_size, value_size = self._shapes[cache]
            path = ops.Where(self._accepted, ops.Transpose(ops.Gather(cache + STASH, "path"), perm=[0, 2, 1, 3]), 0.0)
            keys, changes = _columns(ops, path, 0, key_size), _columns(ops, path, key_size, value_size)
            log_decays = _columns(ops, path, key_size + value_size, 1)
            later = ops.MatMul(np.triu(np.ones((MAX_PICKS, MAX_PICKS), np.float32), 1), log_decays)
            added = ops.MatMul(_transposed(ops, ops.Mul(keys, ops.Exp(later))), changes)
            folded = ops.Add(ops.Mul(cache, ops.Exp(ops.ReduceSum(log_decays, [2]))), added)
        ops.name(ops.TensorScatter(cache, folded, "state_starts", axis=2), cache + UPDATED)
        return []

    def _inverse(self, ops: Builder, overlaps: str) -> str:
        """Of the identity plus what lies below the diagonal. Each step joins pairs of blocks that are inverted."""
        identity, first, *corners = self._blocks
        inverse = ops.Sub(identity, ops.Mul(overlaps, first))
        for corner in corners:
            inverse = ops.Sub(inverse, ops.MatMul(ops.MatMul(inverse, ops.Mul(overlaps, corner)), inverse))
        return inverse

    def _cast(self, ops: Builder, x: str, data_type: int) -> str:
        return x if self._weights.data_type == TensorProto.FLOAT else ops.Cast(x, to=data_type)

    @functools.cached_property
    def _order(self) -> str:
        return self._shared.Transpose("order", perm=[1, 0])

    @functools.cached_property
    def _seen(self) -> str:
        """[sequences, 1, rows, rows]"""
        ops = self._shared
        mask = ops.Gather(ops.Cast("tree_mask", to=TensorProto.FLOAT), "counting", axis=1)
        return ops.Unsqueeze(ops.Gather(mask, self._order), [1])

    @functools.cached_property
    def _blocks(self) -> list[str]:
        """Masks [rows, rows]: the diagonal, and the lower left quarters of its blocks of 2, 4, 8 and so on."""
        ops, rows = self._shared, torch.arange(MAX_ROWS)
        levels = torch.frexp((rows[:, None] ^ rows).float()).exponent.where(rows[:, None] >= rows, -1).float()
        own = ops.Gather(ops.Gather(self._weights.file.add("levels", levels.numpy()), "counting"), "counting", axis=1)
        return [ops.Cast(ops.Equal(own, float(at)), to=TensorProto.FLOAT) for at in range(MAX_ROWS.bit_length())]

    @functools.cached_property
    def _accepted(self) -> str:
        return self._shared.Unsqueeze("accepted", [1, 3])


def _columns(ops: Builder, x: str, first: int, count: int, axis: int = 3) -> str:
    return ops.Slice(x, [first], [first + count], [axis])


def _by_row(ops: Builder, x: str, *shape: int) -> str:
    """From [sequences, heads, rows, size]."""
    return ops.Gather(ops.Reshape(ops.Transpose(x, perm=[2, 0, 1, 3]), [-1, *shape]), "places")


def _transposed(ops: Builder, x: str) -> str:
    return ops.Transpose(x, perm=[0, 1, 3, 2])


def _unit(ops: Builder, x: str) -> str:
    return ops.Div(x, ops.Sqrt(ops.Add(ops.ReduceSum(ops.Mul(x, x), [3]), 1e-6)))
