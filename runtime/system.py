"""What differs between operating systems. The branches for macOS have never run."""

import mmap
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform == "win32":
    LOCK_FILE, LOCK_POLL_SECONDS = ".lock.partial", 0.01  # a training's folder counts as empty with it

    @contextmanager
    def locked(folder: Path, wait: bool = False) -> Iterator[None]:
        """Raises BlockingIOError if another holds it. Windows removes the file when its process ends in any way."""
        while True:
            try:
                descriptor = os.open(folder / LOCK_FILE, os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
                break
            except FileExistsError as error:
                if not wait:
                    raise BlockingIOError(f"{folder} is locked") from error
                time.sleep(LOCK_POLL_SECONDS)
        try:
            yield
        finally:
            os.close(descriptor)

    def flush(path: Path) -> None:
        if not path.is_dir():  # a folder cannot be opened
            with path.open("rb+") as file:
                os.fsync(file.fileno())

    def private_memory(size: int) -> mmap.mmap:
        return mmap.mmap(-1, size)

    def stack_limit() -> int:
        return 2_000_000  # what python.exe gives each thread

    def around_fork(before: Callable[[], None], after: Callable[[bool], None]) -> None:
        """There is no fork."""

else:
    import fcntl
    import resource

    @contextmanager
    def _opened(path: Path) -> Iterator[int]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    @contextmanager
    def locked(folder: Path, wait: bool = False) -> Iterator[None]:
        """Raises BlockingIOError if another holds it."""
        with _opened(folder) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield

    def flush(path: Path) -> None:
        """Or a power cut could leave a new name over bytes that were never written."""
        with _opened(path) as descriptor:
            os.fsync(descriptor)

    def private_memory(size: int) -> mmap.mmap:
        """Zeroed, and not shared with a forked child."""
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def stack_limit() -> int:
        """Negative for none."""
        return resource.getrlimit(resource.RLIMIT_STACK)[0]

    def around_fork(before: Callable[[], None], after: Callable[[bool], None]) -> None:
        """`after` is told whether it runs in the child."""
        os.register_at_fork(before=before, after_in_parent=lambda: after(False), after_in_child=lambda: after(True))


def advise(memory: mmap.mmap, advice: str, *span: int) -> None:
    """`advice` is a name such as "MADV_HUGEPAGE". A system that does not know it goes without."""
    if hasattr(mmap, advice):
        with suppress(OSError):
            getattr(memory, "madvise")(getattr(mmap, advice), *span)  # noqa: B009


def mac_setting(name: str) -> str:
    """Empty on other systems, or if there is none of this name."""
    if platform.system() != "Darwin":
        return ""
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True, check=False).stdout.strip()


def cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            key, _, value = line.partition(":")
            if key.strip() in ("model name", "Model"):  # the latter names a Raspberry Pi
                return " ".join(value.split())
    return mac_setting("machdep.cpu.brand_string") or platform.processor() or platform.machine()
