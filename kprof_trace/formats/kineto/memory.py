"""Reads allocations, and those that failed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kprof_trace.model.columns import NO_ROWS, Ids, Rows
from kprof_trace.model.memory import ALLOCATION, OUT_OF_MEMORY, Allocations, OutOfMemory
from kprof_trace.model.part import Part


def describe(part: Part, device_name: Callable[[str], str]) -> Part:
    """`device_name` maps a device's number to its name."""
    rows, failed = _instants(part, ALLOCATION), _instants(part, OUT_OF_MEMORY)
    if not len(rows) and not len(failed):
        return part
    device = _devices(part, rows, device_name)
    size, address, total, reserved = (
        part.arg(key, rows).integers(default)
        for key, default in (("Bytes", 0), ("Addr", -1), ("Total Allocated", -1), ("Total Reserved", -1))
    )
    allocations = Allocations.of(rows, device, size, address, total=total, reserved=np.where(device, reserved, -1))
    figures = (part.arg(key, failed).integers() for key in ("Bytes", "Total Allocated", "Total Reserved"))
    failures = OutOfMemory.of(failed, _devices(part, failed, device_name), *figures)
    return replace(part, allocations=allocations, out_of_memory=failures)


def _instants(part: Part, name: str) -> Rows:
    if (number := part.pool.find(name)) < 0:
        return NO_ROWS
    return part.in_time_order(np.flatnonzero((part.events.name == number) & part.events.instant))


def _devices(part: Part, rows: Rows, device_name: Callable[[str], str]) -> Ids:
    on_host = part.arg("Device Type", rows).integers(0) == 0
    numbers, index = np.unique(np.where(on_host, -1, part.arg("Device Id", rows).integers()), return_inverse=True)
    names = [0 if number < 0 else part.pool.intern(device_name(str(number))) for number in numbers.tolist()]
    return np.array(names, np.uint32)[index]
