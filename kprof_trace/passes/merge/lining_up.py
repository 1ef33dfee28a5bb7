"""Moves the steps of several runs so that the first of each begin together, then the second, and so on."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from kprof_trace.model.clocks import ClockFit
from kprof_trace.model.columns import Times
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part
from kprof_trace.model.timeline import Rank, Timeline


def lined_up(runs: Sequence[Timeline]) -> list[list[Rank]]:
    """Return each run's ranks. They start at zero, and the run whose step was shorter then waits for the others."""
    origins = [run.start() for run in runs]
    starts = [_step_starts(run) - origin for run, origin in zip(runs, origins, strict=True)]
    lengths = [np.diff(own, prepend=0).tolist() for own in starts]
    targets = np.cumsum([max(own) for own in itertools.zip_longest(*lengths, fillvalue=0)], dtype=np.int64)
    return [
        [
            rank.retimed(ClockFit(-origin)).mapped(partial(_delayed, own, targets[: len(own)] - own))
            for rank in run.ranks
        ]
        for run, origin, own in zip(runs, origins, starts, strict=True)
    ]


def _step_starts(run: Timeline) -> Times:
    return np.unique(np.array([step.start for part in run.ranks[0].load() for step in part.steps], np.int64))


def _delayed(starts: Times, delays: Times, part: Part) -> Part:
    """Move each event with the step that owns it, so that no event within a step changes its length."""
    if not len(starts):
        return part

    def delay_at(times: Times) -> Times:
        return np.append(0, delays)[np.searchsorted(starts, times, "right")]

    # Another rank's step may begin a little before the first rank's does, so its middle says which step it is.
    of_step = delay_at(np.array([(step.start + step.end) // 2 for step in part.steps], np.int64))
    events, samples = part.events, part.samples
    delay = np.where(events.step >= 0, np.append(of_step, 0)[events.step], delay_at(events.start))
    # A range around several steps grows with them.
    spans_steps = np.searchsorted(starts, events.end, "left") - np.searchsorted(starts, events.start, "left") > 1
    grows = spans_steps & ~events.are(Kind.DEVICE_WORK) & (events.step < 0)
    end = events.end + np.where(grows, delay_at(events.end - 1), delay)
    steps = (
        step._replace(start=step.start + by, end=step.end + by)
        for step, by in zip(part.steps, of_step.tolist(), strict=True)
    )
    part = part.with_events(start=events.start + delay, end=end)
    return replace(part, steps=tuple(steps), samples=replace(samples, time=samples.time + delay_at(samples.time)))
