"""What differs between operating systems. The branches for macOS have never run."""

import math
import mmap
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
MEMORY_INFO = Path("/proc/meminfo")
MEMORY_FILES = (  # a limit, its use, and what begins the names in memory.stat: two of cgroup v2, and one of v1
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)

if sys.platform == "win32":
    import ctypes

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

    def free_memory() -> float:
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which begins with its size
        return int(status[2]) if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else math.inf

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

    def free_memory() -> float:
        """The bytes that this process could take without swapping. Cached files count as free."""
        if percent := mac_setting("kern.memorystatus_level"):
            return int(mac_setting("hw.memsize")) * int(percent) / 100
        return min(_linux_free_memory(), default=math.inf)

    def stack_limit() -> int:
        """Negative for none."""
        return resource.getrlimit(resource.RLIMIT_STACK)[0]

    def around_fork(before: Callable[[], None], after: Callable[[bool], None]) -> None:
        """`after` is told whether it runs in the child."""
        os.register_at_fork(before=before, after_in_parent=lambda: after(False), after_in_child=lambda: after(True))


def cgroup_folders(controller: str) -> Iterator[Path]:
    """Of the process's control group and those above it. A container has its own at the top of the mount."""
    yield from (CGROUPS, CGROUPS / controller)
    with suppress(OSError, ValueError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = PurePosixPath(path.lstrip("/"))
                for mount in {controllers, controllers and controller}:
                    yield from (CGROUPS / mount / folder for folder in (group, *group.parents))


def _linux_free_memory() -> Iterator[int]:
    """That of the machine, and that under each limit."""

    def figures(path: Path) -> dict[str, int]:
        return {name: int(figure) for name, figure, *_ in map(str.split, path.read_text().splitlines())}

    with suppress(OSError, ValueError, KeyError):
        yield figures(MEMORY_INFO)["MemAvailable:"] << 10
    for folder in cgroup_folders("memory"):
        for limit, use, prefix in MEMORY_FILES:
            with suppress(OSError, ValueError):  # v2 writes "max" for no limit
                free = int((folder / limit).read_text()) - int((folder / use).read_text())
                stat = figures(folder / "memory.stat")
                yield free + sum(stat.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))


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
