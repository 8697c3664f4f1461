"""Lowers a trace to stock ONNX operators, for CUDA, TensorRT and any other consumer.

No node reads a shape, since ONNX Runtime would leave it on the CPU. None splits a tensor unevenly
either: its CUDA kernel for that copies a table from the host, which a CUDA graph cannot replay.
"""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch.nn import functional

from foretree.export.lowering.builder import Builder
from foretree.export.lowering.encoding import EncodingLowering
from foretree.export.lowering.graph_files import Models, make_model, shape_of
from foretree.export.lowering.portable_recurrence import RecurrenceLowering, recurrent_placement, recurrent_ports
from foretree.export.lowering.portable_weights import PortableWeights, QuantizedMatrix
from foretree.export.lowering.trace import Trace, attributes_of
from foretree.export.lowering.weights import WeightFile, WeightSource
from foretree.export.quantize.rounding import BITS
from foretree.models.experts import of_expert
from foretree.models.operators import DOMAIN
from foretree.runtime.bundle.constants import CACHE, MAX_PICKS, MAX_ROWS, STATE, TAIL, UPDATED

HALVES = ("keys", "values")
# Whatever the precision inside.
FP32_INPUTS = ("states", "inputs", "encoded", "embeddings")
FP32_PORTS = ("logits", "states", "next_states", "encoded")

# Where rows go in the caches. These replace the trace's slots, sequences, lengths, mask and moves.
PLACEMENT: dict[str, tuple[int, list[int | str]]] = {
    "mask": (TensorProto.BOOL, ["rows", "capacity"]),
    "window_mask": (TensorProto.BOOL, ["rows", "capacity"]),
    "order": (TensorProto.INT32, ["rows", "sequences"]),
    "places": (TensorProto.INT32, ["rows"]),
    "pick_of_row": (TensorProto.INT32, ["rows"]),
    "sources": (TensorProto.INT32, [MAX_PICKS]),
    "starts": (TensorProto.INT64, ["sequences"]),
}


def lower_to_portable(
    traces: Mapping[str, Trace], source: WeightSource, file: WeightFile, quant: str, precision: str
) -> Models:
    weights = PortableWeights(source, file, precision)
    return {title: _Lowering(title, trace, weights, BITS[quant]).model() for title, trace in traces.items()}


def _rename(nodes: list[onnx.NodeProto], old: str, new: str, side: str) -> None:
    for names in (getattr(node, side) for node in nodes):
        names[:] = [new if name == old else name for name in names]


class _Lowering:
    def __init__(self, title: str, trace: Trace, weights: PortableWeights, bits: int) -> None:
        self.shared = Builder("shared")  # what all layers use
        self._title, self._trace, self._weights, self._number = title, trace, weights, weights.number
        self._bits = max(bits, trace.signature.least_bits)
        self._masks: dict[tuple[str, int], str] = {}
        self._shapes: dict[str, list[Any]] = {
            port.name: shape_of(port) for port in [*trace.graph.input, *trace.graph.output]
        }
        recurrence = RecurrenceLowering(self.shared, weights, self._shapes)
        self._convolve, self._recur, self._fold = recurrence.convolve, recurrence.recur, recurrence.fold
        self._encoding = encoding = EncodingLowering(self.shared, weights, trace, self._shapes)
        self._sidebyside, self._fullattention = encoding.side_by_side, encoding.full_attention
        self._storecross = encoding.store_cross

    def model(self) -> onnx.ModelProto:
        graph = self._trace.graph
        lowered = [new for node in graph.node for new in self.lower(node)]
        nodes = self._with_fp32_ports(self.shared.nodes + lowered)
        used = {name for node in nodes for name in node.input}
        inputs = [new for port in graph.input if port.name not in PLACEMENT for new in self.ports(port)]
        placement = PLACEMENT | recurrent_placement(self._shapes)
        inputs += [helper.make_tensor_value_info(name, *kind) for name, kind in placement.items()]
        outputs = [new for port in graph.output for new in self.ports(port)]
        initializers = [*graph.initializer, *self._weights.file.initializers.values()]
        return make_model(nodes, [port for port in inputs if port.name in used], outputs, initializers)

    def _with_fp32_ports(self, nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
        if (inner := self._weights.data_type) == TensorProto.FLOAT:
            return nodes
        ops, graph = Builder("ports"), self._trace.graph
        floats = [port.name for port in graph.input if port.type.tensor_type.elem_type == TensorProto.FLOAT]
        for name in (name for name in FP32_INPUTS if name in floats):
            ops.Cast(name, to=inner)
            _rename(nodes, name, ops.nodes[-1].output[0], "input")
        for node in nodes:
            ops.nodes.append(node)
            for name in set(node.output).intersection(FP32_PORTS):
                _rename([node], name, f"{name}.narrow", "output")
                if name != "logits":  # tokens are chosen in fp32
                    _rename(nodes, name, f"{name}.narrow", "input")
                ops.nodes.append(helper.make_node("Cast", [f"{name}.narrow"], [name], name, to=TensorProto.FLOAT))
        return ops.nodes

    def ports(self, port: onnx.ValueInfoProto) -> list[onnx.ValueInfoProto]:
        if not port.name.startswith(CACHE):
            return [helper.make_tensor_value_info(port.name, port.type.tensor_type.elem_type, shape_of(port))]
        cache, suffix, _ = port.name.partition(UPDATED)
        if cache.endswith((TAIL, STATE)):
            folds = any(node.op_type == "Fold" for node in self._trace.graph.node)
            own = recurrent_ports(cache, shape_of(port), self._weights.data_type, bool(suffix), folds)
            return [helper.make_tensor_value_info(name, *kind) for name, kind in own.items()]
        shape = shape_of(port)[1:]
        return [
            helper.make_tensor_value_info(f"{cache}.{half}{suffix}", self._weights.data_type, shape) for half in HALVES
        ]

    def lower(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if node.domain != DOMAIN:
            return [copy.copy(node)]  # its names may change, and other lowerings read the trace too
        ops = Builder(f"{self._title}.{node.name}")
        values = getattr(self, f"_{node.op_type.lower()}")(ops, *node.input, **attributes_of(node))
        for value, name in zip(values, node.output, strict=False):  # the caches have named themselves
            ops.name(value, name)
        return ops.nodes

    def _embed(self, ops: Builder, tokens: str, _live: str, table: str, scale: float, exact: int) -> list[str]:
        x = ops.Gather(self._weights.plain([table]), tokens)
        return [x if scale == 1 else ops.Mul(x, self._number(scale))]

    def _rms_norm(self, ops: Builder, x: str, weight: str, offset: float, epsilon: float) -> str:
        return ops.RMSNormalization(
            x, self._weights.floats(weight, self._weights.source.norm_gain(weight, offset)), epsilon=epsilon
        )

    def _addnorm(
        self,
        ops: Builder,
        x: str,
        residual: str,
        _live: str,
        picks: str = "",
        weight: str = "",
        bias: str = "",
        scale: str = "",
        *,
        norm: str,
        epsilon: float,
        offset: float,
        gelu: int,
    ) -> list[str]:
        if norm == "layer":
            x = ops.LayerNormalization(x, *(self._weights.plain([name]) for name in (weight, bias)), epsilon=epsilon)
        elif weight:
            x = self._rms_norm(ops, x, weight, offset, epsilon)
            x = ops.Add(x, self._weights.plain([bias])) if bias else x
        x = ops.Gelu(x) if gelu else x
        x = ops.Add(x, ops.Gather(residual, picks) if picks else residual) if residual else x
        return [ops.Mul(x, self._weights.plain([scale])) if scale else x]

    def _gate(
        self,
        ops: Builder,
        *inputs: str,
        first: int,
        size: int,
        group: int,
        activation: str,
        one_for_group: int,
        norms_first: int,
        epsilon: float,
    ) -> list[str]:
        x, gates, _live, weight = (*inputs, "")[:4]
        gates = ops.Slice(gates, [first], [first + (size // group if one_for_group else size)], [1])
        gates = ops.Sigmoid(gates) if activation == "sigmoid" else self._activated(ops, gates, activation)
        gates = ops.Gather(gates, np.arange(size) // group, axis=1) if one_for_group else gates

        def normalised(x: str) -> str:
            ones, gain = torch.ones(group), self._weights.source.norm_gain(weight, 0)
            x = ops.Reshape(x, [-1, group])
            x = ops.RMSNormalization(x, self._weights.floats(f"ones.{group}", ones), epsilon=epsilon)
            return ops.Mul(ops.Reshape(x, [-1, size]), self._weights.floats(weight, gain.repeat(size // len(gain))))

        x = ops.Mul(normalised(x) if weight and norms_first else x, gates)
        return [normalised(x) if weight and not norms_first else x]

    def _experts(
        self,
        ops: Builder,
        *inputs: str,
        count: int,
        chosen: int,
        inner: int,
        sigmoid: int,
        renormalises: int,
        scale: float,
        **norm: float,
    ) -> list[str]:
        """Shapes are static, so every row goes through every expert, as through one wide MLP."""
        x, residual, logits, _live, norm_weight, bias, *first = inputs
        gates, ups, downs = ([of_expert(name, expert) for expert in range(count)] for name in first)
        logits = ops.Cast(logits, to=TensorProto.FLOAT)
        chances = ops.Sigmoid(logits) if sigmoid else ops.Softmax(logits)
        merits = ops.Add(chances, self._weights.source.parameters.tensor(bias).float().numpy()) if bias else logits
        best = ops.Cast(ops.several("TopK", 2, merits, [chosen])[1], to=TensorProto.INT32)
        taken = ops.Cast(ops.Equal(ops.Unsqueeze(best, [2]), np.arange(count, dtype=np.int32)), to=TensorProto.FLOAT)
        shares = ops.Mul(chances, ops.ReduceSum(taken, [1], keepdims=0))
        if renormalises:
            shares = ops.Div(shares, ops.Add(ops.ReduceSum(shares, [1]), 1e-6 * sigmoid))
        shares = ops.Unsqueeze(ops.Cast(ops.Mul(shares, scale), to=self._weights.data_type), [2])
        y = self._product(ops, self._rms_norm(ops, x, norm_weight, **norm), gates + ups, axis=0)
        y = ops.Mul(ops.Reshape(self._activated(ops, y, "swiglu"), [-1, count, inner]), shares)
        return [ops.Add(self._product(ops, ops.Reshape(y, [-1, count * inner]), downs, axis=1), residual)]

    def _product(self, ops: Builder, x: str, matrices: list[str], axis: int) -> str:
        """With the experts' matrices, joined along this axis."""
        if self._bits == 32:
            return ops.Gemm(x, self._weights.plain(matrices, axis), transB=1)
        matrix = self._weights.quantized_experts(matrices, self._bits, axis)
        return self._quantized_product(
            ops, ops.Mul(x, self._weights.floats(f"{matrices[0]}.gain", matrix.gain)), matrix
        )

    def _quantized_product(self, ops: Builder, x: str, matrix: QuantizedMatrix) -> str:
        """x is balanced already."""
        layout, count = {"axis": 1}, len(matrix.gain)
        if group := matrix.group:
            if padding := -count % group:
                x = ops.Pad(x, [0, 0, 0, padding])
            rotated = ops.MatMul(ops.Reshape(x, [-1, group]), self._weights.rotation(group))
            x, layout = ops.Reshape(rotated, [-1, count + padding]), {"axis": 0, "block_size": group}
        y = ops.MatMul(x, ops.DequantizeLinear(matrix.levels, matrix.scales, **layout))
        return ops.Slice(y, [0], [matrix.columns], [1]) if matrix.padded_columns != matrix.columns else y

    def _activated(self, ops: Builder, x: str, activation: str) -> str:
        if activation.endswith("glu"):
            gates, up = ops.several("Split", 2, x, axis=1, num_outputs=2)
            return ops.Mul(self._activated(ops, gates, "silu" if activation == "swiglu" else "gelu"), up)
        if activation.endswith("gelu"):
            return ops.Gelu(x, approximate="tanh" if activation == "gelu" else "none")
        if activation == "relu":  # before a Relu, ONNX Runtime would dequantize the matrix in every pass
            return ops.Max(x, self._number(0))
        return ops.Mul(x, ops.Sigmoid(x))

    def _capped(self, ops: Builder, x: str, cap: float) -> str:
        return ops.Mul(ops.Tanh(ops.Mul(x, self._number(1 / cap))), self._number(cap))

    def _linear(
        self,
        ops: Builder,
        *inputs: str,
        parts: int,
        norm: str,
        epsilon: float,
        offset: float,
        activation: str,
        cap: float,
        scale: float,
        exact: int,
    ) -> list[str]:
        x, _live, picks, residual, _wanted, norm_weight, norm_bias, *rest = inputs
        weights, matrices, biases = self._weights, rest[:parts], rest[parts:]
        matrix = None if self._bits == 32 or exact else weights.quantized(matrices, self._bits)
        if picks:
            x, residual = ops.Gather(x, picks), residual and ops.Gather(residual, picks)
        balance = matrix.gain if matrix else 1
        if norm_weight:
            gain = weights.floats(f"{ops.prefix}.gain", weights.source.norm_gain(norm_weight, offset) * balance)
            if norm == "rms":
                x = ops.RMSNormalization(x, gain, epsilon=epsilon)
            else:
                shift = weights.floats(
                    f"{ops.prefix}.shift", weights.source.parameters.tensor(norm_bias).float() * balance
                )
                x = ops.LayerNormalization(x, gain, shift, epsilon=epsilon)
        elif matrix:
            x = ops.Mul(x, weights.floats(f"{ops.prefix}.gain", matrix.gain))

        y = self._quantized_product(ops, x, matrix) if matrix else ops.Gemm(x, weights.plain(matrices), transB=1)
        if biases:
            y = ops.Add(y, weights.plain(biases))
        if scale != 1:
            y = ops.Mul(y, self._number(scale))
        if cap:
            y = self._capped(ops, y, cap)
        elif activation != "none":
            y = self._activated(ops, y, activation)
        return [ops.Add(y, residual) if residual else y]

    @functools.cached_property
    def _order(self) -> str:
        """Each sequence's rows, [sequences, rows]."""
        return self.shared.Transpose("order", perm=[1, 0])

    @functools.cached_property
    def _positions(self) -> str:
        return self.shared.Cast(self.shared.Gather("positions", self._order), to=TensorProto.INT64)

    @functools.cached_property
    def _no_positions(self) -> str:
        return self.shared.Cast(self._order, to=TensorProto.INT64)

    def _additive(self, mask: str, copies: int) -> str:
        """[sequences, 1, copies * rows, capacity]"""
        if (mask, copies) not in self._masks:
            ops = self.shared
            own = ops.Unsqueeze(ops.Gather(self._weights.additive(ops, mask), self._order), [1])
            self._masks[mask, copies] = ops.Concat(*[own] * copies, axis=2) if copies > 1 else own
        return self._masks[mask, copies]

    def _by_head(self, ops: Builder, x: str, first: int, heads: int, size: int, norm: str, **same: float) -> str:
        """Some heads' columns of x, normalised, as [sequences, heads, rows, size]."""
        x = ops.Slice(x, [first * size], [(first + heads) * size], [1])
        if norm:
            span = self._weights.source.parameters.shapes[norm][0]
            x = self._rms_norm(ops, ops.Reshape(x, [-1, span]), norm, **same)
        return ops.Transpose(ops.Gather(ops.Reshape(x, [-1, heads, size]), self._order), perm=[0, 2, 1, 3])

    def _rotated(self, ops: Builder, x: str, rope: str, size: int) -> str:
        if not rope:  # TensorRT can fail to build one row's attention with no rotation. This one turns by 0.
            still = [self._weights.floats(f"still.{at}", torch.full([MAX_ROWS, 1], float(at))) for at in (1, 0)]
            return ops.RotaryEmbedding(x, *still, self._no_positions, rotary_embedding_dim=2)
        table = self._trace.buffers[rope]
        table = functional.pad(table, (0, 0, 0, 0, 0, max(0, MAX_ROWS - len(table))))  # no shorter than any pass
        angles = [self._weights.floats(f"{rope}.{name}", table[:, at]) for at, name in enumerate(("cos", "sin"))]
        partial = {"rotary_embedding_dim": 2 * table.shape[2]} if 2 * table.shape[2] < size else {}
        return ops.RotaryEmbedding(x, *angles, self._positions, **partial)

    def _storekeys(
        self, ops: Builder, *inputs: str, head_size: int, heads: int = 0, norms_values: int = 0, **norm: float
    ) -> list[str]:
        """The keys come after the queries of `heads`."""
        qkv, cache, rope, *_, key_norm = (*inputs, "", "")[:11]
        kv_heads = self._shapes[cache][2]
        keys = self._rotated(
            ops, self._by_head(ops, qkv, heads, kv_heads, head_size, key_norm, **norm), rope, head_size
        )
        values = self._by_head(ops, qkv, heads + kv_heads, kv_heads, head_size, "")
        if norms_values:
            ones = self._weights.floats(f"ones.{head_size}", torch.ones(head_size))
            values = ops.RMSNormalization(values, ones, epsilon=norm["epsilon"])
        for half, x in zip(HALVES, (keys, values), strict=True):
            self._scatter(ops, f"{cache}.{half}", x)
        return []

    def _sharedattention(
        self,
        ops: Builder,
        *inputs: str,
        heads: int,
        head_size: int,
        scale: float,
        window: int,
        cap: float,
        **norm: float,
    ) -> list[str]:
        x, cache, rope, *_, query_norm, _, query_scales, picks = (*inputs, "", "", "", "")[:13]
        kv_heads, (name, suffix, _) = self._shapes[cache][2], cache.partition(UPDATED)
        keys, values = (f"{name}.{half}{suffix}" for half in HALVES)
        queries = self._by_head(
            ops, ops.Gather(x, "pick_of_row") if picks else x, 0, heads, head_size, query_norm, **norm
        )
        queries = self._rotated(ops, queries, rope, head_size)
        if query_scales:
            factors = ops.Gather(self._weights.floats(query_scales, self._trace.buffers[query_scales]), self._positions)
            queries = ops.Mul(queries, ops.Unsqueeze(factors, [1, 3]))

        # The queries that share a KV head become rows of it. Otherwise TensorRT copies the cache for each.
        queries = ops.Reshape(queries, [0, kv_heads, -1, head_size])
        mask = self._additive("window_mask" if window else "mask", heads // kv_heads)
        if bias := inputs[13:]:
            mask = self._encoding.tree_mask(mask, self._order, *bias)
        if cap:  # TensorRT refuses the fused form's softcap
            scores = ops.MatMul(ops.Mul(queries, self._number(scale)), ops.Transpose(keys, perm=[0, 1, 3, 2]))
            attended = ops.MatMul(ops.Softmax(ops.Add(self._capped(ops, scores, cap), mask)), values)
        else:
            attended = ops.Attention(queries, keys, values, mask, scale=scale)
        return [self._by_row(ops, attended, heads, head_size, ops.Gather("places", picks) if picks else "places")]

    def _crossattention(self, ops: Builder, *inputs: str, heads: int, head_size: int, scale: float) -> list[str]:
        x, cache, _sequences, lengths, _live = inputs
        queries = self._rotated(ops, self._by_head(ops, x, 0, heads, head_size, ""), "", head_size)
        mask = self._encoding.cross_mask(lengths, self._order, self._shapes[cache][3])
        attended = ops.Attention(queries, *(f"{cache}.{half}" for half in HALVES), mask, scale=scale)
        return [self._by_row(ops, attended, heads, head_size, "places")]

    def _by_row(self, ops: Builder, attended: str, heads: int, size: int, places: str) -> str:
        attended = ops.Transpose(ops.Reshape(attended, [0, heads, -1, size]), perm=[2, 0, 1, 3])
        return ops.Gather(ops.Reshape(attended, [-1, heads * size]), places)

    def _attention(
        self,
        ops: Builder,
        qkv: str,
        cache: str,
        *rest: str,
        norms_values: int = 0,
        norms_all_heads: int = 0,
        **same: Any,
    ) -> list[str]:
        sizes = {name: same[name] for name in ("heads", "head_size", "epsilon", "offset")}
        self._storekeys(ops, qkv, cache, *rest, norms_values=norms_values, **sizes)
        return self._sharedattention(ops, qkv, cache + UPDATED, *rest, **same)

    def _commit(self, ops: Builder, cache: str, *_moves: str) -> list[str]:
        for half in HALVES:
            self._scatter(ops, f"{cache}.{half}", ops.Gather(f"{cache}.{half}", "sources", axis=2))
        return []

    def _scatter(self, ops: Builder, cache: str, rows: str) -> str:
        """Straight from an input to an output: only then does it work in place."""
        return ops.name(ops.TensorScatter(cache, rows, "starts", axis=2), cache + UPDATED)

    def _scores(self, ops: Builder, logits: str, noise: str, noise_rows: str, temperatures: str, _live: str) -> str:
        widths = self._shapes[logits][1], self._shapes[noise][1]
        terms = logits, ops.Mul(ops.Gather(noise, noise_rows), ops.Unsqueeze(temperatures, [1]))
        shared = min(widths)  # a draft's vocabulary may be padded differently
        return ops.Add(
            *(
                x if width == shared else ops.Slice(x, [0], [shared], [1])
                for x, width in zip(terms, widths, strict=True)
            )
        )

    def _choose(self, ops: Builder, *inputs: str) -> list[str]:
        return [ops.Cast(ops.ArgMax(self._scores(ops, *inputs), axis=1, keepdims=0), to=TensorProto.INT32)]

    def _rank(self, ops: Builder, *inputs: str, ranks: int, sharpness: float) -> list[str]:
        chances, tokens = ops.several("TopK", 2, ops.Softmax(ops.Mul(self._scores(ops, *inputs), sharpness)), [ranks])
        return [ops.Cast(tokens, to=TensorProto.INT32), chances]
