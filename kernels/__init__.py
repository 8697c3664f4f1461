"""The CPU operators for ONNX Runtime: where their library is, and what it can run here."""

import ctypes
import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


@functools.cache
def library_path() -> Path | None:
    """The compiled operators, or None if this installation has none."""
    # An editable install keeps the library apart from the sources.
    for folder in __path__:
        if (path := Path(folder) / "libforetree_kernels.so").is_file():
            return path
    return None


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(library_path()))
    library.foretree_instruction_set.restype = ctypes.c_char_p
    library.foretree_share_workers.restype = ctypes.c_bool
    library.foretree_fill_noise.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_uint64, ctypes.c_uint64]
    library.foretree_fill_noise.restype = None
    return library


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this CPU can run, fastest first."""
    if library_path() is None:
        return ()
    names = map(_library().foretree_instruction_set, itertools.count())
    return tuple(name.decode() for name in itertools.takewhile(bool, names))


def fill_noise(output: NDArray[np.float32], seed: int, position: int) -> None:
    assert output.dtype == np.float32 and output.flags.c_contiguous
    _library().foretree_fill_noise(output.ctypes.data, output.size, seed, position)


@contextmanager
def shared_workers(threads: int) -> Iterator[None]:
    """Sessions opened in this block run their kernels on one set of threads, and so must take turns."""
    share = _library().foretree_share_workers
    if not share(threads):
        raise OSError(f"cannot start {threads} threads")
    try:
        yield
    finally:
        share(0)
