"""Lowers a trace to our CPU kernels, quantizing and packing the weights on the way."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor
from torch.nn import functional

from foretree.export.lowering.graph_files import Models, make_model, shape_of
from foretree.export.lowering.packing import pack_bias, pack_matrix, pack_rounded
from foretree.export.lowering.trace import Trace, attributes_of
from foretree.export.lowering.weights import WeightFile, WeightSource
from foretree.export.quantize.rounding import BITS
from foretree.kernels import layout
from foretree.models.operators import DOMAIN
from foretree.runtime.bundle.constants import CACHE

CACHE_TYPES = {"fp32": onnx.TensorProto.FLOAT, "fp16": onnx.TensorProto.FLOAT16, "int8": onnx.TensorProto.INT8}

Lowered = tuple[list[str], dict[str, Any]]  # a node's inputs and attributes


def lower_to_cpu(
    traces: Mapping[str, Trace], source: WeightSource, file: WeightFile, quant: str, kv_cache: str
) -> Models:
    """Graphs that use the same matrix share it."""
    lowering, models = _Lowering(BITS[quant], source, file), {}
    for title, trace in traces.items():
        for name, buffer in trace.buffers.items():
            file.add(name, buffer.numpy())
        nodes = [lowering.lower(title, node) if node.domain == DOMAIN else node for node in trace.graph.node]
        inputs, outputs = (
            [_port(port, kv_cache) for port in ports] for ports in (trace.graph.input, trace.graph.output)
        )
        models[title] = make_model(nodes, inputs, outputs, [*trace.graph.initializer, *file.initializers.values()])
    return models


def _port(port: onnx.ValueInfoProto, kv_cache: str) -> onnx.ValueInfoProto:
    dtype, axes = port.type.tensor_type.elem_type, port.type.tensor_type.shape.dim
    shape = shape_of(port)
    if port.name.startswith(CACHE):
        dtype = CACHE_TYPES[kv_cache]
        shape = layout.cache_shape(axes[2].dim_value, axes[4].dim_value, scaled=kv_cache == "int8")
    return helper.make_tensor_value_info(port.name, dtype, shape)


class _Lowering:
    def __init__(self, bits: int, source: WeightSource, weights: WeightFile) -> None:
        self.weights = weights
        self._bits = bits
        self._source = source
        self._packed: dict[str, tuple[list[str], Tensor]] = {}

    def lower(self, graph: str, node: onnx.NodeProto) -> onnx.NodeProto:
        inputs, attributes = list(node.input), attributes_of(node)
        if rule := getattr(self, f"_{node.op_type.lower()}", None):
            inputs, attributes = rule(f"{graph}.{node.name}", *inputs, **attributes)
        while not inputs[-1]:  # earlier releases know fewer
            inputs.pop()
        return helper.make_node(node.op_type, inputs, node.output, node.name, domain=layout.DOMAIN, **attributes)

    def _linear(
        self, name: str, *inputs: str, parts: int, norm: str, offset: float, activation: str, **same: float
    ) -> Lowered:
        x, live, picks, residual, wanted, norm_weight, norm_bias, *rest = inputs
        matrices, biases, gated = rest[:parts], rest[parts:], activation.endswith("glu")
        read = self._source.parameters.tensor
        stored, balance = self._matrix(matrices, gated, self._bits, self._source.measured)

        def balanced(suffix: str, values: Tensor) -> str:
            padded = functional.pad(values.float(), (0, len(balance) - len(values)))
            return self.weights.add(f"{name}.{suffix}", (padded * balance).numpy())

        gain = balanced(
            "gain", self._source.norm_gain(norm_weight, offset) if norm_weight else torch.ones_like(balance)
        )
        shift = norm_bias and balanced("shift", read(norm_bias))
        bias = self.weights.add(f"{name}.bias", pack_bias(list(map(read, biases)), gated)) if biases else ""
        columns = sum(self._source.parameters.shapes[matrix][0] for matrix in matrices)
        return [x, *stored, gain, picks, live, bias, residual, shift, wanted], {
            "columns": columns // 2 if gated else columns,
            "norm": layout.NORMS.index(norm),
            "activation": layout.ACTIVATIONS.index(activation),
            **same,
        }

    def _addnorm(
        self,
        name: str,
        x: str,
        residual: str,
        live: str,
        picks: str = "",
        weight: str = "",
        bias: str = "",
        *,
        norm: str,
        offset: float,
        **same: float,
    ) -> Lowered:
        gain = weight and self.weights.add(f"{name}.gain", self._source.norm_gain(weight, offset).numpy())
        shift = bias and self.weights.add(bias, self._source.parameters.tensor(bias).float().numpy())
        return [x, residual, live, picks, gain, shift], {"norm": layout.NORMS.index(norm), **same}

    def _attention(self, name: str, *inputs: str, offset: float, **same: float) -> Lowered:
        norms, later = [weight for weight in inputs[9:11] if weight], inputs[11:]
        if not norms:
            return [*inputs[:9], "", *later], same
        # An operator with only queries or only keys leaves the other row unread.
        gains = torch.cat([self._source.norm_gain(weight, offset) for weight in (norms[0], norms[-1])])
        stored = self.weights.add(f"{name}.gains", gains.view(-1, int(same["head_size"])).numpy())
        return [*inputs[:9], stored, *later], same

    _storekeys = _sharedattention = _attention

    def _embed(self, name: str, tokens: str, live: str, table: str, scale: float, exact: int) -> Lowered:
        as_output = self._source.input_mean_squares.get  # only a tied table has inputs
        stored, balance = self._matrix([table], False, 32 if exact else self._bits, as_output)
        gain = self.weights.add(f"{name}.gain", (balance * scale).numpy())
        return [tokens, *stored, gain, live], {"columns": self._source.parameters.shapes[table][1]}

    def _matrix(
        self, names: list[str], gated: bool, bits: int, measured: Callable[[str], Tensor | None]
    ) -> tuple[list[str], Tensor]:
        """The names of the stored values and scales, and the gain. A tied matrix is stored once."""
        if (name := names[0]) not in self._packed:
            source = self._source
            shapes = [source.parameters.shapes[part] for part in names]
            if rounded := source.rounded and source.rounded.get(name):
                packed = pack_rounded(rounded, [shape[0] for shape in shapes], gated)
            else:
                mean_squares = measured(name) if bits < 32 else None
                packed = pack_matrix(
                    list(map(source.parameters.tensor, names)), gated, bits, mean_squares, source.rough
                )
            values = self.weights.add(f"{name}.values", packed.values)
            scales = "" if packed.scales is None else self.weights.add(f"{name}.scales", packed.scales)
            self._packed[name] = [values, scales], packed.gain
            source.advance(sum(map(math.prod, shapes)))
        return self._packed[name]
