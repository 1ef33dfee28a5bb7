"""Kernels and copies by name: their time, their rates, how near those come to the peak, and whose they are."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.index import Index, WorkKind
from kprof_trace.analysis.roofline import Sums, Tally
from kprof_trace.analysis.summary.question import Query, Question
from kprof_trace.knowledge.kernel_names import kernels_in
from kprof_trace.model import paths
from kprof_trace.model.columns import Ids, Times, distinct, exact_sum, group_ids, reduce_by, run_starts
from kprof_trace.model.part import Part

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


class _Owners:
    """Each kernel's time by one type of owner."""

    def __init__(self) -> None:
        self._times = Counter[tuple[int, str]]()

    def add(self, part: Part, kernel: Ids, owner: Ids, duration: Times) -> None:
        owned = np.flatnonzero(owner)
        pair, firsts = group_ids(kernel[owned], owner[owned])
        pairs = zip(kernel[owned[firsts]].tolist(), map(part.pool.text, owner[owned[firsts]].tolist()), strict=True)
        for key, time in zip(pairs, reduce_by(np.add, pair, duration[owned], len(firsts)).tolist(), strict=True):
            self._times[key] += time

    def by_kernel(self) -> dict[int, list[str]]:
        """Return each kernel's owners, with the largest first."""
        found = defaultdict(list)
        for kernel, name in sorted(self._times, key=lambda pair: (-self._times[pair], pair[1])):
            found[kernel].append(name)
        return found


class _Durations:
    """The duration of every run, grouped by kernel."""

    def __init__(self) -> None:
        self._parts: list[tuple[Ids, Ids, Times]] = []  # some kernels, each one's count of runs, and their durations

    def add(self, kernel: Ids, duration: Times) -> None:
        order = np.argsort(kernel, kind="stable")
        firsts = np.flatnonzero(run_starts(kernel[order]))
        self._parts.append((kernel[order[firsts]], np.diff(firsts, append=len(order)), duration[order]))

    def medians(self, kernel_count: int) -> list[int | None]:
        runs = np.zeros(kernel_count, np.int64)
        for kernels, counts, _ in self._parts:
            runs[kernels] += counts
        ends = np.cumsum(runs)
        joined, filled = np.empty(runs.sum(), np.int64), ends - runs
        for kernels, counts, duration in self._parts:
            joined[np.arange(len(duration)) + np.repeat(filled[kernels] - np.cumsum(counts) + counts, counts)] = (
                duration
            )
            filled[kernels] += counts
        return [round(float(np.median(own))) if len(own) else None for own in np.split(joined, ends[:-1])]


class Kernels(Question):
    def __init__(self, query: Query) -> None:
        self._wanted, self._tally = query.filter, Tally()
        self._owners = {grouping: _Owners() for grouping in _OWNERS}
        self._kinds: dict[WorkKind, set[int]] = defaultdict(set)
        self._durations = _Durations()
        self.names: set[str] = set()  # of all the kernels, whatever the filter
        self._all_work_ns = 0  # a share is of all the work, whatever the filter

    def add(self, index: Index) -> None:
        self.names |= kernels_in(index.part)
        self._all_work_ns += exact_sum(index.work.trusted.duration)
        work = index.kernels_matching(self._wanted)
        kernel, duration = self._tally.add(index, work, work.name), work.duration
        for kind in (WorkKind.COMMUNICATION, WorkKind.COPY):
            self._kinds[kind].update(distinct(kernel[work.kind == kind]))
        self._durations.add(kernel[~work.implausible], duration[~work.implausible])
        for grouping, owners in self._owners.items():
            owners.add(index.part, kernel, index.call_site(grouping, work), duration)

    def rows(self) -> list[KernelRow]:
        kinds = {kernel: kind for kind in sorted(self._kinds) for kernel in self._kinds[kind]}
        owners = {grouping: found.by_kernel() for grouping, found in self._owners.items()}
        medians, rows = self._durations.medians(len(self._tally.numbers)), []
        for kernel, (name, sums) in enumerate(self._tally.sums().items()):
            own = {grouping: found.get(kernel, []) for grouping, found in owners.items()}
            rows.append(_row(name, kinds.get(kernel, WorkKind.COMPUTE), sums, medians[kernel], own, self._all_work_ns))
        return sorted(rows, key=lambda row: (-row.total_ns, row.name))


def _row(
    name: str, kind: WorkKind, sums: Sums, median_ns: int | None, owners: dict[str, list[str]], all_work_ns: int
) -> KernelRow:
    main = {grouping: paths.last(names[0]) or None if names else None for grouping, names in owners.items()}
    share = sums.total_ns / all_work_ns if all_work_ns and median_ns is not None else None
    percent = sums.percent_of_peak
    can_be_judged = percent is not None and sums.fully_judged_ns == sums.judged_ns and kind == WorkKind.COMPUTE
    return KernelRow(
        name=name,
        kind=kind.name.lower(),
        calls=sums.runs,
        total_ns=sums.total_ns,
        typical_ns=median_ns,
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
        operator=main["operator"],
        module=main["module"],
        line=main["line"],
        modules=len(owners["module"]),
        operators=len(owners["operator"]),
    )
