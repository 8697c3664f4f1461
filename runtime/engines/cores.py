"""How many threads to use when the caller does not say."""

import math
import os
from contextlib import suppress
from pathlib import Path


def default_threads() -> int:
    """The physical cores that this process may use: more threads than that only wait for each other."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    cores = len(cpus)
    with suppress(OSError):
        cores = len(
            {Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in cpus}
        )
    with suppress(OSError, ValueError):  # a container's share, where there is one
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return max(1, cores)
