"""Runs an encoder over a text, a sound or a picture's tile, and keeps its latest outputs."""

import bisect
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.bundle.constants import FRAME_BUCKETS
from foretree.runtime.bundle.manifest import EncoderSpec
from foretree.runtime.engines.base import Engine, allocate_for
from foretree.runtime.errors import EngineError
from foretree.runtime.request.source import EncoderInput

KEPT_BYTES = 64 << 20  # of outputs: a window for each of eight sequences of the largest Whisper, or 25 pictures


def frame_buckets(engine: Engine, spec: EncoderSpec) -> list[int]:
    """Only a text's length varies, and only stock operators pay for padding."""
    varies = engine.portable and spec.reads == "text"
    return [*(frames for frames in FRAME_BUCKETS if varies and frames < spec.frames), spec.frames]


class FrameTimer:
    """What a graph takes for each frame: at first by the engine's rates, and then as measured."""

    def __init__(self, engine: Engine, products: int) -> None:
        rates = engine.rates
        self._frames = 1.0
        self._seconds = products / (rates.float_products if engine.bundle.manifest.quant == "none" else rates.products)

    def seconds(self, frames: int) -> float:
        return frames * self._seconds / self._frames

    def run(self, graph: Callable[[], object], frames: int) -> None:
        start = time.perf_counter()
        graph()
        self._seconds, self._frames = self._seconds / 2 + time.perf_counter() - start, self._frames / 2 + frames


class Encoder:
    def __init__(self, engine: Engine, role: str, spec: EncoderSpec) -> None:
        name, self.frames, self._varies = f"{role}_encoder", spec.frames, spec.reads == "text"
        self._buckets = frame_buckets(engine, spec)
        self._buffers = allocate_for(engine, name, {"frames": spec.frames})
        self._runs = [engine.bind(name, {"frames": frames}, self._buffers) for frames in self._buckets]
        self._timer = FrameTimer(engine, spec.products)
        self._kept: dict[bytes, NDArray[np.float32]] = {}  # by digest, least recently used first

    def encode(self, given: EncoderInput) -> NDArray[np.float32]:
        """[frames, hidden size]"""
        kept = self._kept
        if (encoded := kept.pop(given.digest, None)) is None:
            encoded = self._run(given)
            while kept and encoded.nbytes + sum(own.nbytes for own in kept.values()) > KEPT_BYTES:
                del kept[next(iter(kept))]
        kept[given.digest] = encoded
        return encoded

    def seconds(self, given: EncoderInput, frames: int) -> float:
        """That `encode` would take."""
        return 0.0 if given.digest in self._kept else self._timer.seconds(frames)

    def clear(self) -> None:
        self._kept = {}

    def _run(self, given: EncoderInput) -> NDArray[np.float32]:
        values, buffers = given.read(), self._buffers
        frames = len(values) if self._varies else self.frames
        buffers["inputs"].host[: len(values) if self._varies else None] = values
        for name, count in ("live_inputs", len(values)), ("live", frames):
            if name in buffers:
                buffers[name].host[0] = count
        buffers["positions"].host[:] = np.arange(buffers["positions"].shape[0])
        self._timer.run(self._runs[bisect.bisect_left(self._buckets, frames)], frames)
        encoded: NDArray[np.float32] = buffers["encoded"].host[:frames].copy()
        if not np.isfinite(encoded).all():  # the cache would clamp them, and the text would quietly be wrong
            raise EngineError(
                "the encoder's output is NaN or infinite: its weights are damaged (see `foretree inspect --verify`), "
                "or it overflows its precision (export with --precision bf16 or fp32)"
            )
        return encoded
