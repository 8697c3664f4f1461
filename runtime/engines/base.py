"""The interface of an engine, and the buffers that graphs share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.bundle.bundle import Bundle
from foretree.runtime.bundle.constants import CACHE, UPDATED
from foretree.runtime.bundle.manifest import LOWERINGS, Tensor
from foretree.runtime.errors import EngineError
from foretree.runtime.interrupts import is_interrupt


class Rates(NamedTuple):
    """A first guess at a device's speed, which the timing of real passes soon replaces."""

    bytes: float  # a second
    products: float  # of quantized weights, a second
    float_products: float
    layer_seconds: float


class Buffer(ABC):
    """Zeroed memory at a fixed address, usable once its engine has started. A smaller bucket uses its leading rows."""

    host: NDArray[Any]  # where the host writes inputs and reads outputs; only for a `shared` buffer
    address: int  # for the graphs
    on_host: ClassVar[bool]  # if so, `host` is the buffer itself, shared or not

    def __init__(self, shape: list[int], dtype: str, shared: bool) -> None:
        self.shape, self.dtype, self.shared = shape, dtype, shared
        self.host_dtype = host_dtype(dtype)
        self.size = math.prod(shape) * self.host_dtype.itemsize

    @abstractmethod
    def fetch(self, row: int) -> NDArray[Any]:
        """One row of a matrix, valid until the next run or the next use of this buffer."""

    @abstractmethod
    def store(self, row: int, values: NDArray[Any]) -> None: ...

    @abstractmethod
    def read(self, offset: int, into: NDArray[np.uint8]) -> None: ...

    @abstractmethod
    def write(self, offset: int, data: NDArray[np.uint8]) -> None: ...

    @abstractmethod
    def zero(self) -> None: ...

    def release(self, offset: int, size: int) -> None:  # noqa: B027
        """These bytes will not be read before they are written again, so their memory may go."""

    @abstractmethod
    def is_finite(self, row: int, column: int) -> bool:
        """Whether a row of logits can be chosen from. Where reading it all would be slow, this column stands for it."""


Buffers = Mapping[str, Buffer]


class Port(NamedTuple):
    buffer: Buffer
    shape: list[int]
    offset: int = 0  # in bytes, into a buffer that is not shared

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset


@dataclass(eq=False)
class Binding:
    """A graph, bound at one size of each axis. Call it to run it."""

    graph: str
    sizes: Mapping[str, int]
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    run: Callable[[], object] | None = None

    def __call__(self) -> None:
        assert self.run is not None
        try:
            self.run()
        except Exception as error:  # the libraries' exceptions share no base class
            if is_interrupt(error):
                raise
            raise EngineError(f"the graph {self.graph} failed to run: {error}") from error


class Engine(ABC):
    """Used in this order: `allocate` and `bind` everything, `start`, call the bindings, `close`."""

    name: ClassVar[str]
    rates: Rates
    instruction_set: str | None = None  # of our kernels

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.portable = LOWERINGS[self.name] == "portable"
        self.lowering = bundle.manifest.lowerings[LOWERINGS[self.name]]
        self.graphs = self.lowering.graphs
        self.bindings: list[Binding] = []

    @abstractmethod
    def allocate(self, shape: list[int], dtype: str, shared: bool) -> Buffer: ...

    def bind(self, graph: str, sizes: Mapping[str, int], buffers: Buffers, sequence: int = 0) -> Binding:
        """A graph that writes one sequence's part of a cache is told which."""

        def port(name: str, tensor: Tensor) -> Port:
            buffer, shape = buffers[buffer_name(name)], shape_of(tensor, sizes)
            skipped = sequence * math.prod(shape) if name.startswith(CACHE) else 0
            if buffer.dtype != tensor.dtype or skipped + math.prod(shape) > math.prod(buffer.shape):
                raise self.bundle.damaged(f"its graphs disagree about {name}")
            return Port(buffer, shape, skipped * buffer.host_dtype.itemsize)

        inputs, outputs = (
            {name: port(name, tensor) for name, tensor in tensors.items()}
            for tensors in (self.graphs[graph].inputs, self.graphs[graph].outputs)
        )
        self.bindings.append(Binding(graph, sizes, inputs, outputs))
        return self.bindings[-1]

    @abstractmethod
    def start(self) -> None:
        """Makes every binding runnable."""

    def close(self) -> None:
        for binding in self.bindings:
            binding.run = None
        self.bindings.clear()


def host_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def shape_of(tensor: Tensor, sizes: Mapping[str, int]) -> list[int]:
    return [sizes[axis] if isinstance(axis, str) else axis for axis in tensor.shape]


def buffer_name(port: str) -> str:
    return port.removesuffix(UPDATED)


def allocate_for(
    engine: Engine, graph: str, sizes: Mapping[str, int], given: Buffers | None = None
) -> dict[str, Buffer]:
    """A buffer for each input and output of a graph, beyond those given."""
    buffers = dict(given or {})
    for port, tensor in (engine.graphs[graph].inputs | engine.graphs[graph].outputs).items():
        if (name := buffer_name(port)) not in buffers:
            stays_on_device = name == "logits" or name in engine.graphs[graph].caches
            buffers[name] = engine.allocate(shape_of(tensor, sizes), tensor.dtype, not stays_on_device)
    return buffers
