"""Sums work's time, bytes and FLOPs, and sets them against the least time that its device could have needed."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from kprof_trace.analysis.index import Index, WorkKind, WorkRuns
from kprof_trace.knowledge import hardware
from kprof_trace.model.columns import Amounts, Column, Ids, Mask, marked, reduce_by
from kprof_trace.model.timeline import Device

_TOLERATED_EXCESS = 0.05  # of the least time: a call or two may find their data in a cache


@dataclass(frozen=True)
class Peaks:
    """The user's figures. A device's own come before them, and those of its model after."""

    bytes_per_s: float | None = None
    flops: float | None = None

    def bandwidth(self, device: Device) -> float | None:
        gpu = hardware.gpu_of(device)
        return _first_usable(device.peak_bytes_per_s, self.bytes_per_s, gpu.bandwidth * 1e9 if gpu else None)

    def compute(self, device: Device, precision: str) -> float | None:
        gpu = hardware.gpu_of(device)
        return _first_usable(device.peak_flops, self.flops, gpu.flops.get(precision) if gpu else None)


def _first_usable(*peaks: float | None) -> float | None:
    """A peak below one a second is no real device's, and dividing by it can overflow."""
    return next((peak for peak in peaks if peak is not None and peak >= 1), None)


class Sums(NamedTuple):
    """Of some work. A run whose duration is implausible adds only to `runs` and the two fields named after that."""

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
    # The time that can be set against a peak, and that for which both limits are known.
    judged_ns: int = 0
    fully_judged_ns: int = 0
    # The least time: for what is judged, for all known bytes, and for all known FLOPs.
    least_ns: float = 0
    least_bytes_ns: float = 0
    least_flops_ns: float = 0
    excess_ns: float = 0  # by how much single runs beat their least time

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
        """Then an estimate is wrong, or the data came from a cache, and no rate says how good the kernel is."""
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


def sums_by(
    index: Index, work: WorkRuns, group: Ids, count: int, peaks: Peaks, whole_calls: bool = False
) -> list[Sums]:
    """With `whole_calls`, an operator's memsets and copies add to its time, and its estimate stands for their bytes."""
    trusted = ~work.implausible
    duration = np.where(trusted, work.duration, 0)
    size, flops = np.where(trusted, work.bytes, -1), np.where(trusted, work.flops, -1)
    assists = _assisting(work) & trusted if whole_calls else np.zeros(len(work), bool)
    size = np.where(assists, 0, size)
    flops = np.where(assists & _call_has(work, flops >= 0), 0, flops) if assists.any() else flops
    useful = np.maximum(flops - work.masked_flops, 0)

    bandwidth, compute = _limits(index, work, peaks)
    least_bytes = np.where((size >= 0) & ~work.crosses_link, size / bandwidth, np.nan)
    least_flops = np.where(useful > 0, useful / compute, np.nan)
    # Without the limit on FLOPs, a matrix product cannot be judged.
    multiplies = (useful > 0) | (work.precision > 0)
    judged = ~np.isnan(np.where(multiplies, least_flops, least_bytes)) & (duration > 0)
    least = np.nan_to_num(np.fmax(least_bytes, least_flops))

    def whole(amounts: Amounts | Mask) -> list[int]:
        """The upper and lower bits are summed apart, because a long run's FLOPs pass 2^63."""
        amounts = np.maximum(amounts, 0).astype(np.int64, copy=False)
        if amounts.sum(dtype=float) < 2**52:
            return list(np.bincount(group, amounts, count).astype(np.int64).tolist())
        upper, lower = (reduce_by(np.add, group, bits, count).tolist() for bits in (amounts >> 31, amounts & 2**31 - 1))
        return [(high << 31) + low for high, low in zip(upper, lower, strict=True)]

    counted = [np.ones(len(work), bool), ~trusted, work.duration - duration, duration, work.estimated & trusted]
    counted += [size, size >= 0, duration * (size >= 0), flops, flops >= 0, duration * (flops >= 0), useful]
    counted += [useful * np.isnan(least_flops), duration * judged, duration * (judged & ~np.isnan(least_bytes))]
    timed = (least * judged, least_bytes, least_flops, np.maximum(least - duration, 0))
    columns = [*map(whole, counted), *(np.bincount(group, np.nan_to_num(times), count).tolist() for times in timed)]
    return list(map(Sums._make, zip(*columns, strict=True)))


def _assisting(work: WorkRuns) -> Mask:
    copies: Mask = work.kind == WorkKind.COPY
    return copies & _call_has(work, work.estimated & ~copies)


def _call_has(work: WorkRuns, chosen: Mask) -> Mask:
    call = work.operator_call + 1
    return np.asarray(marked(call[chosen & (call > 0)], int(call.max(initial=0)) + 1)[call])


def _limits(index: Index, work: WorkRuns, peaks: Peaks) -> tuple[Column, Column]:
    """Return the bytes and the FLOPs a nanosecond that each run's device can do, or NaN."""
    devices = [index.rank.device(name) for name in index.device_names]
    bandwidth = np.array([peaks.bandwidth(device) for device in devices], float)[work.device]
    compute = np.full(len(work), np.nan)
    for number, device in enumerate(devices):
        own = work.device == number
        compute[own] = index.part.map_texts(work.precision[own], partial(peaks.compute, device), float)
    return bandwidth / 1e9, compute / 1e9
