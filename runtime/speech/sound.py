"""What `transcribe` takes as sound, checked and turned into blocks of mono samples at 16 kHz."""

import io
import os
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.bundle.speech import SAMPLE_RATE
from foretree.runtime.checks import path_of
from foretree.runtime.errors import ForetreeError, brief
from foretree.runtime.speech.spectrogram import Samples

Audio = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | NDArray[Any]

BLOCK = 5 * SAMPLE_RATE  # samples whose spectrum stays in the CPU's cache
LOUDEST = 100  # full scale is 1. Mixes overshoot that a little, and integers that were never scaled by far
MAX_PIPED_BYTES = 4 << 30
COPY_BYTES = 1 << 20


def read_sound(audio: object, max_seconds: float) -> Generator[Samples, None, None]:
    name = str(path_of("audio", audio)) if isinstance(audio, str | os.PathLike) else "the audio"
    count = 0
    with closing(_blocks_of(audio, name) if isinstance(audio, np.ndarray) else _decoded(audio, name)) as blocks:
        for block in blocks:
            if not np.isfinite(peak := np.abs(block).max(initial=0)):
                raise ForetreeError(f"{name} has samples that are NaN or infinite")
            if peak > LOUDEST:
                raise ForetreeError(f"{name} has samples as large as {peak:g}: scale them to between -1 and 1")
            if (count := count + len(block)) > max_seconds * SAMPLE_RATE:
                raise ForetreeError(f"{name} is longer than the limit of {max_seconds:g} seconds")
            yield block
    if not count:
        raise ForetreeError(f"{name} is empty")


def missing_extra(error: ModuleNotFoundError) -> ForetreeError:
    return ForetreeError(
        f"transcribing needs {error.name}: install foretree with its audio extra, as in `pip install '.[audio]'`"
    )


def _blocks_of(samples: NDArray[Any], name: str) -> Generator[Samples, None, None]:
    if samples.ndim != 1:
        raise ForetreeError(f"{name} must be one channel of samples at 16 kHz, not an array of shape {samples.shape}")
    if samples.dtype.kind != "f" and samples.dtype != np.int16:
        raise ForetreeError(f"{name} must be an array of floats or of int16, not of {samples.dtype}")
    scale = np.float32(1 if samples.dtype.kind == "f" else 2**-15)
    for start in range(0, len(samples), BLOCK):
        with np.errstate(over="ignore"):
            block = samples[start : start + BLOCK].astype(np.float32)
        yield block * scale


def _decoded(audio: object, name: str) -> Generator[Samples, None, None]:
    try:
        from foretree.runtime.speech.containers import decode
    except ModuleNotFoundError as error:
        raise missing_extra(error) from error
    try:
        with _seekable(audio, name) as file:
            yield from decode(file, name, BLOCK)
    except OSError as error:
        raise ForetreeError(f"cannot read {name}: {error.strerror or error}") from error


@contextmanager
def _seekable(audio: object, name: str) -> Iterator[IO[bytes]]:
    """One of Python's own files, at its start. FFmpeg would swallow a Ctrl-C that strikes in any other's `read`."""
    with ExitStack() as stack:
        if isinstance(audio, bytes | bytearray | memoryview):
            yield io.BytesIO(bytes(audio))
            return
        if isinstance(audio, str | os.PathLike):
            audio = stack.enter_context(path_of("audio", audio).open("rb"))
        if not hasattr(audio, "read") or isinstance(audio, io.TextIOBase) or getattr(audio, "closed", False):
            raise ForetreeError(
                f"audio must be a path, bytes, a file that is open in binary mode or a NumPy array, not {brief(audio)}"
            )
        if isinstance(audio, io.BufferedReader | io.BytesIO) and audio.seekable() and not audio.tell():
            yield audio
            return
        copy = stack.enter_context(tempfile.TemporaryFile())
        while part := audio.read(COPY_BYTES):
            if not isinstance(part, bytes):
                raise ForetreeError("audio must be a file that is open in binary mode")
            if copy.tell() + len(part) > MAX_PIPED_BYTES:
                raise ForetreeError(f"{name} has more than the limit of {MAX_PIPED_BYTES} bytes for a stream")
            copy.write(part)
        copy.seek(0)
        yield copy
