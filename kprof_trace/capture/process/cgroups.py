"""The limits that this process's control groups put on it, under either version of cgroups."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class Quota(NamedTuple):
    cores: float
    statistics: Path  # the file that counts its throttling


def cpu_quota() -> Quota | None:
    found = []
    for folder in _folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                found += [Quota(quota / period, folder / "cpu.stat")] * (quota > 0)
    return min(found, default=None)


def memory_limit() -> int | None:
    """Return the limit in bytes, if it is below the machine's memory."""
    found = []
    for folder in _folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                found.append(int((folder / name).read_text()))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    return min((limit for limit in found if limit < installed), default=None)


def _folders(controller: str) -> Iterator[Path]:
    """Yield the folder of this process's group, and those above it. In a container only the top one may exist."""
    with contextlib.suppress(OSError):
        for line in os.fsdecode(Path("/proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = PurePosixPath(path.lstrip("/"))
                yield from (Path("/sys/fs/cgroup", controllers, group) for group in (own, *own.parents))
