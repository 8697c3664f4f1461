"""Host memory for weights and caches."""

import mmap
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.system import advise, private_memory

HUGE_PAGE = 2 << 20
READ_PIECE = 32 << 20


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


def read_file(path: Path, threads: int) -> NDArray[np.uint8]:
    """Read rather than mapped: a mapped file gets no huge pages, and crashes the process if it is replaced."""
    with path.open("rb", buffering=0) as file, ThreadPoolExecutor(min(threads, 4)) as pool:
        memory, turn = zeroed_bytes(os.fstat(file.fileno()).st_size), threading.Lock()

        def read_at(start: int, into: memoryview) -> int:
            if hasattr(os, "preadv"):
                return os.preadv(file.fileno(), [into], start)
            with turn:
                file.seek(start)
                return file.readinto(into)

        def read_piece(start: int) -> None:
            end = min(start + READ_PIECE, len(memory))
            while start < end:
                if not (count := read_at(start, memory[start:end].data)):
                    raise OSError(f"{path} was cut short while it was read")
                start += count

        list(pool.map(read_piece, range(0, len(memory), READ_PIECE)))
    return memory
