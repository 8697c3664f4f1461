"""ONNX Runtime, imported with its telemetry off. Import it from here only."""

import functools
import os
from collections.abc import Callable
from typing import Any

from foretree.runtime.engines.base import Binding
from foretree.runtime.errors import ForetreeError

# It starts its uploader on import, so the call below would be too late on its own.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

onnxruntime.disable_telemetry_events()

__all__ = ["bound_run", "onnxruntime", "require_version", "session_options"]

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


def bound_run(session: Any, binding: Binding, device: str, run_options: Any = None) -> Callable[[], object]:
    """The call that runs a session on a binding's buffers, which lie on the device "cpu" or "cuda"."""
    bound = session.io_binding()
    for bind, ports in (bound.bind_input, binding.inputs), (bound.bind_output, binding.outputs):
        for name, (buffer, shape) in ports.items():
            bind(name, device, 0, ELEMENT_TYPES[buffer.dtype], shape, buffer.address)
    return functools.partial(session.run_with_iobinding, bound, run_options)
