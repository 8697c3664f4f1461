"""How many threads to use when the caller does not say."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from foretree.runtime.system import cgroup_folders, mac_setting

QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])  # of cgroup v2 and v1


def default_threads() -> int:
    """The physical cores that this process may use: more threads than that only wait for each other."""
    if fast := mac_setting("hw.perflevel0.physicalcpu") or mac_setting("hw.physicalcpu"):  # not the efficiency cores
        return int(fast)
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    cores = len(cpus)
    with suppress(OSError):
        cores = len(
            {Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in cpus}
        )
    return max(1, min([cores, *_quotas()]))


def _quotas() -> Iterator[int]:
    """In cores: those of the process's control group, and of the groups above it."""
    for folder in cgroup_folders("cpu"):
        for names in QUOTA_FILES:
            with suppress(OSError, ValueError):  # v2 writes "max" for no limit, and v1 writes -1
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:
                    yield math.ceil(quota / period)
