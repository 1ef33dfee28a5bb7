"""Tells whether a recording holds the job's work."""

from __future__ import annotations

import os
import resource
import time

import numpy as np

from kprof_trace.capture.process.descendants import descendants
from kprof_trace.model import intervals, machine
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.model.timeline import Timeline
from kprof_trace.util.text import duration

_INCIDENTAL = Kind.GC | Kind.PYTHON | Kind.LINE  # any program has these, even one that only waits
_LEAST_CHILDREN_NS, _CHILDREN_FACTOR = 10**9, 20
_MOST_BUSY_SHARE, _MANY_OPERATORS = 0.2, 50_000
_LEAST_SECONDS, _LEAST_CPU_SECONDS = 1, 0.1  # a job that ends sooner had no work to miss


def children_cpu_ns() -> int:
    """Return the CPU time of the child processes that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return int((usage.ru_utime + usage.ru_stime) * 1e9)


def has_work(part: Part) -> bool:
    has_counters = not machine.are_readings(part).all()
    return bool(part.steps or has_counters or not part.events.are(_INCIDENTAL | Kind.OTHER).all() or _has_others(part))


def _has_others(part: Part) -> bool:
    """Whether it has events of no known kind that are the job's own, unlike our marks of flushes and deaths."""
    others = part.lacking(Trait.ASIDE, part.rows(Kind.OTHER))
    return not part.map_texts(part.events.category[others], "overhead".__eq__, bool).all()


def any_work(timeline: Timeline) -> bool:
    return any(has_work(part) for _, part in timeline.load())


def any_steps(timeline: Timeline) -> bool:
    return any(part.steps for _, part in timeline.load())


class Workload:
    def __init__(self, counts_python: bool) -> None:
        """With `counts_python`, frames were asked for, and so are work too."""
        self.is_empty = True
        self._counts_python = counts_python
        self._is_plainly_the_job, self._busy_ns = False, 0
        self._began, self._cpu_before = time.monotonic(), time.process_time()

    def add(self, part: Part) -> None:
        if self.is_empty:
            self.is_empty = not has_work(part) and not (self._counts_python and part.events.are(Kind.PYTHON).any())
        self._is_plainly_the_job |= bool(part.steps) or len(part.rows(Kind.OPERATOR)) > _MANY_OPERATORS
        if not self._is_plainly_the_job:
            work = np.flatnonzero(~part.events.are(_INCIDENTAL) & ~part.events.have(Trait.START_UP | Trait.ASIDE))
            self._busy_ns += intervals.union_length(part.events.start[work], part.events.end[work])

    def what_was_missed(self, children_ns: int) -> str | None:
        """Say why the recording seems to lack the job's work, if so. `children_ns` is the ended children's CPU time."""
        seconds = time.monotonic() - self._began
        has_waited = not self._is_plainly_the_job and self._busy_ns < _MOST_BUSY_SHARE * seconds * 1e9
        if has_waited and seconds > _LEAST_SECONDS:  # a fork server lives on, with the times of its own children
            living = (child for child in descendants(os.getpid()) if child.age_seconds <= seconds)
            children_ns += int(sum(child.cpu_seconds for child in living) * 1e9)
        if has_waited and children_ns > max(_LEAST_CHILDREN_NS, _CHILDREN_FACTOR * self._busy_ns):
            return f"it has {duration(self._busy_ns)} of work, and child processes ran for {duration(children_ns)}"
        has_run = (
            seconds > _LEAST_SECONDS or time.process_time() - self._cpu_before + children_ns / 1e9 > _LEAST_CPU_SECONDS
        )
        return "no operator, range or step ran in this process" if self.is_empty and has_run else None
