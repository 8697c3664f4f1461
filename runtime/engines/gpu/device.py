"""What the GPU engines share: one arena of buffers, the copies around a run, and the thread that makes every call."""

import functools
import itertools
import math
import os
import weakref
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.bundle.bundle import Bundle
from foretree.runtime.engines.base import Binding, Buffer, Engine, Port, Rates
from foretree.runtime.engines.gpu.driver import Gpu
from foretree.runtime.errors import EngineError, ForetreeError

ALIGNMENT = 256  # TensorRT requires it of every tensor

T = TypeVar("T")


class DeviceThread:
    """A CUDA context is current for one thread, and ONNX Runtime keeps its CUDA graphs by thread too."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "foretree-gpu")
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._process

    def __call__(self, work: Callable[..., T], *arguments: Any) -> T:
        if self.is_inherited:
            raise EngineError(
                "a forked process cannot use its parent's GPU: start it with spawn, and load the model there"
            )
        future = self._pool.submit(work, *arguments)
        try:
            return future.result()
        finally:
            future.exception()  # even after Ctrl-C: the caller is about to reuse the buffers

    def end(self, last: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the interpreter is ending, and the driver frees everything
            self._pool.submit(last)
        self._pool.shutdown(wait=False)


class DeviceBuffer(Buffer):
    """`host` is pinned memory: a mirror of a shared buffer, or else room for one row of a matrix."""

    on_host = False

    def __init__(self, shape: list[int], dtype: str, shared: bool, gpu: Gpu, thread: DeviceThread) -> None:
        super().__init__(shape, dtype, shared)
        self.host_shape = shape if shared else shape[1:] if len(shape) == 2 else [0]
        self._gpu, self._thread = gpu, thread

    def fetch(self, row: int) -> NDArray[Any]:
        self._thread(self._copy, self._gpu.download, row * self.host.nbytes, self.host)
        return self.host

    def store(self, row: int, values: NDArray[Any]) -> None:
        self.host[:] = values
        self._thread(self._copy, self._gpu.upload, row * self.host.nbytes, self.host)

    def read(self, offset: int, into: NDArray[np.uint8]) -> None:
        self._thread(self._copy, self._gpu.download, offset, into)

    def write(self, offset: int, data: NDArray[np.uint8]) -> None:
        self._thread(self._copy, self._gpu.upload, offset, data)

    def zero(self) -> None:
        self._thread(self._gpu.zero, self.address, self.size)

    def is_finite(self, row: int, column: int) -> bool:
        value = self.host[:1]
        self._thread(self._copy, self._gpu.download, row * self.host.nbytes + column * value.nbytes, value)
        return math.isfinite(value[0])

    def _copy(self, copy: Callable[[int, int, int], None], offset: int, array: NDArray[Any]) -> None:
        copy(self.address + offset, array.ctypes.data, array.nbytes)
        self._gpu.wait()


class DeviceEngine(Engine):
    rates = Rates(bytes=500e9, products=10e12, float_products=10e12, layer_seconds=60e-6)

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self._thread = DeviceThread()
        self._buffers: list[DeviceBuffer] = []
        self.gpu = self._thread(Gpu)
        self.held: list[object] = []  # the library's objects, which must go before the memory that they use
        self._release = weakref.finalize(self, self._thread.end, functools.partial(_release, self.held, self.gpu))

    def allocate(self, shape: list[int], dtype: str, shared: bool) -> Buffer:
        self._buffers.append(DeviceBuffer(shape, dtype, shared, self.gpu, self._thread))
        return self._buffers[-1]

    def start(self) -> None:
        try:
            self._thread(self._start)
        except (ForetreeError, MemoryError):
            raise
        except Exception as error:  # the libraries' exceptions share no base class
            raise ForetreeError(f"the graphs do not load on the {self.gpu.description}: {error}") from error

    def close(self) -> None:
        if self._release.alive and not self._thread.is_inherited:
            self._thread(super().close)
            self._thread(_release, self.held, self.gpu)
            self._release()

    @abstractmethod
    def _launchers(self) -> dict[Binding, Callable[[], object]]:
        """For each binding, the call that puts its CUDA graph on the stream. It has run at least once."""

    def _start(self) -> None:
        buffers, gpu = self._buffers, self.gpu
        *offsets, size = _offsets([buffer.size for buffer in buffers])
        host_sizes = [math.prod(buffer.host_shape) * buffer.host_dtype.itemsize for buffer in buffers]
        *host_offsets, host_size = _offsets(host_sizes)
        arena, pinned = gpu.allocate(size), gpu.allocate_pinned(host_size)
        pinned[:] = 0
        for buffer, offset, start, count in zip(buffers, offsets, host_offsets, host_sizes, strict=True):
            buffer.address = arena + offset
            buffer.host = pinned[start : start + count].view(buffer.host_dtype).reshape(buffer.host_shape)
        gpu.zero(arena, size)  # zeros are valid inputs, for the runs that come before a capture
        gpu.wait()
        for binding, launch in self._launchers().items():
            copies = _copies(binding.inputs), _copies(binding.outputs)
            binding.run = functools.partial(self._thread, _run, gpu, launch, *copies)
        gpu.zero(arena, size)
        gpu.wait()


Copy = tuple[int, int, int]  # device address, host address, bytes


def _offsets(sizes: list[int]) -> list[int]:
    return [0, *itertools.accumulate(-(-size // ALIGNMENT) * ALIGNMENT for size in sizes)]


def _copies(ports: dict[str, Port]) -> list[Copy]:
    return [
        (buffer.address, buffer.host.ctypes.data, math.prod(shape) * buffer.host.itemsize)
        for buffer, shape, _ in ports.values()
        if buffer.shared
    ]


def _run(gpu: Gpu, launch: Callable[[], object], uploads: list[Copy], downloads: list[Copy]) -> None:
    for copy in uploads:
        gpu.upload(*copy)
    launch()
    for copy in downloads:
        gpu.download(*copy)
    gpu.wait()


def _release(held: list[object], gpu: Gpu) -> None:
    while held:
        held.pop()
    gpu.close()
