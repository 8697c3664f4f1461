"""ONNX Runtime, imported with its telemetry off. Import it from here only."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from foretree.runtime.engines.base import Binding
from foretree.runtime.errors import ForetreeError

# It starts its uploader on import, so the call below would be too late on its own.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

onnxruntime.disable_telemetry_events()

__all__ = ["bound_run", "nodes_of", "onnxruntime", "require_version", "session_options"]

ELEMENT_TYPES = {"float32": 1, "uint8": 2, "int8": 3, "int32": 6, "int64": 7, "bool": 9, "float16": 10, "bfloat16": 16}


def require_version(oldest: tuple[int, int], package: str) -> None:
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < oldest:
        raise ForetreeError(
            f"it needs ONNX Runtime {oldest[0]}.{oldest[1]} or later, not {onnxruntime.__version__}: "
            f"pip install -U {package}"
        )


def session_options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors reach the caller as exceptions
    # Or an idle session's threads would spin on the cores that the next one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def nodes_of(model: bytes) -> Iterator[tuple[str, list[str]]]:
    """The type and inputs of each node of a serialized model, which a session does not tell."""
    graph_field, node_field, input_field, type_field = 7, 1, 1, 4
    for graph in _fields(model, graph_field):
        for node in _fields(graph, node_field):
            yield b"".join(_fields(node, type_field)).decode(), [name.decode() for name in _fields(node, input_field)]


def _fields(message: bytes, number: int) -> Iterator[bytes]:
    """The strings or messages in one field of a protocol buffer, which has no numbers of fixed size."""
    at = 0

    def varint() -> int:
        nonlocal at
        start = at
        while message[at] & 128:
            at += 1
        at += 1
        return sum((byte & 127) << 7 * place for place, byte in enumerate(message[start:at]))

    while at < len(message):
        key, value = varint(), varint()
        if key & 7 == 2:  # then the value is a length
            at += value
            if key >> 3 == number:
                yield message[at - value : at]


def bound_run(session: Any, binding: Binding, device: str, run_options: Any = None) -> Callable[[], object]:
    """The call that runs a session on a binding's buffers, which lie on the device "cpu" or "cuda"."""
    bound = session.io_binding()
    for bind, ports in (bound.bind_input, binding.inputs), (bound.bind_output, binding.outputs):
        for name, port in ports.items():
            bind(name, device, 0, ELEMENT_TYPES[port.buffer.dtype], port.shape, port.address)
    return functools.partial(session.run_with_iobinding, bound, run_options)
