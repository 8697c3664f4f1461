"""The kernels' library: where it is, what it can run here, and the kernels that are called outside a graph."""

import array
import ctypes
import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_double, c_float, c_int, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]

SIGNATURES: dict[str, list[Any]] = {  # the result, then the arguments
    "instruction_set": [c_char_p, c_int],
    "start_workers": [c_void_p, c_int],
    "release_workers": [None, c_void_p],
    "share_workers": [None, c_void_p],
    "fill_noise": [None, c_void_p, c_int, c_uint64, c_uint64],
    "sample": [c_int, c_void_p, c_void_p, c_int, c_double, c_int, c_double, c_double],
    "penalize": [c_bool, c_void_p, c_int, c_void_p, c_void_p, c_int, c_float, c_float, c_float],
    "log_sum_exp": [c_float, c_void_p, c_int],
    "likeliest": [None, c_void_p, c_int, c_int, c_void_p],
    "suffix_new": [c_void_p],
    "suffix_delete": [None, c_void_p],
    "suffix_extend": [c_bool, c_void_p, c_void_p, c_int],
    "suffix_ending": [c_uint64, c_void_p],
    "suffix_advance": [c_uint64, c_void_p, c_int, c_int, c_int],
    "suffix_continuations": [c_int, c_void_p, c_int, c_int, c_int, c_void_p, c_void_p],
}


@functools.cache
def library_path() -> Path | None:
    """The compiled operators, or None if this installation has none."""
    # An editable install keeps the library apart from the sources.
    paths = (Path(folder) / f"libforetree_kernels.{suffix}" for folder in __path__ for suffix in ("so", "dll"))
    return next(filter(Path.is_file, paths), None)


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(library_path()))
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(library, f"foretree_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def _address(values: NDArray[Any], dtype: type, size: int) -> int:
    assert values.dtype == dtype and values.flags.c_contiguous and values.size == size
    return values.ctypes.data


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this CPU can run, fastest first."""
    if library_path() is None:
        return ()
    names = map(_library().foretree_instruction_set, itertools.count())
    return tuple(name.decode() for name in itertools.takewhile(bool, names))


def fill_noise(output: NDArray[np.float32], seed: int, position: int) -> None:
    _library().foretree_fill_noise(_address(output, np.float32, output.size), output.size, seed, position)


# runtime/sampling/reference.py defines the next four.
def sample(logits: Logits, noise: Logits | None, temperature: float, top_k: int, top_p: float, min_p: float) -> int:
    size = logits.size
    assert noise is not None or temperature == 0
    rows = _address(logits, np.float32, size), None if noise is None else _address(noise, np.float32, size)
    return int(_library().foretree_sample(*rows, size, temperature, min(top_k, size), top_p, min_p))


def penalize(
    logits: Logits,
    tokens: NDArray[np.int32],
    counts: NDArray[np.int32],
    repetition: float,
    frequency: float,
    presence: float,
) -> None:
    lists = (_address(each, np.int32, tokens.size) for each in (tokens, counts))
    row = _address(logits, np.float32, logits.size), logits.size
    if not _library().foretree_penalize(*row, *lists, tokens.size, repetition, frequency, presence):
        raise IndexError("a penalized token is not in the vocabulary")


def log_sum_exp(logits: Logits) -> float:
    return float(_library().foretree_log_sum_exp(_address(logits, np.float32, logits.size), logits.size))


def likeliest(logits: Logits, count: int) -> list[int]:
    tokens = np.empty(min(count, logits.size), np.int32)
    _library().foretree_likeliest(
        _address(logits, np.float32, logits.size), logits.size, tokens.size, tokens.ctypes.data
    )
    return tokens.tolist()


class SuffixIndex:
    """A match is its length times 2^32, plus its state. runtime/drafters/lookup/automaton.py defines the methods."""

    def __init__(self) -> None:
        self._library = _library()
        self._handle = self._library.foretree_suffix_new()
        if not self._handle:
            raise MemoryError("cannot make a suffix index")
        weakref.finalize(self, self._library.foretree_suffix_delete, self._handle).atexit = False

    def extend(self, tokens: Iterable[int]) -> int:
        """Returns their count."""
        given = array.array("i", tokens)
        if not self._library.foretree_suffix_extend(self._handle, *given.buffer_info()):
            raise MemoryError("cannot extend a suffix index")
        return len(given)

    def ending(self) -> int:
        return self._library.foretree_suffix_ending(self._handle)  # type: ignore[no-any-return]

    def advance(self, state: int, length: int, token: int) -> int:
        return self._library.foretree_suffix_advance(self._handle, state, length, token)  # type: ignore[no-any-return]

    def continuations(self, state: int, length: int, most: int) -> list[tuple[int, float]]:
        tokens, shares = (c_int * most)(), (c_double * most)()
        count = self._library.foretree_suffix_continuations(self._handle, state, length, most, tokens, shares)
        return list(zip(tokens[:count], shares[:count], strict=True))


class Workers:
    """One set of threads for the kernels. They stop once this is gone and their last session has closed."""

    def __init__(self, threads: int) -> None:
        self._handle = _library().foretree_start_workers(threads)
        if not self._handle:
            raise OSError(f"cannot start {threads} threads")
        weakref.finalize(self, _library().foretree_release_workers, self._handle).atexit = False

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Sessions opened in this block run their kernels on these threads, and so must take turns."""
        try:
            _library().foretree_share_workers(self._handle)
            yield
        finally:
            _library().foretree_share_workers(None)
