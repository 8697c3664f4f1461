"""The back end "cpu": ONNX Runtime with our kernels."""

import math
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretree import kernels
from foretree.runtime.bundle.bundle import Bundle
from foretree.runtime.bundle.manifest import Graph, Weights
from foretree.runtime.engines.base import Rates
from foretree.runtime.engines.memory import read_file
from foretree.runtime.engines.ort import onnxruntime, session_options
from foretree.runtime.engines.stock import StockEngine
from foretree.runtime.errors import ForetreeError


def instruction_set() -> str:
    """The instruction set that the kernels will use."""
    if not (available := kernels.instruction_sets()):
        raise ForetreeError(
            "this installation has no compiled kernels: install foretree again with GCC or Clang at hand, "
            "or export with --backend onnx"
        )
    if (wanted := os.environ.get("FORETREE_ISA") or available[0]) not in available:
        raise ForetreeError(f"FORETREE_ISA is {wanted!r}, but this CPU can run only: {', '.join(available)}")
    return wanted


def kernel_session_options(threads: int) -> Any:
    options = session_options(threads)
    options.register_custom_ops_library(str(kernels.library_path()))
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


class CpuEngine(StockEngine):
    name = "cpu"
    rates = Rates(bytes=36e9, products=480e9, float_products=60e9, layer_seconds=15e-6)

    def __init__(self, bundle: Bundle, threads: int) -> None:
        super().__init__(bundle, threads)
        self.instruction_set = instruction_set()
        self._files: dict[str, NDArray[np.uint8]] = {}  # several graphs may use one
        self._weights: list[Any] = []  # the sessions only borrow them

    def start(self) -> None:
        with kernels.shared_workers(self._threads):
            super().start()

    def close(self) -> None:
        super().close()
        self._weights.clear()
        self._files.clear()

    def _options(self, graph: Graph) -> Any:
        options = kernel_session_options(threads=1)
        if graph.weights:
            self._lend_weights(graph.weights, options)
        return options

    def _lend_weights(self, weights: Weights, options: Any) -> None:
        if weights.file not in self._files:
            self._files[weights.file] = read_file(self.bundle.folder / weights.file, self._threads)
        memory = self._files[weights.file]
        for name, tensor in weights.tensors.items():
            array = np.frombuffer(memory.data, tensor.dtype, math.prod(tensor.shape), tensor.offset)
            value = onnxruntime.OrtValue.ortvalue_from_numpy(array.reshape(tensor.shape))
            options.add_initializer(name, value)
            self._weights.append(value)
