"""Says what each thread of a snapshot is inside."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from kprof_trace._native import ASLEEP, Phase
from kprof_trace.capture.journal.snapshot import Snapshot
from kprof_trace.capture.journal.stacks import Stacks
from kprof_trace.model import args
from kprof_trace.model.columns import NO_ROWS, groups
from kprof_trace.model.tracks import thread_track
from kprof_trace.util.text import clipped, duration

_MOST_DEEP = 12
_DEATH_KNOWN_NS = 10**8  # the time of a death is known to within this


def lines(snapshot: Snapshot, is_running: bool) -> Iterator[str]:
    job, steps, pool = snapshot.metadata, snapshot.steps, snapshot.pool
    calls, names = snapshot.calls.where(snapshot.calls.phase == Phase.BEGIN), dict(job.thread_names)

    def since(time: int) -> str:
        is_known = is_running or snapshot.now - time > _DEATH_KNOWN_NS
        return duration(snapshot.now - time) if is_known else f"under {duration(2 * _DEATH_KNOWN_NS)}"

    def title_of(row: int) -> str:
        name, shapes = pool.text(calls.name[row]), args.unpack(pool, calls.args[row]).get("Input Dims")
        given = [str(shape) for shape in shapes if shape] if isinstance(shapes, list) else []
        return clipped(f"{name}({', '.join(given)})" if given else name, 100)

    title = f"process {job.pid}" + ("" if job.rank is None else f", rank {job.rank}")
    if len(steps):
        yield f"{title}: in step {steps.number[-1] + 1} for {since(steps.end[-1])}"
    else:
        yield f"{title}: no step has ended" + (" lately" if snapshot.header.steps_ended else "")
    stacks = {
        one.thread: one
        for one in Stacks.of(snapshot.calls, pool, lambda tid, _: thread_track(tid), np.copy).last_stacks()
    }
    of_threads, first_with_stack = dict(groups(calls.thread)), dict[str, int]()
    for thread in dict.fromkeys([*stacks, *of_threads]):
        own = of_threads.get(thread, NO_ROWS)
        yield f"  {thread_track(thread, names.get(thread, '')).name}"
        inside, ended = own[calls.is_open[own]], own[~calls.is_open[own]]
        for row in inside[-_MOST_DEEP:].tolist():
            yield f"    in {title_of(row)} for {since(calls.start[row])}"
        last = ended[np.argmax(calls.end[ended])] if len(ended) else None
        if last is not None and calls.end[last] > calls.start[inside].max(initial=0):
            yield f"    left {title_of(last)} {since(calls.end[last])} ago"
        if (sampled := stacks.get(thread)) and sampled.seen_at >= calls.start[own].max(initial=0):
            moved_at = max(sampled.since, calls.start[own].max(initial=0))
            yield f"    {'blocked' if sampled.flags & ASLEEP else 'running'}, with this stack for {since(moved_at)}:"
            first = first_with_stack.setdefault(sampled.stack.text, thread)
            frames = sampled.stack.text.split("\n") if first == thread else [f"the same as thread {first}"]
            yield from (f"      {frame}" for frame in frames)
