"""The table of the ranges that libraries for parallel training open."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kprof_trace.model.columns import Content, Rows, Table, column


@dataclass(frozen=True, eq=False)
class ParallelRanges(Table):
    row: Rows = column(np.int32, content=Content.EVENTS)
