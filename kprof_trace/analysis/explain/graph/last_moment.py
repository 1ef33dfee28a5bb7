"""The moment at which a rank died or was dumped, as its recording marked it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kprof_trace.model.columns import Rows
from kprof_trace.model.fields import Field
from kprof_trace.model.part import Part


@dataclass(frozen=True)
class Ending:
    how: str  # a value of `Ended`
    step: int | None
    range: str | None
    line: str | None
    message: str
    rank: int
    stack: list[str]  # the innermost frame first


@dataclass(frozen=True)
class ThreadStack:
    rank: int
    thread: str
    is_main: bool
    line: str
    stack: list[str]
    is_asleep: bool
    unchanged_ns: int  # for at least this long, it has had that stack and called no operator


@dataclass(frozen=True)
class LastMoment:
    time: int
    runs_on: bool  # it was a dump, after which the job went on
    death: Ending | None
    threads: list[ThreadStack]

    @classmethod
    def of(cls, part: Part, rank: int) -> LastMoment | None:
        if part.pool.find(Field.RUNS_ON) < 0:
            return None
        instants = np.flatnonzero(part.events.instant)
        marks = part.in_time_order(instants[part.field(Field.RUNS_ON, instants).present])[-1:]
        if not len(marks):
            return None
        threads = instants[part.field(Field.UNCHANGED_FOR, instants).present]
        return cls(
            int(part.events.start[marks[0]]),
            bool(part.field(Field.RUNS_ON, marks).values[0]),
            _death(part, marks, rank),
            sorted((_thread(part, row, rank) for row in threads[:, None]), key=lambda one: not one.is_main),
        )


def _text(part: Part, row: Rows, wanted: Field) -> str:
    return part.pool.text(part.field(wanted, row).text_ids()[0])


def _death(part: Part, row: Rows, rank: int) -> Ending | None:
    if not (how := _text(part, row, Field.HOW_IT_ENDED)):
        return None
    step = int(part.field(Field.LAST_STEP, row).integers()[0])
    return Ending(
        how=how,
        step=step if step >= 0 else None,
        range=_text(part, row, Field.LAST_RANGE) or None,
        line=_text(part, row, Field.LAST_LINE) or None,
        message=_text(part, row, Field.LAST_WORDS),
        rank=rank,
        stack=_text(part, row, Field.PYTHON_STACK).splitlines(),
    )


def _thread(part: Part, row: Rows, rank: int) -> ThreadStack:
    return ThreadStack(
        rank=rank,
        thread=part.tracks[part.events.track[row[0]]].name.partition(" · ")[0],
        is_main=bool(part.field(Field.IS_MAIN_THREAD, row).values[0]),
        line=part.name(row[0]),
        stack=_text(part, row, Field.PYTHON_STACK).splitlines(),
        is_asleep=bool(part.field(Field.ASLEEP, row).values[0]),
        unchanged_ns=int(part.field(Field.UNCHANGED_FOR, row).integers(0)[0]),
    )
