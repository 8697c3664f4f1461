"""Whisper's log-mel spectrogram, for a recording of any length."""

import functools
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from foretree.runtime.bundle.speech import FFT_SIZE, HOP, SAMPLE_RATE

Samples = NDArray[np.float32]

EDGE = FFT_SIZE // 2  # samples that are mirrored at each end, so that a frame is centred on its time
LEAST_POWER = 1e-10
RANGE = 8  # powers of ten that are kept below the recording's peak
IN_MEMORY = 16 << 20  # bytes: about eight minutes
# Slaney's mel scale is linear up to a knee, and logarithmic above it.
KNEE_HERTZ, KNEE_MEL, MELS_PER_LOG = 1000, 15, 27 / np.log(6.4)
HANN = np.hanning(FFT_SIZE + 1)[:-1].astype(np.float32)


class Spectrogram:
    """Every frame is clamped by the peak of the whole recording, so all wait in a file until that is known."""

    def __init__(self, blocks: Iterable[Samples], bins: int, window: int, spool: IO[bytes]) -> None:
        self.samples = 0
        self.frames = 0  # at least a window's: a shorter recording is padded with silence
        self._bins, self._window, self._spool = bins, window, spool
        self._peak = np.float32(-np.inf)
        waiting = np.zeros(0, np.float32)
        for block in self._padded(blocks):
            waiting = np.concatenate([waiting, block])
            if len(waiting) >= FFT_SIZE:
                waiting = self._add(waiting if self.frames else np.pad(waiting, (EDGE, 0), "reflect"))
        self._add(np.pad(waiting, (0, EDGE), "reflect")[:-HOP])  # Whisper leaves out the last frame

    def window_at(self, frame: int) -> NDArray[np.float32]:
        """[window, bins]. Past the last frame it holds zeros, as Whisper saw in training."""
        window = np.zeros((self._window, self._bins), np.float32)
        self._spool.seek(frame * window[0].nbytes)
        stored = np.frombuffer(self._spool.read(window.nbytes), np.float32).reshape(-1, self._bins)
        window[: len(stored)] = (np.maximum(stored, self._peak - RANGE) + 4) / 4
        return window

    def _padded(self, blocks: Iterable[Samples]) -> Iterator[Samples]:
        for block in blocks:
            self.samples += len(block)
            yield block
        yield np.zeros(max(0, self._window * HOP - self.samples), np.float32)

    def _add(self, samples: Samples) -> Samples:
        """Stores the frames that these samples complete. Returns the samples from the next frame's first on."""
        if len(samples) < FFT_SIZE:
            return samples
        frames = _log_mel(samples, self._bins)
        self._spool.write(frames.tobytes())
        self._peak, self.frames = max(self._peak, frames.max()), self.frames + len(frames)
        return samples[len(frames) * HOP :]


@contextmanager
def spectrogram_of(blocks: Iterable[Samples], bins: int, window: int) -> Iterator[Spectrogram]:
    with tempfile.SpooledTemporaryFile(IN_MEMORY) as spool:
        yield Spectrogram(blocks, bins, window, spool)


def _log_mel(samples: Samples, bins: int) -> NDArray[np.float32]:
    """[frames, bins]"""
    spectrum = np.fft.rfft(sliding_window_view(samples, FFT_SIZE)[::HOP] * HANN)
    power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)
    # A matrix product would wake BLAS's threads, which then spin on the cores that the encoder needs.
    mel = np.stack([np.einsum("f,ft->t", weights, power[span]) for span, weights in _mel_filters(bins)])
    return np.log10(np.maximum(mel, LEAST_POWER)).T  # type: ignore[no-any-return]


@functools.cache
def _mel_filters(bins: int) -> list[tuple[slice, NDArray[np.float32]]]:
    """Triangles of equal area, evenly spaced in mels. Each is the frequencies that it spans, and their weights."""
    mels = np.linspace(0, KNEE_MEL + MELS_PER_LOG * np.log(SAMPLE_RATE / 2 / KNEE_HERTZ), bins + 2)
    corners = KNEE_HERTZ * np.where(mels < KNEE_MEL, mels / KNEE_MEL, np.exp((mels - KNEE_MEL) / MELS_PER_LOG))
    hertz, filters = np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE), []
    for low, middle, high in sliding_window_view(corners, 3):
        span = slice(*np.searchsorted(hertz, [low, high]))
        filters.append((span, np.interp(hertz[span], [low, middle, high], [0, 2 / (high - low), 0]).astype(np.float32)))
    return filters
