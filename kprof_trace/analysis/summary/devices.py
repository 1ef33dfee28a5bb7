"""How each device spent its time."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from kprof_trace.analysis import sharing
from kprof_trace.analysis.hints import NO_HINTS, Hints
from kprof_trace.analysis.index import CPU, Index, WorkKind
from kprof_trace.analysis.sharing import GpuWork
from kprof_trace.analysis.summary.question import Query, Question
from kprof_trace.knowledge import hardware
from kprof_trace.model import activity, intervals
from kprof_trace.model.columns import FOREVER, Ids, column, groups
from kprof_trace.model.kinds import Kind
from kprof_trace.model.timeline import Device, Rank
from kprof_trace.passes.enrich import lead_in
from kprof_trace.util.text import natural_order


@dataclass(frozen=True)
class DeviceRow:
    rank: int
    name: str
    model: str | None
    model_inferred: bool
    span_ns: int
    busy_ns: int
    idle_ns: int
    lead_in_ns: int  # in which it did work that was queued before the trace began, and is not in it
    shared_by: list[int] | None  # the ranks that take turns on it, whose work is all in this row
    compute_ns: int
    comm_ns: int
    overlap_ns: int
    peak_bytes_per_s: float | None
    peak_flops: float | None
    implausible: bool
    peak_precision: str | None  # of a known model's `peak_flops`: the precision with most FLOPs
    peaks_of: str | None  # the model that it was recognised as


@dataclass(frozen=True, eq=False)
class _Busy(intervals.Intervals):
    kind: Ids = column(np.uint8)

    def union(self, *kinds: WorkKind) -> int:
        chosen = np.isin(self.kind, kinds)
        return intervals.union_length(self.start[chosen], self.end[chosen])


@dataclass
class _Usage:
    busy: list[_Busy] = field(default_factory=list)
    work: list[GpuWork] = field(default_factory=list)  # while it may be shared
    lead_in_end: int = -FOREVER
    communicates: bool = False
    implausible: bool = False
    flops: Counter[str] = field(default_factory=Counter)  # by precision


class DeviceTimes(Question):
    def __init__(self, query: Query) -> None:
        self._rows: list[DeviceRow] = []
        self._maybe_shared: list[tuple[int, sharing.User, _Usage]] = []  # each with its row's index
        self._hints = NO_HINTS
        self._usage: dict[str, _Usage] = defaultdict(_Usage)  # of the current rank's devices

    def add(self, index: Index) -> None:
        self._hints = index.hints
        part, events = index.part, index.part.events
        held = lead_in.find(part).work
        for device, members in groups(index.work.device):
            work, usage = index.work.take(members), self._usage[index.device_names[device]]
            trusted = work.trusted
            usage.busy.append(_Busy.of(trusted.start, trusted.end, trusted.kind))
            usage.lead_in_end = int(work.start[np.isin(work.row, held)].max(initial=usage.lead_in_end))
            usage.communicates |= bool((work.kind == WorkKind.COMMUNICATION).any())
            if index.device_names[device] != CPU and not usage.communicates:
                usage.work.append(GpuWork.at(index, trusted.row))
            usage.implausible |= len(trusted) < len(work)
            for precision, own in groups(trusted.precision):
                usage.flops[part.pool.text(precision)] += int(np.maximum(trusted.flops[own], 0).sum(dtype=float))
        on_host = part.collectives.row[events.are(Kind.RANGE, part.collectives.row)]
        if len(on_host) and not part.uses_accelerator:
            ran = activity.communication(part, on_host)
            self._usage[CPU].busy.append(_Busy.of(ran.start, ran.end, WorkKind.COMMUNICATION))

    def finish_rank(self, rank: Rank) -> None:
        for name in sorted(self._usage, key=natural_order):
            usage = self._usage[name]
            if usage.work and not usage.communicates:
                self._maybe_shared.append(
                    (len(self._rows), sharing.User(rank, name, GpuWork.concat(usage.work)), usage)
                )
            self._rows.append(_row(rank, rank.device(name), usage, self._hints))
        self._usage.clear()

    @cached_property
    def rows(self) -> list[DeviceRow]:
        rows = dict(enumerate(self._rows))
        for members in sharing.by_gpu([user for _, user, _ in self._maybe_shared]):
            if len(members) > 1:
                places, users, usages = zip(*(self._maybe_shared[member] for member in members), strict=True)
                whole = _Usage(
                    [busy for own in usages for busy in own.busy], flops=sum((own.flops for own in usages), Counter())
                )
                whole.implausible = any(own.implausible for own in usages)
                row = _row(users[0].rank, users[0].rank.device(users[0].device), whole, self._hints)
                rows[places[0]] = replace(row, shared_by=[user.rank.number or 0 for user in users])
                for place in places[1:]:
                    del rows[place]
        return list(rows.values())


def _row(rank: Rank, device: Device, usage: _Usage, hints: Hints) -> DeviceRow:
    busy = _Busy.concat(usage.busy)
    span, busy_ns = int(busy.end.max() - busy.start.min()) if len(busy) else 0, busy.union(*WorkKind)
    compute, communication = busy.union(WorkKind.COMPUTE), busy.union(WorkKind.COMMUNICATION)
    before = busy.take(busy.start < usage.lead_in_end)
    lead_in_ns = usage.lead_in_end - int(before.start.min()) if len(before) else 0
    lead_in_ns -= intervals.union_length(before.start, np.minimum(before.end, usage.lead_in_end))
    gpu = hardware.gpu_of(device)
    by_use = (*(name for name, flops in usage.flops.most_common() if flops), "bf16", "fp16")
    precision = next((name for name in by_use if gpu and name in gpu.flops), None)
    return DeviceRow(
        rank=rank.number or 0,
        name=device.name,
        model=device.model or None,
        model_inferred=device.model_inferred,
        span_ns=span,
        busy_ns=busy_ns,
        idle_ns=span - busy_ns - lead_in_ns,
        lead_in_ns=lead_in_ns,
        shared_by=None,
        compute_ns=compute,
        comm_ns=communication,
        overlap_ns=compute + communication - busy.union(WorkKind.COMPUTE, WorkKind.COMMUNICATION),
        peak_bytes_per_s=hints.peak_bandwidth(device),
        peak_flops=hints.peak_flops(device, precision or ""),
        implausible=usage.implausible,
        peak_precision=None if device.peak_flops or hints.flops else precision,
        peaks_of=gpu.name if gpu else None,
    )
