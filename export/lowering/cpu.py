"""Lowers a trace to our CPU kernels, quantizing and packing the weights on the way."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor
from torch.nn import functional

from foretree.export.lowering.builder import Builder
from foretree.export.lowering.encoding import bias_table, side_by_side
from foretree.export.lowering.graph_files import Models, make_model, shape_of
from foretree.export.lowering.packing import PackedMatrix, pack_bias, pack_matrix, pack_rounded
from foretree.export.lowering.trace import Trace, attributes_of
from foretree.export.lowering.weights import WeightFile, WeightSource
from foretree.export.quantize.rounding import BITS
from foretree.kernels import layout
from foretree.models.experts import of_expert
from foretree.models.operators import DOMAIN
from foretree.runtime.bundle.constants import CACHE, CROSS, MAX_ROWS, STASH, STATE, TAIL, UPDATED

CACHE_TYPES = {"fp32": TensorProto.FLOAT, "fp16": TensorProto.FLOAT16, "int8": TensorProto.INT8}
# The accepted slots that a pass takes into the recurrent state before it begins.
REPLAY: dict[str, list[int | str]] = {"replay": ["sequences", MAX_ROWS], "replay_counts": ["sequences"]}

Lowered = tuple[list[str], dict[str, Any]]  # a node's inputs and attributes


def lower_to_cpu(
    traces: Mapping[str, Trace], source: WeightSource, file: WeightFile, quant: str, kv_cache: str
) -> Models:
    """Graphs that use the same matrix share it."""
    lowering, models = _Lowering(BITS[quant], source, file), {}
    for title, trace in traces.items():
        for name, buffer in trace.buffers.items():
            if buffer.is_floating_point():  # indices are spent in lowering
                file.add(name, buffer.numpy())
        nodes = lowering.nodes_of(title, trace)
        inputs, outputs = (
            [new for port in ports for new in _ports(port, kv_cache)]
            for ports in (trace.graph.input, trace.graph.output)
        )
        if any(port.name.endswith(STASH) for port in inputs):
            inputs += [helper.make_tensor_value_info(name, TensorProto.INT32, axes) for name, axes in REPLAY.items()]
        made = {name for node in nodes for name in node.output}  # a fold leaves the stash as it is
        outputs = [port for port in outputs if port.name in made]
        models[title] = make_model(nodes, inputs, outputs, [*trace.graph.initializer, *file.initializers.values()])
    return models


def _ports(port: onnx.ValueInfoProto, kv_cache: str) -> list[onnx.ValueInfoProto]:
    """A recurrent cache gets a stash beside it."""
    shape: list[Any] = shape_of(port)
    name, suffix, _ = port.name.partition(UPDATED)
    dtype, shapes = port.type.tensor_type.elem_type, {name: shape}
    if name.endswith(TAIL):
        shapes[name + STASH] = [shape[0], MAX_ROWS, shape[2]]
    elif name.endswith(STATE):
        shapes[name], shapes[name + STASH] = layout.state_shapes(shape[1], shape[2], shape[3], MAX_ROWS)
    elif name.startswith(CACHE):
        dtype, shapes[name] = CACHE_TYPES[kv_cache], layout.cache_shape(shape[2], shape[4], scaled=kv_cache == "int8")
        if name.endswith(CROSS):
            shapes[name][:2] = shape[1], shape[3] // layout.BLOCK
    return [helper.make_tensor_value_info(own + suffix, dtype, shape) for own, shape in shapes.items()]


class _Lowering:
    def __init__(self, bits: int, source: WeightSource, weights: WeightFile) -> None:
        self.weights = weights
        self._bits = self._bundle_bits = bits
        self._buffers: dict[str, Tensor] = {}
        self._source = source
        self._packed: dict[str, tuple[list[str], Tensor]] = {}
        self._stacks: dict[str, list[str]] = {}

    def nodes_of(self, graph: str, trace: Trace) -> list[onnx.NodeProto]:
        self._bits, self._buffers = max(self._bundle_bits, trace.signature.least_bits), trace.buffers
        nodes = []
        for node in trace.graph.node:
            if node.op_type == "SideBySide":
                ops = Builder(node.name)
                ops.name(side_by_side(ops, node.input[0], trace.buffers[node.input[1]]), node.output[0])
                nodes += ops.nodes
            else:
                nodes.append(self._lower(graph, node) if node.domain == DOMAIN else node)
        return nodes

    def _lower(self, graph: str, node: onnx.NodeProto) -> onnx.NodeProto:
        kind, inputs, outputs, attributes = node.op_type, list(node.input), list(node.output), attributes_of(node)
        if kind == "Fold":
            kind = "ReplayTail" if inputs[0].endswith(TAIL) else "ReplayState"
        elif kind in ("Convolve", "Recur"):
            outputs = [outputs[1], inputs[1] + STASH + UPDATED, outputs[0]]
        if rule := getattr(self, f"_{node.op_type.lower()}", None):
            inputs, attributes = rule(f"{graph}.{node.name}", *inputs, **attributes)
        while not inputs[-1]:  # earlier releases know fewer
            inputs.pop()
        return helper.make_node(kind, inputs, outputs, node.name, domain=layout.DOMAIN, **attributes)

    def _linear(
        self,
        name: str,
        *inputs: str,
        parts: int,
        norm: str,
        offset: float,
        activation: str,
        scale: float,
        exact: int,
        **same: float,
    ) -> Lowered:
        x, live, picks, residual, wanted, norm_weight, norm_bias, *rest = inputs
        matrices, biases, gated = rest[:parts], rest[parts:], activation.endswith("glu")
        read = self._source.parameters.tensor
        stored, balance = self._matrix(matrices, gated, 32 if exact else self._bits, self._source.measured)

        def balanced(suffix: str, values: Tensor) -> str:
            padded = functional.pad(values.float(), (0, len(balance) - len(values)))
            return self.weights.add(f"{name}.{suffix}", (padded * balance * scale).numpy())

        gain = balanced(
            "gain", self._source.norm_gain(norm_weight, offset) if norm_weight else torch.ones_like(balance)
        )
        shift = norm_bias and balanced("shift", read(norm_bias))
        bias = self.weights.add(f"{name}.bias", pack_bias(list(map(read, biases)), gated) * scale) if biases else ""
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
        scale: str = "",
        *,
        norm: str,
        offset: float,
        **same: float,
    ) -> Lowered:
        gain = weight and self.weights.add(f"{name}.gain", self._source.norm_gain(weight, offset).numpy())
        inputs = [x, residual, live, picks, gain, self._floats(bias), self._floats(scale)]
        return inputs, {"norm": layout.NORMS.index(norm), **same}

    def _gate(
        self, name: str, x: str, gates: str, live: str, weight: str = "", *, size: int, activation: str, **same: float
    ) -> Lowered:
        gain = weight and self.weights.add(f"{name}.gain", np.resize(self._source.norm_gain(weight, 0).numpy(), size))
        return [x, gates, live, gain], {"activation": layout.GATES.index(activation), **same}

    def _convolve(self, name: str, x: str, tail: str, *inputs: str, **same: float) -> Lowered:
        return [tail, tail + STASH, *REPLAY, x, *inputs[:5], *map(self._floats, inputs[5:])], same

    def _recur(self, name: str, x: str, state: str, *inputs: str, **same: float) -> Lowered:
        log_rates, *others = (self._source.parameters.tensor(own).float() for own in inputs[6:] if own)
        constants = self.weights.add(f"{name}.constants", torch.stack([-log_rates.exp(), *others]).numpy())
        return [state, state + STASH, *REPLAY, x, *inputs[:6], constants], {"corrects": int(len(others) == 1), **same}

    def _fold(self, name: str, cache: str) -> Lowered:
        return [cache, cache + STASH, *REPLAY], {}

    def _experts(self, name: str, *inputs: str, offset: float, scale: float, count: int, **same: float) -> Lowered:
        *given, norm_weight, bias, gate, up, down = inputs
        gate_up = self._stacked([gate, up], count, self._source.norm_gain(norm_weight, offset))
        scales = torch.full([self._source.parameters.shapes[down][1]], scale)
        return [*given, *gate_up, *self._stacked([down], count, scales), self._floats(bias)], {"count": count, **same}

    def _stacked(self, names: list[str], count: int, gain: Tensor) -> list[str]:
        """The values, scales and gains of each expert's matrix, one after another. `names` are the first one's."""
        if (name := names[0]) not in self._stacks:
            packed = [
                self._pack([of_expert(own, expert) for own in names], len(names) > 1, self._bits, self._source.measured)
                for expert in range(count)
            ]
            scales = [own.scales for own in packed if own.scales is not None]
            gain = functional.pad(gain, (0, len(packed[0].gain) - len(gain)))
            self._stacks[name] = [
                self.weights.add(f"{name}.values", np.concatenate([own.values for own in packed])),
                self.weights.add(f"{name}.scales", np.concatenate(scales)) if scales else "",
                self.weights.add(f"{name}.gain", torch.cat([own.gain * gain for own in packed]).numpy()),
            ]
        return self._stacks[name]

    def _floats(self, parameter: str) -> str:
        return parameter and self.weights.add(parameter, self._source.parameters.tensor(parameter).float().numpy())

    def _attention(self, name: str, *inputs: str, offset: float, **same: float) -> Lowered:
        norms, later = [weight for weight in inputs[9:11] if weight], [*inputs[11:13], *self._biases(*inputs[13:])]
        if not norms:
            return [*inputs[:9], "", *later], same
        # An operator with only queries or only keys leaves the other row unread.
        gains = torch.cat([self._source.norm_gain(weight, offset) for weight in (norms[0], norms[-1])])
        stored = self.weights.add(f"{name}.gains", gains.view(-1, int(same["head_size"])).numpy())
        return [*inputs[:9], stored, *later], same

    _storekeys = _sharedattention = _attention

    def _fullattention(self, name: str, qkv: str, live: str, *bias: str, **same: float) -> Lowered:
        bits = 32 if self._bits == 32 else 16 if bias else 8  # T5 does not scale its scores, and int8 would blur them
        return [qkv, live, *self._biases(*bias[1:])], {"bits": bits, **same}

    def _biases(self, weight: str = "", buckets: str = "") -> list[str]:
        if not weight:
            return []
        table = bias_table(self._source, weight, self._buffers[buckets])
        return [self.weights.add(weight, functional.pad(table, [layout.BIAS_MARGIN] * 2, "replicate").numpy())]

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
            packed = self._pack(names, gated, bits, measured)
            values = self.weights.add(f"{name}.values", packed.values)
            scales = "" if packed.scales is None else self.weights.add(f"{name}.scales", packed.scales)
            self._packed[name] = [values, scales], packed.gain
        return self._packed[name]

    def _pack(self, names: list[str], gated: bool, bits: int, measured: Callable[[str], Tensor | None]) -> PackedMatrix:
        source = self._source
        shapes = [source.parameters.shapes[part] for part in names]
        if rounded := source.rounded and source.rounded.get(names[0]):
            packed = pack_rounded(rounded, [shape[0] for shape in shapes], gated)
        else:
            mean_squares = measured(names[0]) if bits < 32 else None
            packed = pack_matrix(list(map(source.parameters.tensor, names)), gated, bits, mean_squares, source.rough)
        source.advance(sum(map(math.prod, shapes)))
        return packed
