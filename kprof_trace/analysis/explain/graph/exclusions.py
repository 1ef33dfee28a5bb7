"""Finds the host's time that is not the job's steady work: start-up, the profiler's stalls, and an idle server."""

from __future__ import annotations

import numpy as np

from kprof_trace.analysis.explain.graph import captures, causes
from kprof_trace.analysis.explain.graph.host import HostThreads, Spans, joined
from kprof_trace.analysis.explain.graph.survey import Recurrence
from kprof_trace.analysis.explain.graph.tasks import Tasks
from kprof_trace.knowledge import blocking, compiler, runtimes
from kprof_trace.knowledge.blocking import Waits
from kprof_trace.model import intervals, recorder_spans
from kprof_trace.model.columns import (
    NO_ROWS,
    Mask,
    Rows,
    group_ids,
    groups,
    pick,
    reduce_by,
    run_ends,
    run_starts,
    spread,
)
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.passes.enrich.compilations import compile_ids

_HOLDS_SHARE = 0.8  # of an overhead record, that a call must contain to have been held up by it
_SLOW_CALL_NS, _TIMES_SLOWER = 1_000_000, 10
_MIN_IDLE_NS, _MIN_UNNAMED_IDLE_NS = 1_000_000, 10_000_000
_COLD_SHARE = 0.9
_MIN_ARRIVALS = 4
# The standard deviation over the mean, of the times between requests. That of random arrivals is 1.
_IRREGULAR = 0.25


def find(host: HostThreads, tasks: Tasks, blocked: Spans) -> dict[str, Spans]:
    """Return the excluded spans by name. Where they overlap, the later name holds."""
    events, survey, flushes = host.part.events, host.survey, host.flushes
    start_up = np.flatnonzero(events.have(Trait.START_UP) & (survey.start_up is not Recurrence.CONTINUAL))
    stalls = np.setdiff1d(np.flatnonzero(events.have(Trait.PROFILER_STALL)), flushes)
    first, last = host.extents
    warmed_up = np.clip(host.point(host.thread_at(first), survey.warm_up_end), first, last)
    dying = np.clip(host.point(host.thread_at(first), survey.steady_end), first, last)
    slow_calls = _slow_first_calls(host, tasks, blocked)
    return {
        causes.NO_REQUESTS: joined(_named_idle(host, tasks), _unnamed_idle(host, tasks)),
        causes.FATAL_STEP: (dying, last),
        causes.CAPTURE: captures.find(host, tasks) if survey.captures_settle else (first[:0], last[:0]),
        causes.COMPILATION: host.spans(_warm_up_compilations(host)),
        causes.START_UP: joined(_on_threads(host, start_up), host.spans(slow_calls), _cold_start(host, slow_calls)),
        causes.PROFILER_STALL: _on_threads(host, stalls),
        causes.LEAD_IN: host.spans(tasks.lead_in.calls),
        causes.FIRST_STEPS: (first, warmed_up),
        causes.GPU_UNSEEN: _gpu_unseen(host),
        causes.FLUSH: (host.point(host.main, events.start[flushes]), host.point(host.main, events.end[flushes])),
    }


def _gpu_unseen(host: HostThreads) -> Spans:
    """Return those spans on every thread. With no GPU work at all, the trace is judged as one without a GPU."""
    events, (first, last) = host.part.events, host.extents
    rows = NO_ROWS if host.survey.lacks_gpu else recorder_spans.rows(host.part, recorder_spans.GPU_UNSEEN)
    start, end = (
        np.clip(host.point(host.thread_at(first), times[rows, None]), first, last).ravel()
        for times in (events.start, events.end)
    )
    return start, end


def _on_threads(host: HostThreads, rows: Rows) -> Spans:
    """Return the spans of these slices. One that has no thread, as in Kineto, is put in the call that it held up."""
    part, events = host.part, host.part.events
    has_thread = part.map_tracks(lambda track: track.thread is not None, bool)[events.track[rows]]
    own, rows = rows[has_thread], rows[~has_thread]
    calls = host.of_kinds(Kind.OPERATOR | Kind.RUNTIME) if len(rows) else rows
    margin = (events.duration[rows] * (1 - _HOLDS_SHARE) / 2).astype(np.int64)
    inner = events.start[rows] + margin, events.end[rows] - margin
    call = pick(calls, intervals.holding(0 * calls, events.start[calls], events.end[calls], 0 * rows, *inner))
    rows, call = rows[call >= 0], call[call >= 0]
    start, end = (
        np.clip(host.point(host.thread[call], side[rows]), *host.spans(call)) for side in (events.start, events.end)
    )
    # The profiler's own thread may work beside a long operator, whose inner calls then go on.
    inner_calls = np.sort(host.spans(calls)[0])
    is_silent = np.searchsorted(inner_calls, end) - np.searchsorted(inner_calls, start, "right") <= 1
    return joined(host.spans(own), (start[is_silent], end[is_silent]))


def _warm_up_compilations(host: HostThreads) -> Rows:
    """A function's first compilation is warm-up, and so are recompiles that soon end by themselves."""
    part, recurrence = host.part, host.survey.compilation
    rows = part.outermost(part.having(Trait.COMPILING, host.rows))
    if recurrence is Recurrence.EARLY or not len(rows):
        return rows
    is_first = np.array([not compiler.version_of(one) for one in compile_ids(part, rows)])
    is_first &= part.field(Field.RECOMPILE_REASON, rows).text_ids() <= 0
    if recurrence is Recurrence.CONTINUAL:  # new functions keep coming, or the trace does not say which are new
        is_first &= (part.events.step[rows] <= 0) & host.is_first_part
    return rows.compress(is_first)


def _slow_first_calls(host: HostThreads, tasks: Tasks, blocked: Spans) -> Rows:
    """Return the runtime calls that were slow only the first time: at all, or for the kernel that they launch.

    The runtime starts lazily, and loads each kernel's code at its first launch (CUDA's guide, "Lazy Loading"). Older
    versions of CUPTI have no record of that.
    """
    part, events = host.part, host.part.events
    calls = part.in_time_order(host.of_kinds(Kind.RUNTIME))
    own_ns = events.duration[calls] - intervals.time_covered(*blocked, *host.spans(calls))
    if own_ns.max(initial=0) < _SLOW_CALL_NS:
        return calls[:0]
    kernel = spread(
        tasks.call[tasks.is_launched], events.name[tasks.row[tasks.is_launched]].astype(np.int64), len(events)
    )
    group, firsts = group_ids(events.name[calls], kernel[calls])
    is_first = np.zeros(len(calls), bool)
    is_first[firsts] = True
    later_ns = reduce_by(np.maximum, group, own_ns * ~is_first, len(firsts), 0)[group]
    is_slow = is_first & (own_ns >= np.maximum(_SLOW_CALL_NS, _TIMES_SLOWER * later_ns))
    cannot_wait = part.map_names(calls, _cannot_wait, bool) & ~events.have(Trait.STARTS_GRAPH, calls)
    is_slow &= cannot_wait
    if part.steps:  # what comes first in a later step is that step's own doing, such as a checkpoint's buffer
        is_slow &= (kernel[calls] >= 0) | (events.start[calls] < part.steps[0].end) & host.is_first_part
    steps = np.unique(events.step[calls[is_slow]])
    if not is_slow.any() or (len(steps) >= 3 and 2 * steps[-1] >= len(part.steps)):
        return calls[:0]
    if not part.steps and own_ns[is_slow].sum() > own_ns[~is_slow].sum():
        # The trace is mostly start-up, in which libraries make other slow calls too, as to allocate a workspace.
        for _, members in groups(events.name[calls]):
            least = max(_SLOW_CALL_NS, _TIMES_SLOWER**2 * np.median(own_ns[members]))
            is_slow[members] |= cannot_wait[members] & (own_ns[members] >= least)
    return calls.compress(is_slow)


def _cold_start(host: HostThreads, slow_calls: Rows) -> Spans:
    """Where no steps show a warm-up, return the time from the beginning that slow first calls all but fill.

    What lies between those calls, such as building the model and growing the allocator's cache, is start-up too.
    """
    first, last = host.extents
    start, end = intervals.joined(host.part.events.start[slow_calls], host.part.events.end[slow_calls])
    follows_closely = end - start > start - np.append(host.begin, end[:-1])
    is_filled = follows_closely & (np.cumsum(end - start) > _COLD_SHARE * (end - host.begin))
    if host.part.steps or not host.is_first_part or not is_filled.any():
        return first[:0], last[:0]
    return first, np.clip(host.point(host.thread_at(first), end[is_filled][-1]), first, last)


def _cannot_wait(call: str) -> bool:
    """Whether a GPU's runtime call waits for nothing. cudaFree can wait, but is often used to start the runtime."""
    is_of_gpu = runtimes.is_cuda_or_hip_call(call) or bool(runtimes.traits_of(call))
    may_wait = blocking.what_it_waits_for(call) is not Waits.NOTHING or blocking.copies(call)
    return is_of_gpu and (not may_wait or blocking.allocates(call))


def _has_no_work(host: HostThreads, tasks: Tasks, spans: Spans) -> Mask:
    """Mark the spans for most of which no work was pending or running."""
    events, work = host.part.events, host.part.work.row
    start, end = (
        np.append(np.maximum(tasks.issued, host.begin), events.start[work]),
        np.append(tasks.end, events.end[work]),
    )
    since, until = host.time(spans[0]), host.time(spans[1])
    return np.asarray(2 * intervals.time_covered(start, end, since, until) < until - since)


def _named_idle(host: HostThreads, tasks: Tasks) -> Spans:
    """Return the waits that a range or a frame names. A loop of short ones, with no work between, is one wait."""
    part, events = host.part, host.part.events
    rows = part.lacking(Trait.IMPLAUSIBLE, np.flatnonzero(events.have(Trait.AWAITS_REQUESTS) & ~events.instant))
    start, end = intervals.joined(*host.spans(rows))
    if host.survey.trains or not len(start):
        return start[:0], end[:0]
    working = np.sort(host.spans(np.append(tasks.call[tasks.is_launched], part.work.row))[0])
    key = np.searchsorted(working, start), host.thread_at(start)
    is_alone = np.searchsorted(working, end) > key[0]  # it holds work, so it is not only a wait
    start, end, key = start[~is_alone], end[~is_alone], (key[0][~is_alone], key[1][~is_alone])
    start, end = start[run_starts(*key)], end[run_ends(*key)]
    in_operators = intervals.time_covered(*host.spans(host.called), start, end)
    is_idle = (end - start >= _MIN_IDLE_NS) & (2 * in_operators < end - start) & _has_no_work(host, tasks, (start, end))
    return start[is_idle], end[is_idle]


def _unnamed_idle(host: HostThreads, tasks: Tasks) -> Spans:
    """Return the long pauses between bursts of work, if they fill most of the trace and are known to be waits.

    Python frames show that. Without them, the job must be a server, and the pauses' lengths irregular. A pause in a
    range has that range's name, and is the job's own, unless the range holds several bursts.
    """
    part, survey = host.part, host.survey
    start, end = host.idle
    is_idle = (end - start >= _MIN_UNNAMED_IDLE_NS) & (host.thread_at(start) == host.main)
    start, end = start[is_idle], end[is_idle]
    if survey.trains or not (survey.serves or host.has_frames) or not len(start) or not len(part.work):
        return start[:0], end[:0]
    is_idle = _has_no_work(host, tasks, (start, end))
    ranges = host.spans(host.of_kinds(Kind.RANGE))
    is_local = np.searchsorted(start, ranges[1]) - np.searchsorted(end, ranges[0], "right") < _MIN_ARRIVALS
    named = joined((ranges[0][is_local], ranges[1][is_local]), host.spans(host.loading))
    is_idle &= 2 * intervals.time_covered(*named, start, end) < end - start
    if host.has_frames:
        waits = host.spans(part.having(Trait.BLOCKS, part.rows(Kind.PYTHON)))
        is_idle &= intervals.time_covered(*waits, start, end) > _HOLDS_SHARE * (end - start)
    start, end = start[is_idle], end[is_idle]
    usual = np.sort(end - start)[:-1]  # one long stall does not make the rest irregular
    is_few = len(start) < _MIN_ARRIVALS
    is_irregular = not is_few and usual.std() >= _IRREGULAR * usual.mean()
    is_waiting = is_irregular or (survey.serves and (is_few or host.has_frames))
    return (start, end) if is_waiting and 2 * (end - start).sum() > host.end - host.begin else (start[:0], end[:0])
