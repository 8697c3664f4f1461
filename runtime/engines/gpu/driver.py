"""The first visible NVIDIA GPU, through the driver's interface in cuda-python."""

import ctypes
import importlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.errors import EngineError, ForetreeError


def load_driver() -> Any:
    try:
        driver = importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise ForetreeError("the package cuda-python is missing: pip install cuda-python") from error
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise ForetreeError("there is no NVIDIA driver: install one from nvidia.com/drivers") from error
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise ForetreeError("the NVIDIA driver sees no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise ForetreeError(f"the NVIDIA driver does not start ({status.name}): check nvidia-smi, or reinstall it")
    return driver


class Gpu:
    """One stream in the device's primary context, which ONNX Runtime and TensorRT use too. For one thread."""

    def __init__(self) -> None:
        self._driver = driver = load_driver()
        self._held = ExitStack()
        device = self._call("cuDeviceGet", 0)
        context = self._call("cuDevicePrimaryCtxRetain", device)
        self._held.callback(driver.cuDevicePrimaryCtxRelease, device)
        self._call("cuCtxSetCurrent", context)
        self._stream = self._call("cuStreamCreate", int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._held.callback(driver.cuStreamDestroy, self._stream)
        self.stream = int(self._stream)

        name = self._call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(errors="replace")
        major, minor = (
            self._call("cuDeviceGetAttribute", attribute, device)
            for attribute in (
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.description = f"{name}, compute capability {major}.{minor}, CUDA {self._call('cuDriverGetVersion')}"

    def allocate(self, size: int) -> int:
        """Device memory, aligned to at least 256 bytes."""
        pointer = self._call("cuMemAlloc", size)
        self._held.callback(self._driver.cuMemFree, pointer)
        return int(pointer)

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        pointer = self._call("cuMemHostAlloc", size, 0)
        self._held.callback(self._driver.cuMemFreeHost, pointer)
        return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(int(pointer))), np.uint8)

    def zero(self, address: int, size: int) -> None:
        self._call("cuMemsetD8Async", address, 0, size, self._stream)

    def upload(self, address: int, host_address: int, size: int) -> None:
        self._call("cuMemcpyHtoDAsync", address, host_address, size, self._stream)

    def download(self, address: int, host_address: int, size: int) -> None:
        self._call("cuMemcpyDtoHAsync", host_address, address, size, self._stream)

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def capture(self, enqueue: Callable[[], object]) -> Callable[[], object]:
        """Records what `enqueue` puts on the stream as a CUDA graph, and returns the call that launches it."""
        mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call("cuStreamBeginCapture", self._stream, mode)
        try:
            enqueue()
        except BaseException:
            self._driver.cuStreamEndCapture(self._stream)
            raise
        graph = self._call("cuStreamEndCapture", self._stream)
        self._held.callback(self._driver.cuGraphDestroy, graph)
        executable = self._call("cuGraphInstantiate", graph, 0)
        self._held.callback(self._driver.cuGraphExecDestroy, executable)
        return lambda: self._call("cuGraphLaunch", executable, self._stream)

    def close(self) -> None:
        self._held.close()

    def _call(self, name: str, *arguments: object) -> Any:
        status, *results = getattr(self._driver, name)(*arguments)
        if status == self._driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError("the GPU's memory is full")
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise EngineError(f"CUDA's {name} failed with {status.name}")
        return results[0] if results else None
