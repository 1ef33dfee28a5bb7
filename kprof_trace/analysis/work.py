"""A part's kernels and copies, as every report counts them."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from kprof_trace.errors import TraceError
from kprof_trace.model import operators
from kprof_trace.model.columns import Column, Table
from kprof_trace.model.communication import is_communication
from kprof_trace.model.kinds import COUNTED_ELSEWHERE, ESTIMATED, IMPLAUSIBLE, Kind
from kprof_trace.model.launches import find_launches, issue_times, step_indices
from kprof_trace.model.part import Part

CPU = "CPU"
COMPUTE, COMMUNICATION, COPY = range(3)
KIND_NAMES = ("compute", "communication", "copy")


@dataclass(frozen=True, eq=False)
class Work(Table):
    row: Column
    call: Column  # the row that launched it; its own, on the CPU or where the launch is unknown
    start: Column
    end: Column
    kind: Column
    step: Column  # an index into the part's steps, or -1
    bytes: Column  # -1 where unknown
    flops: Column
    shared: Column  # its cost is counted on another kernel of its operator
    estimated: Column
    implausible: Column

    @property
    def duration(self) -> Column:
        return np.subtract(self.end, self.start)


def find_work(part: Part, communication: re.Pattern[str]) -> Work:
    rows = np.concatenate([part.rows(Kind.WORK), operators.cpu_kernels(part)])
    launches = find_launches(part)
    calls = np.arange(len(part.events))
    calls[launches.work] = launches.call
    kinds = part.kind[rows]
    kind = np.where(kinds & np.uint16(Kind.COPY | Kind.MEMSET), COPY, COMPUTE).astype(np.uint8)
    kind[(kinds == Kind.KERNEL) & is_communication(part, rows, communication)] = COMMUNICATION
    mark = part.arg(ESTIMATED, rows)
    return Work(
        rows,
        calls[rows],
        part.events.start[rows],
        part.events.end[rows],
        kind,
        step_indices(part.steps, issue_times(part, launches)[rows]),
        part.arg("bytes", rows).integers(),
        part.arg("flops", rows).integers(),
        mark.text_ids() == part.pool.find(COUNTED_ELSEWHERE),
        mark.present,
        part.arg(IMPLAUSIBLE, rows).present,
    )


def device_of(part: Part, rows: Column) -> tuple[list[str], Column]:
    """Return device names, and each row's index among them. The host's operators run on "CPU"."""
    names, of_track = part.device_numbers()
    index = names.index(CPU) if CPU in names else len(names)
    return [*names, CPU], np.where(of_track < 0, index, of_track)[part.events.track[rows]]


def exact_sum(amounts: Column) -> int:
    """Sum without overflow: a long run's FLOPs pass 2^63."""
    return (int((amounts >> 31).sum()) << 31) + int((amounts & (2**31 - 1)).sum())


def known_sum(amounts: Column) -> int | None:
    known = amounts[amounts >= 0]
    return exact_sum(known) if len(known) else None


def compile_filter(pattern: str | None) -> re.Pattern[str]:
    try:
        return re.compile(pattern or "")
    except re.error as error:
        raise TraceError(f"the filter {pattern!r} is no regular expression: {error}") from None
