"""Marks where a job died or was dumped, with the last stack of each of its threads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kprof_trace import _native
from kprof_trace._native import Pool, Tag
from kprof_trace.capture.journal import decoders
from kprof_trace.capture.journal.calls import Calls
from kprof_trace.capture.journal.stacks import LastStack, Stack, Stacks, on_thread
from kprof_trace.knowledge import frames
from kprof_trace.model import args
from kprof_trace.model.builder import PartBuilder
from kprof_trace.model.columns import Times
from kprof_trace.model.fields import Ended, Field
from kprof_trace.model.kinds import SAMPLE_CATEGORY, Kind, Trait
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.part import Part
from kprof_trace.model.tracks import Role, Track
from kprof_trace.util.text import clipped

_ENDING = Track("", "ending", Role.ASYNC)
_KILLED = "killed with no warning, as by SIGKILL"


class Death(NamedTuple):
    time: int
    thread: int | None
    message: str
    values: dict[str, Any]


@dataclass(frozen=True)
class Ending:
    stacks: Stacks
    death: Death | None
    end: int | None  # when the job died or was dumped, if it was

    @classmethod
    def of(
        cls, calls: Calls, pool: Pool, track_of: Callable[[int, str], Track], convert: Callable[[Times], Times]
    ) -> Ending:
        stacks, first = Stacks.of(calls, pool, track_of, convert), calls.take(np.flatnonzero(calls.are(Tag.ENDING))[:1])
        if not len(first):
            return cls(stacks, None, None)
        time, values = int(convert(first.start)[0]), args.unpack(pool, first.args[0])
        return cls(stacks, Death(time, int(first.thread[0]), pool.text(first.name[0]), values), time)

    def until(self, time: int, *, was_killed: bool) -> Ending:
        """The records were copied at this time, from a job that still ran or that had died."""
        killed = Death(time, None, _KILLED, {Field.HOW_IT_ENDED.value: Ended.KILLED.value}) if was_killed else None
        return self if self.death else replace(self, death=killed, end=time)

    def added_to(self, part: Part) -> Part:
        """Add the samples of stacks, and the marks."""
        if not len(self.stacks.samples) and not self.death:
            return part
        samples, drivers = self.stacks.beside(part)
        return decoders.join([part, samples, self._marks(part, drivers)])

    def _marks(self, part: Part, drivers: set[str]) -> Part:
        if self.end is None:
            return Part()
        builder, last_stacks, death = PartBuilder(), self.stacks.last_stacks(), self.death
        has_unwound = death is not None and death.values.get(Field.HOW_IT_ENDED) in (Ended.EXCEPTION, Ended.EXIT)
        for one in last_stacks:
            if not (death and has_unwound and one.thread == death.thread):
                values = {
                    Field.PYTHON_STACK.value: one.stack.text,
                    Field.UNCHANGED_FOR.value: max(self.end - max(one.since, _last_call(part, one.thread)), 0),
                    Field.ASLEEP.value: bool(one.flags & _native.ASLEEP),
                    Field.IS_MAIN_THREAD.value: bool(one.flags & _native.MAIN_THREAD),
                }
                track, name = self.stacks.track(one.thread), one.stack.line(drivers)
                builder.add(track, Kind.OTHER, name, self.end, None, values, category=SAMPLE_CATEGORY)
        if death:
            name = "died: " + clipped(death.message.partition("\n")[0], 80)
            values = _described(death, part, last_stacks, drivers)
            builder.add(_ENDING, Kind.OTHER, name, death.time, None, values, category="overhead")
        marks = builder.build(Diagnostics())
        return marks.with_traits(np.arange(len(marks.events)), Trait.ASIDE)


def _described(death: Death, part: Part, last_stacks: list[LastStack], drivers: set[str]) -> dict[str, Any]:
    """A thread with no Python on it, such as OpenMP's, is taken to have crashed in the main thread's call."""
    values = {**death.values, Field.LAST_WORDS.value: death.message, Field.RUNS_ON.value: False}
    stack, thread = Stack.parse(str(values.pop(Field.PYTHON_STACK, "")), frames.libraries_here()), death.thread
    if not stack.frames and last_stacks:
        last = next((one for one in last_stacks if one.thread == thread), last_stacks[0])
        thread = last.thread
        if last.seen_at >= _last_call(part, thread):  # or else a kill came too soon after it had moved on
            stack = last.stack
    if stack.frames:
        values |= {Field.LAST_LINE.value: stack.line(drivers), Field.PYTHON_STACK.value: stack.text}
    if part.steps:
        values.setdefault(Field.LAST_STEP.value, part.steps[-1].number + 1)
    ranges = on_thread(part, Kind.RANGE, thread)
    ranges = ranges[(part.events.start[ranges] <= death.time) & (death.time <= part.events.end[ranges])]
    if len(ranges):
        values[Field.LAST_RANGE.value] = part.name(int(part.in_time_order(ranges)[-1]))
    return values


def _last_call(part: Part, thread: int) -> int:
    return int(part.events.start[on_thread(part, Kind.OPERATOR | Kind.RANGE, thread)].max(initial=0))
