"""Host memory for weights and caches."""

import errno
import io
import itertools
import logging
import mmap
import os
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.system import advise, free_memory, private_memory

HUGE_PAGE = 2 << 20
READ_PIECE = 32 << 20
LARGE_TABLE = 64 << 20
WEIGHTS_SHARE = 0.9  # of the free memory; caches and buffers need the rest

logger = logging.getLogger("foretree")


class Pages:
    """Aligned, zeroed memory that costs nothing until it is touched. A large block gets huge pages, for speed."""

    def __init__(self, size: int) -> None:
        alignment = HUGE_PAGE if size >= HUGE_PAGE else mmap.PAGESIZE
        try:
            self._map = private_memory(size + alignment)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot reserve {size} bytes") from error
        if size >= HUGE_PAGE:
            advise(self._map, "MADV_HUGEPAGE")
        whole = np.frombuffer(self._map, np.uint8)
        self._start = -whole.ctypes.data % alignment
        self.bytes = whole[self._start : self._start + size]

    def release(self, start: int, end: int) -> None:
        """Gives the whole pages between these offsets back to the system. They may then read as zeros."""
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            advise(self._map, "MADV_NOHUGEPAGE")  # or Linux would fill the gap again, to make one
            advise(self._map, "MADV_DONTNEED", self._start + start, end - start)


def zeroed_bytes(size: int) -> NDArray[np.uint8]:
    return Pages(size).bytes


def load_weights(
    path: Path, spans: Collection[range], tables: Collection[range], threads: int
) -> dict[range, NDArray[np.uint8]]:
    """These spans of a file. Those in `tables` are mapped, and all are if the others would not fit in memory.

    Reading is otherwise better: a mapped file gets no huge pages, and crashes the process if it is overwritten.
    """
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if any(span.stop > size for span in spans):
            raise ValueError(f"{path.name} is too short")
        needed, free = sum(len(span) for span in spans if span not in tables), max(free_memory(), 0)
        if needed > WEIGHTS_SHARE * free:
            message = "%s needs %.0f MB and %.0f MB are free, so it is mapped: passes may wait for the disk"
            logger.warning(message, path, needed / 1e6, free / 1e6)
            tables = spans
        loaded: dict[range, NDArray[np.uint8]] = {}
        mapped = _map(file) if tables else None
        for is_table, group in itertools.groupby(sorted(spans, key=lambda span: span.start), tables.__contains__):
            run = list(group)
            start, stop = run[0].start, max(span.stop for span in run)
            memory = mapped[start:] if is_table and mapped is not None else _read(file, range(start, stop), threads)
            loaded |= {span: memory[span.start - start : span.stop - start] for span in run}
    return loaded


def _map(file: io.FileIO) -> NDArray[np.uint8]:
    try:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        raise MemoryError(f"cannot map {file.name}") from error


def _read(file: io.FileIO, span: range, threads: int) -> NDArray[np.uint8]:
    with ThreadPoolExecutor(min(threads, 4)) as pool:
        memory, turn = zeroed_bytes(len(span)), threading.Lock()

        def read_at(start: int, into: memoryview) -> int:
            if hasattr(os, "preadv"):
                return os.preadv(file.fileno(), [into], start)
            with turn:
                file.seek(start)
                return file.readinto(into)

        def read_piece(start: int) -> None:
            end = min(start + READ_PIECE, len(memory))
            while start < end:
                if not (count := read_at(span.start + start, memory[start:end].data)):
                    raise OSError(f"{file.name} was cut short while it was read")
                start += count

        list(pool.map(read_piece, range(0, len(memory), READ_PIECE)))
    return memory
