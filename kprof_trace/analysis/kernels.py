"""Kernels and copies by name: their time, their rates, and how near those come to the peak."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from kprof_trace.analysis.devices import Peaks
from kprof_trace.analysis.index import Index, WorkKind, WorkRuns
from kprof_trace.model.columns import Amounts, Times, exact_sum, group_ids, groups
from kprof_trace.model.timeline import Device

_LONG_SHARE, _FAR_PERCENT = 0.05, 30


@dataclass(frozen=True)
class KernelRow:
    """`calls` counts every call. The other figures leave out those whose duration is implausible."""

    name: str
    kind: str
    calls: int
    total_ns: int
    typical_ns: int | None
    share: float | None
    bytes: int | None
    flops: int | None
    bytes_per_s: float | None
    flops_per_s: float | None
    percent_of_peak: float | None
    far_from_peak: bool
    estimated: bool
    implausible: bool
    known_bytes: int | None
    known_flops: int | None
    implausible_ns: int


@dataclass
class _Amount:
    """Bytes or FLOPs, over the calls for which they are known."""

    total: int = 0
    time: int = 0
    calls: int = 0
    ideal_time: float | None = 0.0  # at the devices' peaks, while all of those are known

    def add(self, amounts: Amounts, durations: Times, peak: float | None) -> None:
        known = amounts >= 0
        if known.any():
            total = exact_sum(amounts[known])
            self.total, self.time = self.total + total, self.time + exact_sum(durations[known])
            self.calls += int(known.sum())
            self.ideal_time = self.ideal_time + total / peak * 1e9 if peak and self.ideal_time is not None else None

    @property
    def known(self) -> int | None:
        return self.total if self.calls else None

    @property
    def rate(self) -> float | None:
        return self.total / self.time * 1e9 if self.time else None

    @property
    def percent(self) -> float | None:
        return 100 * self.ideal_time / self.time if self.time and self.ideal_time is not None else None


@dataclass
class _Kernel:
    kind: WorkKind = WorkKind.COMPUTE
    calls: int = 0
    durations: list[Times] = field(default_factory=list)
    bytes: _Amount = field(default_factory=_Amount)
    flops: _Amount = field(default_factory=_Amount)
    calls_costed_elsewhere: int = 0
    estimated: bool = False
    implausible_ns: int = 0

    def add(self, work: WorkRuns, device: Device) -> None:
        trusted = work.trusted
        self.kind = max(self.kind, WorkKind(work.kind.max()))
        self.calls += len(work)
        self.durations.append(trusted.duration)
        self.bytes.add(trusted.bytes, trusted.duration, device.peak_bytes_per_s)
        self.flops.add(trusted.flops, trusted.duration, device.peak_flops)
        self.calls_costed_elsewhere += int(trusted.cost_elsewhere.sum())
        self.estimated |= bool(trusted.estimated.any())
        if trusted is not work:
            self.implausible_ns += exact_sum(work.duration[work.implausible])

    def complete(self, amount: _Amount) -> int | None:
        """With some calls unknown there is no total, though the known ones still give a rate."""
        return amount.known if amount.calls + self.calls_costed_elsewhere >= self.calls else None


class Kernels:
    def __init__(self, wanted: re.Pattern[str], peaks: Peaks) -> None:
        self._wanted, self._peaks = wanted, peaks
        self._kernels: dict[str, _Kernel] = defaultdict(_Kernel)
        self._all_work_ns = 0  # a share is of all the work, whatever the filter

    def add(self, index: Index) -> None:
        self._all_work_ns += exact_sum(index.work.trusted.duration)
        work = index.work_matching(self._wanted)
        devices = [self._peaks.fill(index.rank.device(name)) for name in index.device_names]
        for _, members in groups(group_ids(work.device, work.name)[0]):
            calls = work.take(members)
            self._kernels[index.part.pool.text(calls.name[0])].add(calls, devices[calls.device[0]])

    def rows(self) -> list[KernelRow]:
        rows = [_row(name, kernel, self._all_work_ns) for name, kernel in self._kernels.items()]
        return sorted(rows, key=lambda row: (-row.total_ns, row.name))


def _row(name: str, kernel: _Kernel, all_work_ns: int) -> KernelRow:
    durations = np.concatenate(kernel.durations)
    total = exact_sum(durations)
    share = total / all_work_ns if all_work_ns and len(durations) else None
    # A kernel is as near its limit as it is to the nearer one. Without the FLOP limit, a GEMM cannot be judged.
    percents = [amount.percent for amount in (kernel.bytes, kernel.flops) if amount.total]
    percent = None if not percents or percents[-1] is None else max(filter(None, percents), default=None)
    can_be_judged = percent is not None and None not in percents and kernel.kind == WorkKind.COMPUTE
    return KernelRow(
        name=name,
        kind=kernel.kind.name.lower(),
        calls=kernel.calls,
        total_ns=total,
        typical_ns=round(float(np.median(durations))) if len(durations) else None,
        share=share,
        bytes=kernel.complete(kernel.bytes),
        flops=kernel.complete(kernel.flops),
        bytes_per_s=kernel.bytes.rate,
        flops_per_s=kernel.flops.rate,
        percent_of_peak=percent,
        far_from_peak=can_be_judged and (share or 0) >= _LONG_SHARE and (percent or 0) < _FAR_PERCENT,
        estimated=kernel.estimated and bool(kernel.bytes.calls or kernel.flops.calls),
        implausible=len(durations) < kernel.calls,
        known_bytes=kernel.bytes.known,
        known_flops=kernel.flops.known,
        implausible_ns=kernel.implausible_ns,
    )
