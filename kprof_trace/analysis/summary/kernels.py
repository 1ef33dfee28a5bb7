"""Kernels and copies by name: their time, their rates, how near those come to the peak, and whose they are."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from kprof_trace.analysis.index import Index, WorkKind
from kprof_trace.analysis.roofline import Sums, sums_by
from kprof_trace.analysis.summary.question import Query, Question
from kprof_trace.knowledge.kernel_names import kernels_in
from kprof_trace.model import paths
from kprof_trace.model.columns import Times, exact_sum, group_ids, groups, number_by_first_use, reduce_by

_LONG_SHARE, _FAR_PERCENT = 0.05, 30  # a kernel with this share of the time is flagged below this percent of the peak
_OWNERS = ("operator", "module", "line")


@dataclass(frozen=True)
class KernelRow:
    """`calls` counts every call. The other metrics leave out those whose duration is implausible."""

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
    useful_flops: int | None
    above_peak: bool
    # For each type of owner, the one with most of the kernel's time.
    operator: str | None
    module: str | None
    line: str | None
    operators: int  # how many different ones launch it
    modules: int


@dataclass
class _Kernel:
    kind: WorkKind = WorkKind.COMPUTE
    durations: list[Times] = field(default_factory=list)
    sums: Sums = field(default_factory=Sums)
    owners: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def main_owner(self, grouping: str) -> str | None:
        times = self.owners[grouping]
        return paths.last(min(times, key=lambda name: (-times[name], name), default="")) or None


class Kernels(Question):
    def __init__(self, query: Query) -> None:
        self._wanted = query.filter
        self._kernels: dict[str, _Kernel] = defaultdict(_Kernel)
        self.names: set[str] = set()  # of all the kernels, whatever the filter
        self._all_work_ns = 0  # a share is of all the work, whatever the filter

    def add(self, index: Index) -> None:
        self.names |= kernels_in(index.part)
        self._all_work_ns += exact_sum(index.work.trusted.duration)
        work, text = index.kernels_matching(self._wanted), index.part.pool.text
        number, names = number_by_first_use(work.name)
        kernels, duration = [self._kernels[text(name)] for name in names.tolist()], work.duration
        sums = sums_by(index, work, number, len(names))
        for place, members in groups(number):
            kernel = kernels[place]
            kernel.kind = max(kernel.kind, WorkKind(work.kind[members].max()))
            kernel.durations.append(duration[members[~work.implausible[members]]])
            kernel.sums = kernel.sums.plus(sums[place])
        for grouping in _OWNERS:
            owner = index.call_site(grouping, work)
            owned = np.flatnonzero(owner)
            pair, firsts = group_ids(number[owned], owner[owned])
            times = reduce_by(np.add, pair, duration[owned], len(firsts)).tolist()
            for first, time in zip(owned[firsts].tolist(), times, strict=True):
                kernels[number[first]].owners[grouping][text(owner[first])] += time

    def rows(self) -> list[KernelRow]:
        rows = [_row(name, kernel, self._all_work_ns) for name, kernel in self._kernels.items()]
        return sorted(rows, key=lambda row: (-row.total_ns, row.name))


def _row(name: str, kernel: _Kernel, all_work_ns: int) -> KernelRow:
    durations, sums = np.concatenate(kernel.durations), kernel.sums
    share = sums.total_ns / all_work_ns if all_work_ns and len(durations) else None
    percent = sums.percent_of_peak
    can_be_judged = percent is not None and sums.fully_judged_ns == sums.judged_ns and kernel.kind == WorkKind.COMPUTE
    return KernelRow(
        name=name,
        kind=kernel.kind.name.lower(),
        calls=sums.runs,
        total_ns=sums.total_ns,
        typical_ns=round(float(np.median(durations))) if len(durations) else None,
        share=share,
        # With some calls unknown there is no total, though the known ones still give a rate.
        bytes=sums.bytes if sums.bytes_runs == sums.runs else None,
        flops=sums.flops if sums.flops_runs == sums.runs else None,
        bytes_per_s=sums.bytes_per_s,
        flops_per_s=sums.flops_per_s,
        percent_of_peak=percent,
        far_from_peak=can_be_judged and (share or 0) >= _LONG_SHARE and (percent or 0) < _FAR_PERCENT,
        estimated=bool(sums.estimated_runs and (sums.bytes_runs or sums.flops_runs)),
        implausible=bool(sums.implausible_runs),
        known_bytes=sums.known_bytes,
        known_flops=sums.known_flops,
        implausible_ns=sums.implausible_ns,
        useful_flops=sums.known_useful_flops,
        above_peak=sums.above_peak,
        operator=kernel.main_owner("operator"),
        module=kernel.main_owner("module"),
        line=kernel.main_owner("line"),
        modules=len(kernel.owners["module"]),
        operators=len(kernel.owners["operator"]),
    )
