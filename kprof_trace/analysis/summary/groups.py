"""Work by its category, or by an owner such as its module. Work with none is a group too, so the groups add up."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.index import Index, WorkRuns
from kprof_trace.analysis.roofline import Sums, Tally
from kprof_trace.analysis.summary.question import Query, Question
from kprof_trace.model import paths
from kprof_trace.model.columns import Ids, exact_sum, marked, number_by_first_use
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.util.choices import By

_LEAST_KNOWN_SHARE = 0.5  # a group gets a rate only if its bytes or FLOPs are known for this share of its time


@dataclass(frozen=True)
class GroupRow:
    """All metrics but `self_ns` include the groups inside it. Bytes and FLOPs are summed where they are known."""

    name: str
    calls: int | None  # of the module or range, and otherwise of operators
    total_ns: int
    self_ns: int
    bytes: int | None
    flops: int | None
    percent_of_peak: float | None
    backward_ns: int
    share: float | None
    kernels: int
    useful_flops: int | None
    bytes_per_s: float | None
    flops_per_s: float | None
    bytes_known_share: float | None  # of its time
    flops_known_share: float | None
    above_peak: bool
    estimated: bool
    implausible: bool
    path: list[str]  # from the top of its tree. It is empty for work with no owner


@dataclass
class Coverage:
    """How much of the work has no owner, and why."""

    by: str
    is_recorded: bool = False  # whether the trace has what this grouping needs
    unowned_ns: int = 0
    without_launch_ns: int = 0
    replayed_ns: int = 0  # launched by a graph that no capture explains


def no_owner(by: By) -> str:
    return f"(no {'operator' if by is By.SHAPE else by})"


def unique_names(all_paths: Iterable[str], by: By) -> dict[str, str]:
    """Name each group by the last part of its path, or by the whole path if that part is ambiguous."""
    names = {path: paths.last(path) or no_owner(by) for path in all_paths}
    uses = Counter(names.values())
    return {path: name if uses[name] == 1 or not path else paths.display(path) for path, name in names.items()}


def owner_of(index: Index, by: By, work: WorkRuns) -> Ids:
    return work.name if by is By.KERNEL else index.call_site(by.value, work)


def operator_calls(work: WorkRuns) -> Ids:
    """Return the id of each run's operator call. A run that no operator launched gets an id of its own."""
    unused_ids = work.operator_call.max(initial=0) + 1 + np.arange(len(work))
    return np.where(work.operator_call >= 0, work.operator_call, unused_ids)


class Groups(Question):
    def __init__(self, query: Query) -> None:
        self._by, self._wanted = query.by or By.KERNEL, query.filter
        self._tally = Tally()
        self._backward_ns: Counter[str] = Counter()
        self._calls: Counter[str] = Counter()
        self._all_work_ns = 0
        self.coverage = Coverage(self._by.value)

    def add(self, index: Index) -> None:
        by, text = self._by, index.part.pool.text
        self._all_work_ns += exact_sum(index.work.trusted.duration)
        work = index.kernels_matching(self._wanted, also=by.value if by in (By.RANGE, By.SHAPE, By.CATEGORY) else None)
        owner = owner_of(index, by, work)
        number, owners = number_by_first_use(owner)
        self._tally.add(index, work, owner, whole_calls=by is not By.KERNEL)
        is_backward = index.call_site("backward", work) & ~work.implausible
        backward = np.bincount(number, work.duration * is_backward, len(owners))
        firsts = slice(None) if by is By.KERNEL else np.unique(operator_calls(work), return_index=True)[1]
        # In a tree, the calls are those of the module or range, and are counted below.
        calls = np.zeros(len(owners), int) if by.is_tree else np.bincount(number[firsts], minlength=len(owners))
        names = map(text, owners.tolist())
        for path, backward_ns, count in zip(names, backward.tolist(), calls.tolist(), strict=True):
            self._backward_ns[path] += round(backward_ns)
            self._calls[path] += count
        if by.is_tree:
            ran, times = np.unique(index.scopes(by.value)[1], return_counts=True)
            self._calls.update(dict(zip(map(text, ran.tolist()), times.tolist(), strict=True)))
        self._add_coverage(index, work.take(owner == 0).trusted)

    def rows(self) -> list[GroupRow]:
        """Return the longest first. In a tree each group is followed by those inside it."""
        totals: dict[str, Sums] = defaultdict(Sums)
        backward_ns: Counter[str] = Counter()
        own_sums = self._tally.sums()
        for path, own in own_sums.items():
            for above in self._lineage(path):
                totals[above] = totals[above].plus(own)
                backward_ns[above] += self._backward_ns[path]
        by = self._by
        names = unique_names(totals, by) if by.is_tree else {key: key or no_owner(by) for key in totals}
        in_order = sorted(totals, key=lambda path: [(-totals[one].total_ns, one) for one in self._lineage(path)[::-1]])
        return [
            self._row(path, names[path], totals[path], own_sums.get(path, Sums()), backward_ns[path])
            for path in in_order
        ]

    def _lineage(self, path: str) -> list[str]:
        return paths.with_ancestors(path) if path and self._by.is_tree else [path]

    def _add_coverage(self, index: Index, unowned: WorkRuns) -> None:
        events, launch, coverage = index.part.events, index.launch[unowned.row], self.coverage
        owner = owner_of(index, self._by, index.work)
        is_recorded = owner != index.work.operator if self._by is By.SHAPE else owner > 0
        coverage.is_recorded |= bool(is_recorded.any())
        coverage.unowned_ns += exact_sum(unowned.duration)
        lacks_launch = (launch < 0) & events.are(Kind.DEVICE_WORK, unowned.row)
        coverage.without_launch_ns += exact_sum(unowned.duration[lacks_launch])
        is_replayed = (launch >= 0) & events.have(Trait.STARTS_GRAPH, launch)
        is_explained = marked(index.part.replayed.row, len(events))[unowned.row]
        coverage.replayed_ns += exact_sum(unowned.duration[is_replayed & ~is_explained])

    def _row(self, path: str, name: str, sums: Sums, own: Sums, backward_ns: int) -> GroupRow:
        is_judged, has_bytes = (time >= _LEAST_KNOWN_SHARE * sums.total_ns for time in (sums.judged_ns, sums.bytes_ns))
        return GroupRow(
            name=name,
            calls=self._calls[path] or None,
            total_ns=sums.total_ns,
            self_ns=own.total_ns,
            bytes=sums.known_bytes,
            flops=sums.known_flops,
            percent_of_peak=sums.percent_of_peak if is_judged else None,
            backward_ns=backward_ns,
            share=sums.total_ns / self._all_work_ns if self._all_work_ns else None,
            kernels=sums.runs,
            useful_flops=sums.known_useful_flops,
            bytes_per_s=sums.bytes_per_s if has_bytes else None,
            flops_per_s=sums.flops_per_s if sums.flops_ns >= _LEAST_KNOWN_SHARE * sums.total_ns else None,
            bytes_known_share=sums.share_of_time(sums.bytes_ns),
            flops_known_share=sums.share_of_time(sums.flops_ns),
            above_peak=sums.above_peak,
            estimated=bool(sums.estimated_runs),
            implausible=bool(sums.implausible_runs),
            path=list(paths.split(path)) if self._by.is_tree or not path else [path],
        )
