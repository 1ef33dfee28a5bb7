"""Reads the labels of libraries for parallel training."""

from __future__ import annotations

from kprof_trace.model.columns import Rows
from kprof_trace.model.parallel import ParallelRanges
from kprof_trace.model.part import Part


def ranges_among(part: Part, on_host: Rows) -> ParallelRanges:
    return ParallelRanges.of()
