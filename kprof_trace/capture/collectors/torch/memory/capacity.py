"""How much memory a device has, and how much of it torch's tensors could take."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from kprof_trace.capture.process import cgroups

Capacity = tuple[int, int, int]  # the device's number in the journal, its size, and what is usable


def of_host(in_tensors: int) -> Iterator[Capacity]:
    page = os.sysconf("SC_PAGESIZE")
    size = cgroups.memory_limit() or os.sysconf("SC_PHYS_PAGES") * page
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * page if sys.platform == "linux" else 0
    yield 0, size, size - max(resident - in_tensors, 0)


def of_gpus() -> Iterator[Capacity]:
    """A GPU on which the job has nothing is not asked, since that would start a context there."""
    if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
        return
    for index in range(torch.cuda.device_count()):
        if reserved := torch.cuda.memory_reserved(index):
            free, size = torch.cuda.mem_get_info(index)
            yield index + 1, size, min(reserved + free, int(size * torch.cuda.get_per_process_memory_fraction(index)))
