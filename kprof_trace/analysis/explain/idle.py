"""Splits each device's idle time at the return of the next launch, and says what the host was doing until then."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain.graph.causes import Cause, cause_of
from kprof_trace.analysis.explain.graph.dependencies import Dependencies
from kprof_trace.analysis.explain.graph.host import Spans
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.locations import NOWHERE, SourceLocation, location_at
from kprof_trace.analysis.index import CPU
from kprof_trace.model import intervals
from kprof_trace.model.columns import FOREVER, Ids, Rows, Times, column, groups, pick, reduce_by, run_ends, unique
from kprof_trace.model.kinds import Kind

LONGEST = 10  # gaps of each device
# What the host's share of a gap is split into. On a CPU, operators that compute are not idle time.
HOST_CAUSES = {
    Cause.INPUT: "input",
    Cause.RECOVERY: "sync",
    Cause.COMPILE: "compile",
    Cause.GC: "gc",
    Cause.ALLOCATOR: "allocator",
    Cause.DISPATCH: "dispatch",
    Cause.PYTHON: "python",
    Cause.EXCLUDED: "excluded",
    Cause.UNKNOWN: "unrecorded",
}
TITLES = (*HOST_CAUSES.values(), "queued", "unknown")
_COUNTED_AS = {
    Cause.LAUNCH: Cause.DISPATCH,
    Cause.COMPUTE: Cause.DISPATCH,
    Cause.COPY: Cause.RECOVERY,
    Cause.WAITING: Cause.RECOVERY,
}


@dataclass(frozen=True, eq=False)
class Gaps(intervals.Intervals):
    host: Times = column(np.int64)  # the time until the next kernel's launch returned, or -1 if it has no launch
    cause: Ids = column(np.int8)  # what took most of that time, as a position in HOST_CAUSES


@dataclass
class DeviceIdle:
    """One device's idle time in one part."""

    gaps: Gaps
    by_cause: Times  # the host's share, for each of HOST_CAUSES
    longest: list[tuple[int, str, SourceLocation]]  # an index into `gaps`, the kernel after it, and where the host was
    last_end: int


def of_devices(graph: PartGraph, last_ends: dict[str, int]) -> dict[str, DeviceIdle]:
    """`last_ends` says when each device's work in the rank's earlier parts ended."""
    index, events = graph.host.index, graph.host.part.events
    work = index.work.trusted
    rows, device = work.row, work.device
    if not index.part.uses_accelerator:
        communicating = graph.tasks.row[graph.tasks.device < 0]
        rows = np.append(rows, communicating)
        device = np.append(device, [index.device_names.index(CPU)] * len(communicating))
    found = {}
    for number, members in groups(device):
        name = index.device_names[int(number)]
        call = np.where(events.are(Kind.DEVICE_WORK, rows[members]), index.launch[rows[members]], rows[members])
        found[name] = _of_device(graph, rows[members], call, last_ends.get(name, FOREVER))
    return found


def _of_device(graph: PartGraph, rows: Rows, call: Rows, last_end: int) -> DeviceIdle:
    host, part, events = graph.host, graph.host.part, graph.host.part.events
    launched = np.where(call == rows, events.start[rows], np.where(call >= 0, events.end[call], FOREVER))
    order = np.lexsort((launched, events.start[rows]))  # in a tie, the kernel that was launched first ends the gap
    rows, call, launched = rows[order], call[order], launched[order]
    reach = np.maximum.accumulate(events.end[rows])
    before = np.append(last_end, reach[:-1] if last_end == FOREVER else np.maximum(reach[:-1], last_end))
    held = rows[np.isin(rows, graph.tasks.lead_in.work)]  # the device was busy until then, with work that we lack
    before = np.maximum(before, events.start[held].max(initial=-FOREVER))
    after_gap = np.flatnonzero(events.start[rows] > before)
    rows, call, start = rows[after_gap], call[after_gap], before[after_gap]
    end = events.start[rows]
    until = np.where(call >= 0, np.clip(launched[after_gap], start, end), start)
    thread = np.where(np.isin(call, host.rows), host.thread[call], host.main)

    shares = _time_by_cause(graph, thread, start, until)
    shares[-1] += until - start - shares.sum(0)  # the rest is unrecorded
    gaps = Gaps.of(start, end, np.where(call >= 0, until - start, -1), shares.argmax(0))
    longest = [
        (gap, part.name(rows[gap]), _location(graph, int(thread[gap]), int(start[gap]), int(until[gap])))
        for gap in np.argsort(start - end, kind="stable")[:LONGEST].tolist()
    ]
    return DeviceIdle(gaps, shares.sum(1), longest, int(reach[-1]))


def _time_by_cause(graph: PartGraph, thread: Ids, start: Times, end: Times) -> Times:
    """Split each gap by what its thread was doing. The gaps are sorted and disjoint, so one pass does all threads."""
    host, on_host = graph.host, graph.intervals
    start, end = (host.time(host.point(thread, side)) for side in (start, end))
    is_last = run_ends(host.thread_at(on_host.start))
    own_boundaries = unique(np.append(on_host.start, on_host.end[is_last]))
    on_main = own_boundaries[host.thread_at(own_boundaries) == host.main]
    shared_boundaries = unique(host.time(np.concatenate([on_main, *_recovery(graph)])))

    boundaries = unique(np.concatenate([host.time(own_boundaries), shared_boundaries, start, end]))
    gap = np.searchsorted(start, boundaries[:-1], "right") - 1
    segment = np.flatnonzero((gap >= 0) & (boundaries[:-1] < pick(end, gap)))
    gap, time, length = gap[segment], boundaries[segment], np.diff(boundaries)[segment]

    # The cause can change only at a shared boundary, or at one of the gap's own thread. Find the last of those.
    own = pick(own_boundaries, np.searchsorted(own_boundaries, host.point(thread[gap], time), "right") - 1)
    shared = np.searchsorted(shared_boundaries, time, "right") - 1
    since = np.maximum(
        np.where(host.thread_at(own) == thread[gap], host.time(own), -FOREVER),
        np.where(shared >= 0, pick(shared_boundaries, shared), -FOREVER),
    )
    cause = np.where(since > -FOREVER, _cause_at(graph, thread[gap], since), Cause.UNKNOWN)
    shares = np.zeros((len(HOST_CAUSES), len(start)), np.int64)
    for position, wanted in enumerate(list(HOST_CAUSES)[:-1]):
        shares[position] = reduce_by(np.add, gap, length * (cause == wanted), len(start))
    return shares


def _cause_at(graph: PartGraph, thread: Ids, time: Times) -> Ids:
    """Return what each thread was doing at each time. If it was waiting, return what the main thread was doing."""
    host, on_host, syncs, recovery = graph.host, graph.intervals, _syncs(graph), _recovery(graph)
    causes = np.where(on_host.own_cause == Cause.COMPILE, Cause.COMPILE, on_host.cause)

    def cause_on(threads: Ids | int) -> Ids:
        points = host.point(threads, time)
        position = np.searchsorted(on_host.start, points, "right") - 1
        return np.where(points < pick(on_host.end, position), np.append(causes, 0)[position], Cause.UNKNOWN)

    cause = cause_on(thread)
    cause = np.where(np.isin(cause, (Cause.WAITING, Cause.UNKNOWN)), cause_on(host.main), cause)
    in_call = intervals.covers(host.time(syncs.blocked_since), host.time(syncs.target) - 1, time)
    cause[(cause == Cause.WAITING) & ~in_call] = Cause.DISPATCH  # it waits for another thread, which is dispatching
    for old, new in _COUNTED_AS.items():
        cause[cause == old] = new
    is_recovering = intervals.covers(host.time(recovery[0]), host.time(recovery[1]) - 1, time)
    cause[is_recovering & np.isin(cause, (Cause.DISPATCH, Cause.PYTHON))] = Cause.RECOVERY
    return cause


def _syncs(graph: PartGraph) -> Dependencies:
    return graph.dependencies.take(graph.dependencies.blocks & (graph.dependencies.call >= 0))


def _recovery(graph: PartGraph) -> Spans:
    """Return when the host is catching up after each sync: until its next launch, or for as long as it waited."""
    host, syncs, end = graph.host, _syncs(graph), graph.host.part.events.end
    launches = np.append(np.sort(end[graph.tasks.call[graph.tasks.call >= 0]]), FOREVER)
    next_launch = launches[np.searchsorted(launches, end[syncs.call], "right")]
    until = np.minimum(next_launch, host.time(syncs.target) + syncs.target - syncs.blocked_since)
    return syncs.target, host.point(host.thread_at(syncs.target), until)


def _location(graph: PartGraph, thread: int, start: int, end: int) -> SourceLocation:
    """Return the source location of the host's longest interval in a gap."""
    host, on_host = graph.host, graph.intervals
    best = (0, thread, start, end)
    for number in {thread, host.main}:
        first, last = host.point(number, np.array([start, end])).tolist()
        first_row = max(int(np.searchsorted(on_host.start, first, "right")) - 1, 0)
        own = slice(first_row, int(np.searchsorted(on_host.start, last)))
        since, until = np.maximum(on_host.start[own], first), np.minimum(on_host.end[own], last)
        length = (until - since) * (cause_of(on_host.label[own]) != Cause.WAITING)
        if len(length):
            at = int(length.argmax())
            best = max(best, (int(length[at]), number, int(host.time(since[at])), int(host.time(until[at]))))
    if not best[0]:
        return NOWHERE
    found, (since, until) = location_at(host, *best[1:]), host.point(best[1], np.array([best[2:]]).T)
    return found._replace(line=found.line or host.samples.within((since, until)).line)


def titles(gaps: Gaps) -> Ids:
    """Return what most of each gap went to, as an index into TITLES."""
    is_queued = 2 * gaps.host < gaps.duration
    return np.where(gaps.host < 0, TITLES.index("unknown"), np.where(is_queued, TITLES.index("queued"), gaps.cause))
