"""Host memory for weights and caches."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

HUGE_PAGE = 2 << 20
READ_PIECE = 32 << 20


def zeroed_bytes(size: int) -> NDArray[np.uint8]:
    """Aligned memory that costs nothing until it is touched. Large blocks get huge pages, which stream faster."""
    alignment = HUGE_PAGE if size >= HUGE_PAGE else mmap.PAGESIZE
    try:
        memory = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot reserve {size} bytes") from error
    if size >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # the kernel was built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(memory, np.uint8)
    start = -whole.ctypes.data % alignment
    return whole[start : start + size]


def read_file(path: Path, threads: int) -> NDArray[np.uint8]:
    """Read rather than mapped: a mapped file gets no huge pages, and crashes the process if it is replaced."""
    with path.open("rb") as file, ThreadPoolExecutor(min(threads, 4)) as pool:
        memory = zeroed_bytes(os.fstat(file.fileno()).st_size)

        def read_piece(start: int) -> None:
            end = min(start + READ_PIECE, len(memory))
            while start < end:
                if not (count := os.preadv(file.fileno(), [memory[start:end].data], start)):
                    raise OSError(f"{path} was cut short while it was read")
                start += count

        list(pool.map(read_piece, range(0, len(memory), READ_PIECE)))
    return memory
