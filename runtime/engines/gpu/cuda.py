"""The back end "cuda": the portable graphs on ONNX Runtime's CUDA provider, as one CUDA graph for each bucket."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from foretree.runtime.bundle.bundle import Bundle
from foretree.runtime.engines.base import Binding
from foretree.runtime.engines.gpu.device import DeviceEngine
from foretree.runtime.engines.ort import bound_run, onnxruntime, require_version, session_options
from foretree.runtime.errors import ForetreeError

PROVIDER = "CUDAExecutionProvider"
OLDEST = (1, 30)  # 1.29 overwrites the host side of a captured copy before the replay
# Both packages install the same module, so one must go before the other comes.
INSTALL = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"
HARMFUL_OPTIMIZERS = (
    "GatherSliceToSplitFusion",  # its uneven Split copies a table from the host inside every CUDA graph
    "MatMulAddFusion",  # its Gemm keeps int8 weights from being fused, so they are dequantized in every pass
)


def strict_options() -> Any:
    options = session_options(threads=1)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_session_config_entry("optimization.disable_specified_optimizers", ";".join(HARMFUL_OPTIMIZERS))
    return options


def require_libraries(small_graph: Path) -> None:
    """Without them ONNX Runtime drops the provider, and a strict session only complains of nodes on the CPU."""
    with redirect_stdout(io.StringIO()):  # it prints what it misses
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(str(small_graph), session_options(1), [PROVIDER], enable_fallback=False)
    if PROVIDER not in session.get_providers():
        raise ForetreeError(f"ONNX Runtime cannot load CUDA's libraries (cuBLAS, cuRAND and the runtime): {INSTALL}")


def open_session(path: Path, options: Any, stream: int) -> Any:
    settings = {"enable_cuda_graph": "1", "user_compute_stream": str(stream), "use_tf32": "0"}
    return onnxruntime.InferenceSession(str(path), options, [(PROVIDER, settings)], enable_fallback=False)


class CudaEngine(DeviceEngine):
    name = "cuda"

    def __init__(self, bundle: Bundle, threads: int) -> None:
        if PROVIDER not in onnxruntime.get_available_providers():
            raise ForetreeError(f"the package onnxruntime-gpu is missing, or hidden by onnxruntime: {INSTALL}")
        require_version(OLDEST, "onnxruntime-gpu")
        super().__init__(bundle)

    def _launchers(self) -> dict[Binding, Callable[[], object]]:
        require_libraries(self.bundle.folder / self.graphs["top"].file)
        sessions = {
            name: open_session(self.bundle.folder / self.graphs[name].file, strict_options(), self.gpu.stream)
            for name in {binding.graph for binding in self.bindings}
        }
        self.held.append(sessions)
        launchers = {}
        # Widest first, so that the others' scratch fits in what the session's arena already holds.
        for number, binding in enumerate(reversed(self.bindings), 1):
            options = onnxruntime.RunOptions()
            options.add_run_config_entry("gpu_graph_id", str(number))
            launchers[binding] = bound_run(sessions[binding.graph], binding, "cuda", options)
            launchers[binding]()  # the first run captures
        return launchers
