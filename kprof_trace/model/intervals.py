"""Interval arithmetic on int64 nanoseconds."""

from __future__ import annotations

import numpy as np

from kprof_trace import _native
from kprof_trace.model.columns import FOREVER, Column


def joined(start: Column, end: Column) -> tuple[Column, Column]:
    """Return the intervals that are left once overlapping ones are made one."""
    order = _native.time_order(start, end)
    start, reach = start[order], np.maximum.accumulate(end[order])
    first = np.append(True, start[1:] >= reach[:-1])[: len(start)]
    return start[first], reach[np.roll(first, -1)]


def union_length(start: Column, end: Column) -> int:
    """Return the time that at least one interval covers."""
    start, end = joined(start, end)
    return int((end - start).sum())


def covered_until(start: Column, end: Column, times: Column) -> Column:
    """For each time, return how much before it at least one interval covers."""
    start, end = joined(start, end)
    last = np.searchsorted(start, times, "right") - 1
    return np.where(last < 0, 0, np.cumsum(end - start)[last] - np.maximum(end[last] - times, 0))


def around(group: Column, start: Column, end: Column, query_group: Column, time: Column) -> Column:
    """For each query, return the innermost interval of its group that holds its time, or -1."""
    return _native.innermost(_wide(group), start, end, _wide(query_group), time, time)


def parents(group: Column, start: Column, end: Column) -> Column:
    """For each interval, return the innermost other one of its group that holds it, or -1."""
    return _native.parents(_wide(group), start, end)


def latest(group: Column, time: Column, query_group: Column, query_time: Column) -> Column:
    """For each query, return the last row of its group at or before its time, or -1."""
    return around(group, time, np.full(len(time), FOREVER), query_group, query_time)


def earliest(group: Column, time: Column, query_group: Column, query_time: Column) -> Column:
    """For each query, return the first row of its group at or after its time, or -1."""
    found = latest(group[::-1], -time[::-1], query_group, -query_time)
    return np.where(found < 0, -1, len(time) - 1 - found)


def nearest(group: Column, time: Column, query_group: Column, query_time: Column) -> Column:
    """For each query, return the row of its group that is nearest in time, or -1."""
    before, after = (search(group, time, query_group, query_time) for search in (latest, earliest))
    closer = pick(time, after) - query_time < query_time - pick(time, before)
    return np.where((before < 0) | ((after >= 0) & closer), after, before)


def pick(values: Column, found: Column) -> Column:
    """Index `values` with the result of a search, keeping its -1s."""
    return np.append(values, -1)[found]


def _wide(group: Column) -> Column:
    return np.ascontiguousarray(group, np.int64)
