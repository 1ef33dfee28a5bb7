"""Sums the time, bytes and FLOPs of kernels, and compares that time with the minimum that the device's peaks allow."""

from __future__ import annotations

import operator
from functools import partial
from typing import NamedTuple

import numpy as np

from kprof_trace.analysis.index import Index, WorkKind, WorkRuns
from kprof_trace.model.columns import Amounts, Column, Ids, Mask, marked, number_by_first_use, reduce_by

_TOLERATED_EXCESS = 0.05  # as a share of the minimum time, because a call or two may find their data in a cache


class Sums(NamedTuple):
    """Totals over some kernel runs. One with an implausible duration adds only to the first three fields."""

    runs: int = 0
    implausible_runs: int = 0
    implausible_ns: int = 0
    total_ns: int = 0
    estimated_runs: int = 0
    # Each amount, with the runs and the time for which it is known.
    bytes: int = 0
    bytes_runs: int = 0
    bytes_ns: int = 0
    flops: int = 0
    flops_runs: int = 0
    flops_ns: int = 0
    useful_flops: int = 0
    flops_without_peak: int = 0
    # The time that can be compared with a peak, and the part of it for which both peaks are known.
    judged_ns: int = 0
    fully_judged_ns: int = 0
    # The minimum time at the peak rates: for the judged runs, for all known bytes, and for all known FLOPs.
    least_ns: float = 0
    least_bytes_ns: float = 0
    least_flops_ns: float = 0
    excess_ns: float = 0  # by how much single runs beat their minimum time

    def plus(self, other: Sums) -> Sums:
        return Sums(*map(operator.add, self, other))

    @property
    def known_bytes(self) -> int | None:
        return self.bytes if self.bytes_runs else None

    @property
    def known_flops(self) -> int | None:
        return self.flops if self.flops_runs else None

    @property
    def known_useful_flops(self) -> int | None:
        return self.useful_flops if self.flops_runs else None

    @property
    def bytes_per_s(self) -> float | None:
        return self.bytes / self.bytes_ns * 1e9 if self.bytes_ns else None

    @property
    def flops_per_s(self) -> float | None:
        return self.useful_flops / self.flops_ns * 1e9 if self.flops_ns else None

    @property
    def above_peak(self) -> bool:
        """Whether it ran faster than the peak allows. Then an estimate is wrong, or the data came from a cache."""
        limits = (
            (self.least_ns, self.judged_ns),
            (self.least_bytes_ns, self.bytes_ns),
            (self.least_flops_ns, self.flops_ns),
        )
        largest = max(least for least, _ in limits)
        return any(least > taken for least, taken in limits) or self.excess_ns > _TOLERATED_EXCESS * largest

    @property
    def percent_of_peak(self) -> float | None:
        return 100 * self.least_ns / self.judged_ns if self.judged_ns and not self.above_peak else None

    def share_of_time(self, nanoseconds: int) -> float | None:
        return nanoseconds / self.total_ns if self.total_ns else None


class Tally:
    """The `Sums` of named groups, over any number of parts. It makes no object for each group of each part."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self._cells: list[Column] = [np.zeros(0, np.int64) for _ in Sums._fields]

    def add(self, index: Index, work: WorkRuns, names: Ids, whole_calls: bool = False) -> Ids:
        """Add work, with the id of each run's group's name. Return the number of each run's group."""
        group, used = number_by_first_use(names)
        known, texts = self.numbers, map(index.part.pool.text, used.tolist())
        numbers = np.array([known.setdefault(name, len(known)) for name in texts], np.int64)
        if len(known) > len(self._cells[0]):
            self._cells = [np.append(cells, np.zeros(len(known), cells.dtype)) for cells in self._cells]
        for field, added in enumerate(_columns(index, work, group, len(used), whole_calls)):
            sums = self._cells[field][numbers] + added
            dtype = object if sums.dtype == np.int64 and sums.max(initial=0) >= 2**62 else sums.dtype
            self._cells[field] = self._cells[field].astype(dtype, copy=False)  # Python's integers cannot overflow
            self._cells[field][numbers] = sums
        return numbers[group]

    def sums(self) -> dict[str, Sums]:
        """The groups come in the order of their numbers."""
        return dict(zip(self.numbers, _rows(self._cells), strict=False))


def sums_by(index: Index, work: WorkRuns, group: Ids, count: int, whole_calls: bool = False) -> list[Sums]:
    """Return the sums of each of `count` groups.

    With `whole_calls`, an operator's memsets and copies add their time but no bytes, since its estimate covers those.
    """
    return _rows(_columns(index, work, group, count, whole_calls))


def _rows(columns: list[Column]) -> list[Sums]:
    return list(map(Sums._make, zip(*(cells.tolist() for cells in columns), strict=True)))


def _columns(index: Index, work: WorkRuns, group: Ids, count: int, whole_calls: bool) -> list[Column]:
    """Return each field of `Sums`, for every group."""
    trusted = ~work.implausible
    duration = np.where(trusted, work.duration, 0)
    size, flops = np.where(trusted, work.bytes, -1), np.where(trusted, work.flops, -1)
    if whole_calls and (copies := work.kind == WorkKind.COPY).any():
        assists = copies & trusted & _call_has(work, work.estimated & ~copies)
        size[assists] = 0
        flops[assists & _call_has(work, flops >= 0)] = 0
    useful = np.maximum(flops - work.masked_flops, 0)

    bandwidth, compute = _limits(index, work)
    least_bytes = np.where((size >= 0) & ~work.crosses_link, size / bandwidth, np.nan)
    least_flops = np.where(useful > 0, useful / compute, np.nan)
    # Without the limit on FLOPs, a matrix product cannot be judged.
    multiplies = (useful > 0) | (work.precision > 0)
    judged = ~np.isnan(np.where(multiplies, least_flops, least_bytes)) & (duration > 0)
    least = np.nan_to_num(np.fmax(least_bytes, least_flops))

    def exact_sums(amounts: Amounts | Mask) -> Column:
        """Sum by group. The upper and lower bits are summed apart, because a long run's FLOPs exceed 2^63."""
        amounts = np.maximum(amounts, 0).astype(np.int64, copy=False)
        if amounts.sum(dtype=float) < 2**52:
            return np.bincount(group, amounts, count).astype(np.int64)
        upper, lower = (reduce_by(np.add, group, bits, count).tolist() for bits in (amounts >> 31, amounts & 2**31 - 1))
        return np.array([(high << 31) + low for high, low in zip(upper, lower, strict=True)], object)

    counted = [np.ones(len(work), bool), ~trusted, work.duration - duration, duration, work.estimated & trusted]
    counted += [size, size >= 0, duration * (size >= 0), flops, flops >= 0, duration * (flops >= 0), useful]
    counted += [useful * np.isnan(least_flops), duration * judged, duration * (judged & ~np.isnan(least_bytes))]
    timed = (least * judged, least_bytes, least_flops, np.maximum(least - duration, 0))
    return [
        *map(exact_sums, counted),
        *(np.bincount(group, np.nan_to_num(times), count) for times in timed),
    ]


def _call_has(work: WorkRuns, chosen: Mask) -> Mask:
    """Mark the runs whose operator call also launched one of the chosen runs."""
    call = work.operator_call + 1
    return np.asarray(marked(call[chosen & (call > 0)], int(call.max(initial=0)) + 1)[call])


def _limits(index: Index, work: WorkRuns) -> tuple[Column, Column]:
    """Return the peak bytes and FLOPs per nanosecond of each run's device, or NaN."""
    devices = [index.rank.device(name) for name in index.device_names]
    bandwidth = np.array([index.hints.peak_bandwidth(device) for device in devices], float)[work.device]
    compute = np.full(len(work), np.nan)
    for number, device in enumerate(devices):
        own = work.device == number
        compute[own] = index.part.map_texts(work.precision[own], partial(index.hints.peak_flops, device), float)
    return bandwidth / 1e9, compute / 1e9
