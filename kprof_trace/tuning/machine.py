"""What this machine, or its container, leaves for a job."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

from kprof_trace.capture.process import cgroups

_CGROUP = Path("/sys/fs/cgroup")


def cores() -> int:
    count = len(os.sched_getaffinity(0))
    return min(count, math.ceil(quota.cores)) if (quota := cgroups.cpu_quota()) else count


def free_memory() -> int:
    free = kilobytes(Path("/proc/meminfo"), "MemAvailable") * 1024
    with contextlib.suppress(OSError, ValueError, KeyError):
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    return free


def kilobytes(path: Path, *names: str) -> int:
    """Return the sum of some figures of a file in /proc, or 0 if its process has ended."""
    with contextlib.suppress(OSError):
        lines = (line.partition(":") for line in path.read_text(errors="replace").splitlines())
        return sum(int(figure.split()[0]) for name, _, figure in lines if name in names)
    return 0
