"""What each CPU operator computes, in standard ONNX. The kernels are tested against these definitions.

Only the live rows are defined; a definition's outputs hold just those. formulas.py has the other operators, in NumPy.
"""

import functools
from collections.abc import Callable, Mapping

import numpy as np
import onnx
from onnx import TensorProto

from foretree.export.lowering.builder import Builder
from foretree.export.lowering.trace import attributes_of
from foretree.export.quantize.rounding import hadamard
from foretree.kernels.layout import ACTIVATIONS, BLOCK, NORMS, PANEL

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
END = 1 << 62

# The type and shape of each input, by name.
Types = Mapping[str, tuple[int, tuple[int, ...]]]


def define(node: onnx.NodeProto, types: Types) -> list[onnx.NodeProto]:
    """Stock nodes that compute what one of our nodes does."""
    ops = Builder(node.output[0])
    attributes = attributes_of(node)
    for value, name in zip(DEFINITIONS[node.op_type](ops, types, *node.input, **attributes), node.output, strict=True):
        ops.name(value, name)
    return ops.nodes


def _padded(inputs: tuple[str, ...], count: int) -> list[str]:
    """A node may leave its last optional inputs out."""
    return [*inputs, *[""] * (count - len(inputs))]


def _live(ops: Builder, rows: str, live: str) -> str:
    return ops.Slice(rows, [0], ops.Cast(live, to=INT64), [0])


def _columns(ops: Builder, x: str, start: int, end: int) -> str:
    return ops.Slice(x, [start], [end], [-1])


def _unpack(ops: Builder, types: Types, values: str, scales: str) -> tuple[str, int]:
    """The matrix [columns, inputs], and its group size; 0 if it is not quantized."""
    dtype, (panels, *_) = types[values]
    if dtype == FLOAT:
        return ops.Reshape(ops.Transpose(values, perm=[0, 2, 1]), [panels * PANEL, -1]), 0
    inputs = types[values][1][1] * (8 if dtype == TensorProto.UINT8 else 4)
    if dtype == TensorProto.UINT8:
        low, high = ops.BitwiseAnd(values, np.uint8(15)), ops.BitShift(values, np.uint8(4), direction="RIGHT")
        levels = ops.Sub(ops.Cast(ops.Concat(low, high, axis=3), to=FLOAT), 8.0)
    else:
        levels = ops.Cast(values, to=FLOAT)
    groups = types[scales][1][1]
    levels = ops.Reshape(ops.Transpose(levels, perm=[0, 2, 1, 3]), [panels, PANEL, groups, -1])
    steps = ops.Unsqueeze(ops.Transpose(ops.Cast(scales, to=FLOAT), perm=[0, 2, 1]), [3])
    return ops.Reshape(ops.Mul(levels, steps), [-1, inputs]), inputs // groups


def _rotated_groups(ops: Builder, x: str, group: int) -> str:
    return ops.MatMul(ops.Reshape(x, [0, -1, group]), hadamard(group).numpy())


def _normalised(ops: Builder, x: str, norm: str, epsilon: float) -> str:
    if norm == "layer":
        x = ops.Sub(x, ops.ReduceMean(x, [-1]))
    return x if norm == "none" else ops.Div(x, ops.Sqrt(ops.Add(ops.ReduceMean(ops.Mul(x, x), [-1]), epsilon)))


def _add_norm(ops: Builder, types: Types, *inputs: str, norm: int, epsilon: float, gelu: int) -> list[str]:
    x, residual, live, picks, gain, shift, scale = _padded(inputs, 7)
    x = _normalised(ops, _live(ops, x, live), NORMS[norm], epsilon)
    x = ops.Mul(x, gain) if gain else x
    x = ops.Add(x, shift) if shift else x
    x = ops.Gelu(x) if gelu else x
    if residual:
        x = ops.Add(x, ops.Gather(residual, _live(ops, picks, live)) if picks else _live(ops, residual, live))
    return [ops.Mul(x, scale) if scale else x]


def _linear(
    ops: Builder, types: Types, *inputs: str, columns: int, norm: int, epsilon: float, activation: int, cap: float = 0
) -> list[str]:
    x, values, scales, gain, picks, live, bias, residual, shift, panels = inputs
    padding = types[gain][1][0] - types[x][1][1]

    def wanted(rows: str) -> str:
        return ops.Gather(rows, _live(ops, picks, live)) if picks else _live(ops, rows, live)

    x = ops.Mul(ops.Pad(_normalised(ops, wanted(x), NORMS[norm], epsilon), [0, 0, 0, padding]), gain)
    if shift:
        x = ops.Add(x, shift)
    matrix, group = _unpack(ops, types, values, scales)
    if group:
        x = _rotated_groups(ops, x, group)
        peak = ops.Max(ops.ReduceMax(ops.Abs(x), [2]), 2.0**-100)
        x = ops.Flatten(ops.Mul(ops.Round(ops.Mul(x, ops.Div(127.0, peak))), ops.Div(peak, 127.0)))
    y = ops.Gemm(x, matrix, bias, transB=1)
    kind = ACTIVATIONS[activation]
    if kind.endswith("glu"):
        gate, up = ops.several("Split", 2, ops.Reshape(y, [0, -1, PANEL]), axis=2, num_outputs=2)
        gate = ops.Mul(gate, ops.Sigmoid(gate)) if kind == "swiglu" else ops.Gelu(gate, approximate="tanh")
        y = ops.Flatten(ops.Mul(gate, up))
    elif kind == "gelu":
        y = ops.Gelu(y, approximate="tanh")
    elif kind == "silu":
        y = ops.Mul(y, ops.Sigmoid(y))
    elif kind == "exact_gelu":
        y = ops.Gelu(y)
    elif kind == "relu":
        y = ops.Relu(y)
    elif kind == "softcap":
        y = ops.Mul(ops.Tanh(ops.Div(y, cap)), cap)
    y = _columns(ops, y, 0, columns)
    if residual:
        y = ops.Add(y, wanted(residual))
    return [ops.Where(ops.Gather(panels, np.arange(columns) // PANEL), y, -np.inf) if panels else y]


def _embed(ops: Builder, types: Types, *inputs: str, columns: int) -> list[str]:
    tokens, values, scales, gain, live = inputs
    matrix, group = _unpack(ops, types, values, scales)
    x = ops.Gather(matrix, _live(ops, tokens, live))
    if group:
        x = ops.Flatten(_rotated_groups(ops, x, group))
    return [_columns(ops, ops.Mul(x, gain), 0, columns)]


class _PlainCache:
    """The blocked cache as keys and values of [sequences, slots, heads, padded head size], in fp32."""

    def __init__(self, ops: Builder, types: Types, cache: str) -> None:
        self._ops = ops
        self.dtype, self._shape = types[cache]
        sequences, blocks, self.heads, _, self.size, _ = self._shape
        self.capacity = blocks * BLOCK
        self._strips = [sequences, blocks, self.heads, self.size // PANEL, BLOCK, PANEL]
        keys, values = (ops.Gather(ops.Cast(cache, to=FLOAT), half, axis=3) for half in (0, 1))
        plain = [sequences, self.capacity, self.heads, self.size]
        self.keys = ops.Reshape(ops.Transpose(keys, perm=[0, 1, 4, 2, 3]), plain)
        self.values = ops.Reshape(ops.Transpose(ops.Reshape(values, self._strips), perm=[0, 1, 4, 2, 3, 5]), plain)

    def put(self, places: str, keys: str, values: str) -> None:
        self.keys = self._ops.ScatterND(self.keys, places, keys)
        self.values = self._ops.ScatterND(self.values, places, values)

    def blocked(self) -> str:
        ops, (sequences, blocks, heads, _, size, _) = self._ops, self._shape
        keys = ops.Transpose(ops.Reshape(self.keys, [sequences, blocks, BLOCK, heads, size]), perm=[0, 1, 3, 4, 2])
        values = ops.Reshape(self.values, [sequences, blocks, BLOCK, heads, size // PANEL, PANEL])
        halves = keys, ops.Transpose(values, perm=[0, 1, 3, 4, 2, 5])
        one_half = [sequences, blocks, heads, 1, size, BLOCK]
        return ops.Cast(ops.Concat(*(ops.Reshape(half, one_half) for half in halves), axis=3), to=self.dtype)


def _attention(
    ops: Builder,
    types: Types,
    *inputs: str,
    head_size: int,
    epsilon: float,
    heads: int = 0,
    scale: float = 1,
    cap: float = 0,
    window: int = 0,
    norms_all_heads: int = 0,
    norms_values: int = 0,
    stores: bool = True,
) -> list[str]:
    """With no heads it only stores, and unless it `stores`, qkv has only queries."""
    qkv, blocked, rope, positions, slots, sequences, lengths, mask, live, *optional = _padded(inputs, 12)
    head_gains, query_scales, picks = optional
    cache, span = _PlainCache(ops, types, blocked), types[mask][1][1]
    positions, slots, sequences, mask = (
        ops.Cast(ops.Gather(rows, _live(ops, picks, live)) if picks else _live(ops, rows, live), to=INT64)
        for rows in (positions, slots, sequences, mask)
    )

    def heads_at(first: int, count: int, norm: str, together: int = 0) -> str:
        x = _columns(ops, _live(ops, qkv, live), first * head_size, (first + count) * head_size)
        x = _normalised(ops, ops.Reshape(x, [0, 1 if together else count, -1]), norm, epsilon)
        return ops.Reshape(x, [0, count, head_size])

    def padded(head: str) -> str:
        return ops.Pad(head, [0, 0, 0, 0, 0, cache.size - head_size])

    def rotated(first: int, count: int, kind: int) -> str:
        head = heads_at(first, count, "rms" if head_gains else "none", norms_all_heads)
        if head_gains:
            head = ops.Mul(head, ops.Gather(head_gains, np.arange(first, first + count) if norms_all_heads else kind))
        head = padded(head)
        if not rope:
            return head
        pairs = types[rope][1][2]
        cos, sin = ops.several("Split", 2, ops.Gather(rope, positions), axis=1, num_outputs=2)
        x, y = _columns(ops, head, 0, pairs), _columns(ops, head, pairs, 2 * pairs)
        turned = ops.Sub(ops.Mul(x, cos), ops.Mul(y, sin)), ops.Add(ops.Mul(y, cos), ops.Mul(x, sin))
        return ops.Concat(*turned, _columns(ops, head, 2 * pairs, END), axis=2)

    def as_stored(x: str) -> str:
        bound = 2.0**120 if cache.dtype == FLOAT else 65504.0
        return ops.Cast(ops.Cast(ops.Clip(x, -bound, bound), to=cache.dtype), to=FLOAT)

    if stores:
        places = ops.Concat(ops.Unsqueeze(sequences, [1]), ops.Unsqueeze(slots, [1]), axis=1)
        values = heads_at(heads + cache.heads, cache.heads, "rms" if norms_values else "none")
        cache.put(places, as_stored(rotated(heads, cache.heads, 1)), as_stored(padded(values)))
    if not heads:
        return [cache.blocked()]
    queries = rotated(0, heads, 0)
    if query_scales:
        queries = ops.Mul(queries, ops.Unsqueeze(ops.Gather(query_scales, positions), [1, 2]))

    # Column 0 of the widened mask stands for all committed slots, and the last for all beyond the span.
    past_length = ops.Sub(
        np.arange(cache.capacity), ops.Unsqueeze(ops.Gather(ops.Cast(lengths, to=INT64), sequences), [1])
    )
    widened = ops.Pad(ops.Pad(ops.Cast(mask, to=FLOAT), [0, 1, 0, 0], 1.0), [0, 0, 0, 1])
    seen = ops.GatherElements(widened, ops.Clip(ops.Add(past_length, 1), 0, span + 1), axis=1)
    if window:
        seen = ops.Where(ops.Greater(ops.CumSum(seen, 1, reverse=1), float(window)), 0.0, seen)
    attended = ops.Attention(
        ops.Unsqueeze(queries, [2]),
        *(ops.Transpose(ops.Gather(half, sequences), perm=[0, 2, 1, 3]) for half in (cache.keys, cache.values)),
        ops.Unsqueeze(ops.Greater(seen, 0.0), [1, 2]),
        scale=scale,
        softcap=cap,
    )
    return [ops.Flatten(_columns(ops, attended, 0, head_size)), *([cache.blocked()] if stores else [])]


def _commit(ops: Builder, types: Types, blocked: str, moves: str, live: str) -> list[str]:
    """For moves of which none overwrites a later one's source."""
    cache, moves = _PlainCache(ops, types, blocked), ops.Cast(_live(ops, moves, live), to=INT64)
    sources, targets = ops.Gather(moves, [0, 1], axis=1), ops.Gather(moves, [0, 2], axis=1)
    cache.put(targets, ops.GatherND(cache.keys, sources), ops.GatherND(cache.values, sources))
    return [cache.blocked()]


def _scores(ops: Builder, types: Types, logits: str, noise: str, noise_rows: str, temperatures: str, live: str) -> str:
    vocabulary = min(types[logits][1][1], types[noise][1][1])
    scaled = ops.Mul(
        ops.Gather(noise, _live(ops, noise_rows, live)), ops.Unsqueeze(_live(ops, temperatures, live), [1])
    )
    return ops.Add(_columns(ops, _live(ops, logits, live), 0, vocabulary), _columns(ops, scaled, 0, vocabulary))


def _choose(ops: Builder, types: Types, *inputs: str) -> list[str]:
    return [ops.Cast(ops.ArgMax(_scores(ops, types, *inputs), axis=1, keepdims=0), to=TensorProto.INT32)]


def _rank(ops: Builder, types: Types, *inputs: str, ranks: int, sharpness: float) -> list[str]:
    scores = _scores(ops, types, *inputs)
    _, tokens = ops.several("TopK", 2, scores, [ranks])
    chances = ops.GatherElements(ops.Softmax(ops.Mul(scores, sharpness)), tokens, axis=1)
    return [ops.Cast(tokens, to=TensorProto.INT32), chances]


DEFINITIONS: dict[str, Callable[..., list[str]]] = {
    "Linear": _linear,
    "AddNorm": _add_norm,
    "Embed": _embed,
    "Attention": _attention,
    "StoreKeys": _attention,
    "SharedAttention": functools.partial(_attention, stores=False),
    "Commit": _commit,
    "Choose": _choose,
    "Rank": _rank,
}
