"""The cross-attention cache: the keys and values of an encoder's output, written once and read by every row."""

import bisect

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.engines.base import Engine, allocate_for, shape_of
from foretree.runtime.execution.encoder import FrameTimer, frame_buckets

LENGTHS = "cross_lengths"


class CrossCache:
    """It is never swapped or copied. The encoder keeps its latest outputs, from which this is soon written again."""

    def __init__(self, engine: Engine, role: str, sequences: int) -> None:
        manifest, graph, name = engine.bundle.manifest, engine.graphs[role], f"{role}_cross"
        spec = manifest.target if role == "target" else manifest.draft
        if spec is None or spec.encoder is None:
            raise engine.bundle.damaged("its manifest describes no encoder")
        own = [LENGTHS, *(cache for cache, kind in graph.caches.items() if kind == "cross")]
        self.buffers = {
            port: engine.allocate(shape_of(tensor, {"sequences": sequences}), tensor.dtype, port == LENGTHS)
            for port in own
            for tensor in [graph.inputs[port]]
        }
        self._buckets = frame_buckets(engine, spec.encoder)
        self._inputs = allocate_for(engine, name, {"frames": self._buckets[-1]}, self.buffers)
        self._writes = [
            [engine.bind(name, {"frames": frames}, self._inputs, sequence) for frames in self._buckets]
            for sequence in range(sequences)
        ]
        products = 2 * spec.layers * spec.heads * spec.head_dim * self._inputs["encoded"].shape[1]
        self._timer = FrameTimer(engine, products)
        self._digests: list[bytes | None] = [None] * sequences

    def holds(self, sequence: int, digest: bytes) -> bool:
        return self._digests[sequence] == digest

    def seconds(self, frames: int) -> float:
        """That `write` would take."""
        return self._timer.seconds(frames)

    def write(self, sequence: int, digest: bytes, encoded: NDArray[np.float32]) -> None:
        frames, self._digests[sequence] = len(encoded), None  # true, wherever an interrupt strikes
        self._inputs["encoded"].host[:frames], self._inputs["live"].host[0] = encoded, frames
        self._timer.run(self._writes[sequence][bisect.bisect_left(self._buckets, frames)], frames)
        self.buffers[LENGTHS].host[sequence], self._digests[sequence] = frames, digest

    def clear(self) -> None:
        self._digests = [None] * len(self._digests)
