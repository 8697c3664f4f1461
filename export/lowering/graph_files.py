"""Saves a lowered graph, and describes it for the manifest."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import onnx
from onnx import helper

from foretree.export.lowering.trace import OPSET, attributes_of
from foretree.export.lowering.weights import WeightFile, type_name
from foretree.kernels import layout
from foretree.runtime.bundle.constants import BUCKETS, CACHE, CROSS, MAX_PICKS, MAX_ROWS, STASH, STATE, TAIL
from foretree.runtime.bundle.manifest import CacheKind, Graph, Tensor, Weights
from foretree.runtime.cache.layouts import FlatLayout

IR_VERSION = 11

Models = dict[str, onnx.ModelProto]


def make_model(
    nodes: list[onnx.NodeProto],
    inputs: list[onnx.ValueInfoProto],
    outputs: list[onnx.ValueInfoProto],
    initializers: Iterable[onnx.TensorProto],
) -> onnx.ModelProto:
    for node in nodes:
        node.ClearField("metadata_props")  # stack traces, with the exporting machine's paths
    used = {name for node in nodes for name in node.input}
    graph = helper.make_graph(nodes, "foretree", inputs, outputs, [each for each in initializers if each.name in used])
    domains = sorted({node.domain for node in nodes} - {""})
    opsets = [helper.make_opsetid("", OPSET), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="foretree")


def shape_of(port: onnx.ValueInfoProto) -> list[int | str]:
    return [axis.dim_param or axis.dim_value for axis in port.type.tensor_type.shape.dim]


def save_graph(
    bundle: Path, title: str, model: onnx.ModelProto, weights: WeightFile, portable: bool, context: int
) -> Graph:
    """The graph goes beside its weights. A portable one also gets a static copy at each bucket, for one sequence."""

    def save(version: onnx.ModelProto, suffix: str) -> str:
        (path := weights.path.with_name(title + suffix)).write_bytes(version.SerializeToString())
        return path.relative_to(bundle).as_posix()

    axes = {axis for port in model.graph.input for axis in shape_of(port)}
    most = MAX_ROWS if "rows" in axes else MAX_PICKS if "picked" in axes else 1
    sizes = FlatLayout(context, MAX_ROWS).sizes | {"sequences": 1, "noise_rows": MAX_PICKS, "frames": context}
    own = [tensor.name for tensor in model.graph.initializer if tensor.name in weights.initializers]
    stored = Weights(file=weights.path.relative_to(bundle).as_posix(), tensors={} if portable else weights.listing(own))
    return Graph(
        file=save(model, ".onnx"),
        inputs=_describe(model.graph.input),
        outputs=_describe(model.graph.output),
        weights=stored if own else None,
        caches=_cache_kinds(model),
        static_copies={
            rows: save(_static_copy(model, sizes | {"rows": rows, "picked": min(rows, MAX_PICKS)}), f".{rows}.onnx")
            for rows in BUCKETS
            if portable and rows <= most
        },
    )


def _cache_kinds(model: onnx.ModelProto) -> dict[str, CacheKind]:
    """Only our kernels leave unread what has slid out of a window."""
    attending = (node for node in model.graph.node if (node.domain, node.op_type) == (layout.DOMAIN, "Attention"))
    windowed = {node.input[1] for node in attending if attributes_of(node)["window"]}

    def kind(name: str) -> CacheKind:
        if name.endswith((TAIL, STATE, STASH)):
            return "stash" if name.endswith(STASH) else "recurrent"
        if CROSS in name:
            return "cross"
        return "window" if name in windowed else "kv"

    return {port.name: kind(port.name) for port in model.graph.input if port.name.startswith(CACHE)}


def _static_copy(model: onnx.ModelProto, sizes: Mapping[str, int]) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for port in [*copy.graph.input, *copy.graph.output]:
        for axis in port.type.tensor_type.shape.dim:
            axis.dim_value = axis.dim_value or sizes[axis.dim_param]
    return copy


def _describe(ports: Iterable[onnx.ValueInfoProto]) -> dict[str, Tensor]:
    return {
        port.name: Tensor.model_validate({"dtype": type_name(port.type.tensor_type.elem_type), "shape": shape_of(port)})
        for port in ports
    }
