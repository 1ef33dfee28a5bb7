"""The host threads that drive a job.

All threads are laid end to end on one axis. A time on a thread is then a single number, called a *point*, and one
vectorized search covers the intervals of every thread.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from kprof_trace.analysis.explain.graph import causes
from kprof_trace.analysis.explain.graph.samples import PythonSamples
from kprof_trace.analysis.explain.graph.survey import Survey
from kprof_trace.analysis.index import Index
from kprof_trace.errors import TraceError
from kprof_trace.knowledge import blocking, operators
from kprof_trace.model import intervals
from kprof_trace.model.columns import FOREVER, Column, Ids, Mask, Rows, Times, distinct, marked, reduce_by
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.tracks import Role

Points = Column  # of int64
Spans = tuple[Points, Points]
_OVERHEADS = Trait.START_UP | Trait.PROFILER_STALL | Trait.QUEUE_FULL
_MAIN_SHARE = 0.1  # an older thread is the main one if it makes this share of the busiest thread's calls


def joined(*spans: Spans) -> Spans:
    return np.concatenate([start for start, _ in spans]), np.concatenate([end for _, end in spans])


class HostThreads:
    def __init__(self, index: Index, job_rows: Rows, previous_end: int, survey: Survey) -> None:
        """The axis spans `job_rows`. `previous_end` is the end of the rank's previous part, or -FOREVER."""
        self.index, self.part, self.is_first_part = index, index.part, previous_end == -FOREVER
        self.survey, part, events = survey, self.part, self.part.events
        self.first_time, self.end = int(events.start[job_rows].min()), int(events.end[job_rows].max())
        # The axis leaves out the part of a long range that the previous part covers.
        calls_and_work = job_rows[events.are(Kind.OPERATOR | Kind.RUNTIME | Kind.DEVICE_WORK, job_rows)]
        self.begin = max(self.first_time, min(previous_end, int(events.start[calls_and_work].min(initial=self.end))))
        self._width = self.end - self.begin + 2
        if self._width * (len(part.tracks) + 2) >= 2**62:
            raise TraceError("the trace is too long to explain: choose some steps of it")

        self.hides_waits = index.rank.producer.hides_waits
        self.has_frames = len(part.rows(Kind.PYTHON)) > 0
        self.runs_python = not index.rank.producer.traces_any_language or part.runs_python or self.has_frames

        self.thread = index.finder.callers.thread
        on_thread = part.map_tracks(lambda track: track.role == Role.THREAD and not track.on_device, bool)
        # Without these kinds it is not a trace of an ML framework, and its untyped slices are all that we have.
        self.is_generic = not len(part.rows(Kind.OPERATOR | Kind.RUNTIME | Kind.RANGE))
        rows = part.rows(Kind.GC | (Kind.OTHER if self.is_generic else Kind.OPERATOR | Kind.RUNTIME | Kind.RANGE))
        rows = rows[on_thread[events.track[rows]] & ~marked(part.collectives.row, len(events))[rows]]
        self.main = self._main_thread(rows)
        rows = part.lacking(Trait.STEP | Trait.IMPLAUSIBLE | _OVERHEADS, rows)
        # Leave out threads that only poll or prefetch data. They run as long as the job, but do not set its length.
        # The operators on a library's thread, such as gloo's copies, are part of its collectives.
        transfers = np.setdiff1d(part.collectives.row, part.parallel_ranges.messages.row)
        transfers = transfers[events.are(Kind.RANGE, transfers)]
        computing = part.work.row[part.holding(transfers, part.work.row) < 0]
        working = [part.launches.call, computing, part.having(Trait.BACKWARD, rows)]
        followed = marked(self.thread[np.concatenate(working)], len(part.tracks) + 1)
        loading = part.having(Trait.LOADS_INPUT, rows)
        followed[np.setdiff1d(self.thread[loading], self.thread[part.launches.call])] = False
        followed[self.main] = True
        self.loading: Rows = loading[followed[self.thread[loading]]]
        self.prefetching: Rows = loading[~followed[self.thread[loading]]]
        others = part.rows(Kind.OTHER)
        self.flushes: Rows = others[part.map_tracks(lambda track: track.role == Role.STEPS, bool)[events.track[others]]]
        self.rows: Rows = rows[followed[self.thread[rows]]]
        self._followed = followed

        # The operators that the program, or a node of a backward pass, called.
        self.called = part.outermost(part.named(self.of_kinds(Kind.OPERATOR), operators.is_called))
        self.is_unrecorded = not (self.thread[self.rows] == self.main).any()  # the main thread has no events
        of_backward = distinct(self.thread[part.having(Trait.BACKWARD, self.rows)])
        self.backward_threads = [thread for thread in of_backward if thread != self.main]

    @cached_property
    def samples(self) -> PythonSamples:
        return PythonSamples(self)

    @cached_property
    def lacks_waits(self) -> bool:
        """Whether the trace cannot show that the host waits for a device. Some profilers record only chosen calls."""
        if self.hides_waits or not self.index.rank.producer.traces_any_language:
            return self.hides_waits
        calls = self.of_kinds(Kind.RUNTIME)
        return len(calls) > 0 and not len(self.part.named(calls, blocking.what_it_waits_for))

    def point(self, thread: Ids | int, time: Times | int) -> Points:
        offset = np.clip(time, self.begin, self.end) - self.begin
        return np.asarray(np.asarray(thread, np.int64) * self._width + offset)

    def time(self, points: Points) -> Times:
        return np.asarray(points % self._width + self.begin)

    def thread_at(self, points: Points) -> Ids:
        return points // self._width

    def spans(self, rows: Rows) -> Spans:
        events, thread = self.part.events, self.thread[rows]
        return self.point(thread, events.start[rows]), self.point(thread, events.end[rows])

    def label(self, cause: causes.Cause, name: str) -> Ids:
        return causes.label(cause, self.part.pool.intern(name))

    def is_followed(self, rows: Rows) -> Mask:
        """Mark the events that are on a device, or on a thread that drives the job."""
        return self.part.events.are(Kind.DEVICE_WORK, rows) | self._followed[self.thread[rows]]

    def of_kinds(self, kinds: Kind) -> Rows:
        return self.rows[self.part.events.are(kinds, self.rows)]

    @cached_property
    def extents(self) -> Spans:
        """Each followed thread's first and last point. With no host events, the main thread spans the part."""
        part, count = self.part, len(self.part.tracks) + 1
        times = [time for step in part.steps for time in (step.start, step.end)]
        times += [*part.events.start[self.flushes], *part.events.end[self.flushes]]
        if self.is_unrecorded:
            times += [self.begin, self.end]
        on_main = self.point(self.main, np.array(times, np.int64))
        start, end = (np.append(side, on_main) for side in self.spans(self.rows))
        first = reduce_by(np.minimum, self.thread_at(start), start, count, FOREVER)
        last = reduce_by(np.maximum, self.thread_at(end), end, count, -1)
        return first[last >= 0], last[last >= 0]

    @cached_property
    def busy(self) -> Spans:
        """When each thread is in an operator, a runtime call or the GC. Calls that may wait for ranks are left out."""
        part, rows = self.part, self.of_kinds(Kind.OPERATOR | Kind.RUNTIME | Kind.GC)
        return intervals.joined(*self.spans(rows[~part.map_names(rows, blocking.may_wait_for_collective, bool)]))

    @cached_property
    def idle(self) -> Spans:
        """The rest of each thread's extent."""
        return self._outside(self.busy)

    @cached_property
    def may_be_waiting(self) -> Spans:
        """Like `idle`, with the time in wrappers such as autograd's nodes, whose hooks may wait for a collective."""
        part, rows = self.part, self.of_kinds(Kind.OPERATOR | Kind.RUNTIME | Kind.GC)
        is_wrapper = part.events.are(Kind.OPERATOR, rows) & ~part.map_names(rows, operators.is_called, bool)
        is_wrapper &= ~marked(part.work.row, len(part.events))[rows]
        rows = rows[~is_wrapper & ~part.map_names(rows, blocking.may_wait_for_collective, bool)]
        return self._outside(intervals.joined(*self.spans(rows)))

    def _outside(self, busy: Spans) -> Spans:
        start, end = (np.sort(np.concatenate(sides)) for sides in zip(self.extents, busy[::-1], strict=True))
        return start[end > start], end[end > start]

    def _main_thread(self, rows: Rows) -> int:
        """Return the thread that has the steps, or else the oldest of those that make a fair share of the calls."""
        part, count = self.part, len(self.part.tracks)
        if len(steps := part.having(Trait.STEP, rows)):
            return int(np.bincount(self.thread[steps]).argmax())
        if not len(rows):
            return count
        if self.hides_waits and len(jitted := part.having(Trait.JIT_CALL, rows)):
            return int(np.bincount(self.thread[jitted]).argmax())
        calls = rows[part.events.are(Kind.OPERATOR, rows) | part.events.have(Trait.STARTS_WORK, rows)]
        calls = calls[self.index.finder.callers.backward_node(calls) < 0]
        if not len(calls):  # prefer the job's own ranges to those of DataLoader workers, which are in other processes
            own = rows[part.map_tracks(lambda track: not track.group, bool)[part.events.track[rows]]]
            calls = own if len(own) else rows
        numbers = np.bincount(self.thread[calls])
        candidates = calls[np.unique(self.thread[calls], return_index=True)[1]]
        candidates = candidates[numbers[self.thread[candidates]] >= _MAIN_SHARE * numbers.max()]
        oldest = min(candidates.tolist(), key=lambda row: part.tracks[part.events.track[row]].thread or 0)
        return int(self.thread[oldest])
