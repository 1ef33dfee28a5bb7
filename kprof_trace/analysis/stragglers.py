"""Which rank the others waited for, what that cost, and what it was doing instead."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from kprof_trace.model import intervals, operators
from kprof_trace.model.columns import Column, groups, reduce_by
from kprof_trace.model.communication import LAST_RANK, WAITING
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part
from kprof_trace.model.timeline import Rank, Timeline

KEYS = ["rank", "collectives", "wait_ns", "wait_ns_per_step", "doing", "doing_ns", "cause", "cause_ns"]
_LEAST_SHARE = 0.1  # of the wait, for an activity to be named
_EXPLAINED = 4  # stragglers whose parts are read again, to see what they were doing


class Waits:
    """Collects the waiting times that a merge put on collectives."""

    def __init__(self) -> None:
        self._spans: dict[int, dict[int, list[tuple[Column, Column]]]] = defaultdict(lambda: defaultdict(list))
        self._late: Counter[int] = Counter()
        self._steps: Counter[int] = Counter()
        self._activities: dict[int, Counter[str]] = defaultdict(Counter)

    def add(self, rank: Rank, part: Part) -> None:
        number = rank.number or 0
        self._steps[number] += len(part.steps)
        if part.pool.find(LAST_RANK) < 0:
            return
        rows = part.rows(Kind.KERNEL | Kind.RANGE | Kind.OPERATOR)
        last, waiting = part.arg(LAST_RANK, rows).integers(), part.arg(WAITING, rows).integers()
        for late, members in groups(np.where(waiting >= 0, last, -1)):
            start = part.events.start[rows[members]]
            if late == number:
                self._late[late] += len(members)
            elif late >= 0:
                self._spans[late][number].append((start, start + waiting[members]))
        self._activities[number] += _own_times(part)

    def stragglers(self, timeline: Timeline) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        for late, by_waiter in self._spans.items():
            # One rank can wait in several collectives at once, and that costs it only once.
            waits = [intervals.union_length(*_joined(spans)) for spans in by_waiter.values()]
            if wait := round(sum(waits) / len(waits)):
                per_step = round(wait / self._steps[late]) if self._steps[late] else None
                rows.append(
                    dict.fromkeys(KEYS) | dict(zip(KEYS, (late, self._late[late], wait, per_step), strict=False))
                )
        rows.sort(key=lambda row: (-row["wait_ns"], row["rank"]))
        for row in rows[:_EXPLAINED]:
            row |= self._explain(timeline, row["rank"], row["wait_ns"])
        return rows

    def _explain(self, timeline: Timeline, late: int, wait: int) -> dict[str, Any]:
        """`doing` filled most of the time that others waited. `cause` is what took it longest beyond the others,
        which may have been earlier in the step."""
        waited = _joined([span for spans in self._spans[late].values() for span in spans])
        meanwhile: Counter[str] = Counter()
        for rank in timeline.ranks:
            for part in rank.load() if (rank.number or 0) == late else ():
                meanwhile += _own_times(part, waited)
        others = [times for number, times in self._activities.items() if number != late]
        excess = Counter(
            {name: time - int(np.median([o[name] for o in others])) for name, time in self._activities[late].items()}
        )
        found: dict[str, Any] = {}
        for key, times in (("doing", meanwhile), ("cause", +excess)):
            for name, time in times.most_common(1):
                if time >= _LEAST_SHARE * wait:
                    found |= {key: name, f"{key}_ns": time}
        return found


def _joined(spans: list[tuple[Column, Column]]) -> tuple[Column, Column]:
    return np.concatenate([start for start, _ in spans]), np.concatenate([end for _, end in spans])


def _own_times(part: Part, within: tuple[Column, Column] | None = None) -> Counter[str]:
    """Time by name in ranges, garbage collections and operators outside any range, less that in their children."""
    ranges = part.named(
        part.rows(Kind.RANGE | Kind.GC), lambda name: not name.startswith(("ProfilerStep#", "gloo:", "nccl:"))
    )
    top = part.named(part.rows(Kind.OPERATOR), lambda name: not name.startswith("ProfilerStep#"))
    top = operators.outermost(part, top)
    rows = np.concatenate([ranges, top[operators.holding(part, ranges, top) < 0]])
    start, end = part.events.start[rows], part.events.end[rows]
    length = (
        end - start
        if within is None
        else intervals.covered_until(*within, end) - intervals.covered_until(*within, start)
    )
    own = length - reduce_by(np.add, operators.enclosing(part, rows), length, len(rows) + 1)[:-1]
    return Counter({part.pool.text(name): int(own[members].sum()) for name, members in groups(part.events.name[rows])})
