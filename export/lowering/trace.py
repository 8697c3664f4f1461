"""Traces a graph into ONNX once, with no weights loaded. Each back end lowers the result."""

import functools
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir
import torch
from torch import Tensor, nn

from foretree.graphs.signature import Signature
from foretree.models.experts import only_first_experts

OPSET = 24  # ONNX Runtime expands the Attention of later ones into many small nodes


@dataclass(frozen=True)
class Trace:
    """Nodes refer to a parameter by its name in the checkpoint; the graph holds no value for it."""

    signature: Signature
    graph: onnx.GraphProto
    buffers: dict[str, Tensor]


class _Traceable(nn.Module):
    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self.held = signature.model
        self.signature = signature

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.signature.compute(dict(zip(self.signature.inputs, inputs, strict=True))))


def trace(signature: Signature) -> Trace:
    if not signature.model:
        return _trace_weightless(signature)
    with only_first_experts(signature.model):
        return _trace(signature)


@functools.cache
def _trace_weightless(signature: Signature) -> Trace:
    """Any trace takes seconds, and these are the same for many models."""
    return _trace(signature)


def _trace(signature: Signature) -> Trace:
    ports = signature.inputs.values()
    names = sorted({axis for port in ports for axis in port.shape if isinstance(axis, str)})
    # Distinct example sizes above 1, or the tracer would take the axes for equal or constant.
    example = {name: 3 + index for index, name in enumerate(names)}
    axes = {name: torch.export.Dim(name) for name in names}
    inputs = [
        torch.zeros([example.get(str(axis)) or int(axis) for axis in shape], dtype=dtype) for dtype, shape in ports
    ]
    dynamic = [{at: axes[axis] for at, axis in enumerate(port.shape) if isinstance(axis, str)} for port in ports]
    with _quiet():
        program = torch.onnx.export(
            _Traceable(signature).eval(),
            (inputs,),
            input_names=list(signature.inputs),
            output_names=signature.outputs,
            dynamic_shapes=(dynamic,),
            opset_version=OPSET,
            dynamo=True,
            optimize=signature.model is None,
            verbose=False,
        )
    assert program is not None
    graph = program.model.graph
    for name in [name for name in graph.initializers if name.startswith("held.")]:
        graph.initializers.pop(name).name = name.removeprefix("held.")
    used = {value.name for node in graph for value in node.inputs if value}
    held = signature.model.named_buffers() if signature.model else ()
    buffers = {name: value for name, value in held if name in used}
    return Trace(signature, onnx_ir.serde.serialize_graph(graph), buffers)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    values = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about its own internals and about packages that we do not use."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
