"""What a thread waits for outside any call: autograd's thread, other threads, a host library's collectives.

No profiler records these waits. A thread is taken to wait where it is idle until something else finishes.
"""

from __future__ import annotations

import numpy as np

from kprof_trace.analysis.explain.graph import causes
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.dependencies import Dependencies, end_of, start_of
from kprof_trace.analysis.explain.graph.host import HostThreads, Points, Spans
from kprof_trace.analysis.explain.graph.tasks import Tasks
from kprof_trace.model import intervals
from kprof_trace.model.columns import Ids, Mask, Rows, pick, run_starts, unique
from kprof_trace.model.kinds import Kind

_PAUSE_NS = 200_000  # a thread that is idle for longer may be waiting
_RECENT_PAUSES = 4
_WAKE_UP_SHARE = 0.25  # a pause, and what it waited for, may end this share of the pause apart


def between_threads(host: HostThreads) -> Dependencies:
    """Other threads work in bursts. The main thread starts each burst, and may wait for it to end."""
    label = host.label(Cause.DISPATCH, causes.HANDOFF)
    first, last = _bursts(host)
    thread = host.thread_at(first)
    is_autograd = np.isin(thread, host.backward_threads)
    on_main = host.point(host.main, host.time(first)), host.point(host.main, host.time(last))

    born = host.extents[0][np.searchsorted(host.thread_at(host.extents[0]), thread)]
    since = np.where(run_starts(thread), born, np.roll(last, 1))
    begun = Dependencies.of(on_main[0], first, label, inferred=~is_autograd, blocked_since=since)

    pause_start, pause_end = _pause_around(host.idle, on_main[1])
    since = np.maximum(pause_start, on_main[0])
    waited = (pause_start >= 0) & (last > first) & (is_autograd | _fills(pause_start, pause_end, since, on_main[1]))
    waited &= ~intervals.covers(*host.spans(host.loading), on_main[1])  # a wait for input is reported as that
    ended = Dependencies.of(last, on_main[1], label, inferred=~is_autograd, blocked_since=since).take(waited)

    nodes = _for_next_node(host, thread[is_autograd], (on_main[0][is_autograd], on_main[1][is_autograd]), label)
    by_thread = np.concatenate([thread, thread[waited], host.thread_at(nodes.source)])
    return Dependencies.concat([begun, ended, nodes]).take(np.argsort(by_thread, kind="stable"))


def _bursts(host: HostThreads) -> Spans:
    """A thread's burst ends when it pauses while the main thread runs."""
    is_main = host.thread_at(host.busy[0]) == host.main
    of_main, start, end = host.time(host.busy[0][is_main]), host.busy[0][~is_main], host.busy[1][~is_main]
    thread, paused, resumed = host.thread_at(start), host.time(np.roll(end, 1)), host.time(start)
    main_ran = np.searchsorted(of_main, resumed) > np.searchsorted(of_main, paused)
    begins = main_ran & (np.isin(thread, host.backward_threads) | (resumed - paused > _PAUSE_NS))
    begins |= run_starts(thread)
    return start[begins], end[np.roll(begins, -1)]


def _for_next_node(host: HostThreads, thread: Ids, bursts: Spans, label: Ids) -> Dependencies:
    """The caller of backward() runs the autograd nodes for the CPU, and waits until autograd's thread reaches them."""
    start, end = host.idle
    is_long = (end - start > _PAUSE_NS) & (host.thread_at(end) == host.main)
    start, end = start[is_long], end[is_long]
    # Pair each burst with each pause that ends inside it.
    earliest = np.searchsorted(end, bursts[0], "right")
    count = np.maximum(np.searchsorted(end, bursts[1]) - earliest, 0)
    burst = np.repeat(np.arange(len(count)), count)
    pause = np.arange(len(burst)) + (earliest - (np.cumsum(count) - count))[burst]
    source, since = host.point(thread[burst], host.time(end[pause])), np.maximum(start[pause], bursts[0][burst])
    return Dependencies.of(source, end[pause], label, inferred=True, blocked_since=since)


def for_collectives(host: HostThreads, tasks: Tasks) -> Dependencies:
    """Find the waits for a host library's collectives.

    If a caller resumed just before the library closed the collective's range, this moves the task's end back to there.
    """
    task = np.flatnonzero((tasks.device < 0) & ~tasks.is_message)
    if not len(task):
        return Dependencies.of()
    thread = np.where(tasks.call[task] >= 0, host.thread[tasks.call[task]], host.main)
    issued, end = host.point(thread, tasks.issued[task]), host.point(thread, tasks.end[task])
    start, stop = host.may_be_waiting
    pause_start, pause_end = _pause_around(host.may_be_waiting, end)

    long = np.flatnonzero(stop - start > _PAUSE_NS)
    # The caller may have paused again, more briefly, before the range closed.
    recent = pick(long, np.maximum(np.searchsorted(stop[long], end)[:, None] - np.arange(1, _RECENT_PAUSES + 1), -1))
    is_near = end[:, None] - pick(stop, recent) <= _tolerance(pick(start, recent), pick(stop, recent))
    last = recent[np.arange(len(task)), (is_near * pick(stop - start, recent)).argmax(1)]
    last_arrival = host.point(thread, tasks.start[task] + tasks.wait[task])
    early = pick(stop, last)
    is_early = (early < end) & (end - early <= _tolerance(pick(start, last), early)) & (early > last_arrival)
    is_early &= pause_end - pause_start < early - pick(start, last)
    pause_start, pause_end = np.where(is_early, pick(start, last), pause_start), np.where(is_early, early, pause_end)
    end = np.where(is_early, early, end)
    tasks.end[task] = np.where(is_early, host.time(end), tasks.end[task])

    since = np.maximum(pause_start, np.where(tasks.call[task] >= 0, host.spans(tasks.call[task])[1], issued))
    since = np.where(since > end, np.maximum(pause_start, host.point(thread, tasks.start[task])), since)
    is_blocking = issued >= pause_start
    waited = (pause_start >= 0) & (is_blocking | (pause_end - end <= _tolerance(pause_start, pause_end)))
    blocked = Dependencies.of(end_of(task), end, tasks.label[task], inferred=True, blocked_since=since).take(waited)
    return Dependencies.concat([blocked, _done_by_end_of_step(host, tasks, task[~waited])])


def for_messages(host: HostThreads, tasks: Tasks) -> Dependencies:
    """Find the waits for a host library's sends and receives. The range of each ends where its wait() returns.

    If the thread was not blocked until then, the message was done earlier, and this moves the task's end back.
    """
    task, events = np.flatnonzero((tasks.device < 0) & tasks.is_message), host.part.events
    if not len(task):
        return Dependencies.of()
    thread = np.where(tasks.call[task] >= 0, host.thread[tasks.call[task]], host.main)
    returned = host.point(thread, events.end[tasks.row[task]])
    # The thread ran at every bound of its slices, but for those of the slices around the wait(), which come later.
    own = np.flatnonzero(np.isin(host.thread, thread) & ~events.instant)
    ran = unique(np.concatenate(host.spans(own)))
    since = np.maximum(pick(ran, np.searchsorted(ran, returned) - 1), host.point(thread, tasks.start[task]))
    begun = tasks.start[task] + tasks.wait[task]
    blocks = returned - host.point(thread, tasks.end[task]) <= _tolerance(since, returned)
    blocks &= (returned - since > _PAUSE_NS) | (host.time(returned) - begun <= _PAUSE_NS)
    sent = np.maximum(begun + 1, np.where(tasks.call[task] >= 0, events.end[tasks.call[task]], begun))
    tasks.end[task] = np.where(blocks, host.time(returned), np.minimum(sent, tasks.end[task]))
    label = np.where(blocks, tasks.label[task], host.label(Cause.DISPATCH, causes.HANDOFF))
    return Dependencies.of(end_of(task), returned, label, blocked_since=np.where(blocks, since, -1))


def for_devices(host: HostThreads, tasks: Tasks) -> Dependencies:
    """With no launch in the trace, the main thread is taken to start each task, and to wait for it if it is idle.

    It is also taken to wait if the profiler records launches but no waits.
    """
    has_launches = bool(len(host.part.launches))
    task = np.flatnonzero((tasks.device >= 0) & ((tasks.call >= 0) & host.lacks_waits | (not has_launches)))
    start, end = host.point(host.main, tasks.start[task]), host.point(host.main, tasks.end[task])
    label = host.label(Cause.UNKNOWN, causes.NO_EVENT)
    pause_start, _ = _pause_around(_silent_intervals(host, end) if host.lacks_waits else host.idle, end)
    is_queued = (tasks.predecessor[task] >= 0) & (pause_start > start)
    if host.hides_waits:  # its caller goes on for a while after a task has begun
        is_queued &= tasks.start[task] - tasks.end[tasks.predecessor[task]] < _PAUSE_NS
    started = Dependencies.of(start, start_of(task), label, inferred=True).take(~is_queued & (not has_launches))
    waited = Dependencies.of(end_of(task), end, label, inferred=True, blocked_since=np.maximum(pause_start, start))
    return Dependencies.concat([started, waited.take((pause_start >= 0) & (end > start))])


def _silent_intervals(host: HostThreads, task_ends: Points) -> Spans:
    """Return the intervals in which no slice of the main thread begins or ends, and that end as a task does."""
    events = host.part.events
    own = np.flatnonzero((host.thread == host.main) & ~events.instant)
    # Some runtimes mark a wait with an empty slice, which does not show that the thread is running.
    own = own[~events.are(Kind.OTHER, own)]
    activity = unique(np.concatenate([*host.spans(own), *host.extents]))
    activity = activity[host.thread_at(activity) == host.main]
    start, end, task_ends = activity[:-1], activity[1:], np.sort(task_ends)
    last = pick(task_ends, np.searchsorted(task_ends, end, "right") - 1)
    fits = (last > start) & (end - last <= _tolerance(start, end))
    return start[fits], end[fits]


def _done_by_end_of_step(host: HostThreads, tasks: Tasks, task: Rows) -> Dependencies:
    """A step depends on its collectives even if they finished early, which matters if the host gets faster."""
    step_end = pick(np.array([step.end for step in host.part.steps], np.int64), host.part.events.step[tasks.row[task]])
    dependencies = Dependencies.of(end_of(task), host.point(host.main, step_end), tasks.label[task], inferred=True)
    return dependencies.take(step_end >= tasks.end[task])


def _pause_around(idle: Spans, points: Points) -> Spans:
    """Return the start and end of the pause that contains each point or ends at it, or -1."""
    position = np.searchsorted(idle[0], points) - 1
    position = np.where(pick(idle[1], position) >= points, position, -1)
    return pick(idle[0], position), pick(idle[1], position)


def _tolerance(start: Points, end: Points) -> Points:
    return np.asarray(np.maximum((end - start) * _WAKE_UP_SHARE, _PAUSE_NS), np.int64)


def _fills(pause_start: Points, pause_end: Points, since: Points, until: Points) -> Mask:
    """Whether a pause ends with what it may have waited for, or is mostly taken up by it."""
    return np.asarray((pause_end - until <= _PAUSE_NS * 5) | (2 * (until - since) >= pause_end - pause_start))
