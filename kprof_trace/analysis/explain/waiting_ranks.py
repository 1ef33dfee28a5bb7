"""Finds a collective or a message in which ranks wait for one that never arrived.

With a library that communicates on the host, such as gloo, a waiting rank is seen inside the call. One that queues it
on a device, such as NCCL, returns at once, so there we compare the ranks' counts of their calls.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kprof_trace.knowledge import collectives
from kprof_trace.model.columns import Rows, pick
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.model.tables import Collectives
from kprof_trace.passes.enrich.steps import step_at

# A wait is a hang if it is at least this long, and this many times a usual step or collective.
MIN_NS, MIN_TIMES = 500_000_000, 5
_OF_ALL_RANKS = collectives.END_TOGETHER | {"broadcast", "reduce", "gather", "scatter"}
_PARTNERS = {"send": "recv", "recv": "send"}


class _Waiting(NamedTuple):
    operation: str
    start: int
    waited_ns: int
    has_ended: bool = False  # it ended but nothing followed it, as when it fails because a rank has died


class _Call(NamedTuple):
    """A collective or a message that a rank gave to a device."""

    operation: str
    start: int
    number: int  # within its group. torch counts a rank's messages together, whoever their peer is
    peer: int
    step: int | None


@dataclass(frozen=True)
class Situation:
    """What a rank was doing at the end of a part."""

    start: int
    end: int
    is_sudden: bool  # it was dumped, killed or interrupted
    runs_on: bool  # the job went on after the dump
    inside: _Waiting | None  # the host-side collective that it is in
    last_collective_end: int
    last_step_end: int
    issued: dict[str, list[_Call]]  # by group
    members: dict[str, set[int]]  # likewise, as far as the trace lists them
    doing: str  # the innermost slices that are open on its main thread
    is_working: bool
    usual_ns: int  # the median step, or else the median collective


@dataclass(frozen=True)
class RankInHang:
    rank: int
    collective: str | None  # the other collective that it waits in, if any
    doing: str | None  # the innermost slices that it is in
    is_working: bool  # it ran something just before its trace ends
    ends_earlier_ns: int  # how much sooner its trace ends than those of the waiting ranks


@dataclass(frozen=True)
class Wait:
    collective: str | None
    group: str | None
    number: int | None
    waited_ns: int  # by the rank that came first
    waiting: list[int]
    absent: list[RankInHang]


def situation_of(part: Part) -> Situation:
    events, on_host = part.events, part.rows(Kind.OPERATOR | Kind.RANGE)
    runs_on = part.field(Field.RUNS_ON, np.flatnonzero(events.instant))
    end, is_snapshot = int(events.end.max()), bool(runs_on.present.any())
    still_open = part.having(Trait.LEFT_OPEN, on_host)
    own = part.collectives.take(events.are(Kind.OPERATOR | Kind.RANGE, part.collectives.row))
    finished = own.row[~np.isin(own.row, still_open)]
    usual = [step.time for step in part.steps] or events.duration[finished].tolist() or [0]
    doing, is_working = _main_thread(part, on_host, still_open, end) if is_snapshot or len(still_open) else ("", False)
    issued, members = _issued(part, on_host) if is_snapshot else ({}, {})
    return Situation(
        start=int(events.start.min()),
        end=end,
        is_sudden=is_snapshot or bool(len(still_open)),
        runs_on=bool(runs_on.values[runs_on.present].any()),
        inside=_waiting_on_host(part, own, still_open),
        last_collective_end=int(events.end[own.row].max(initial=0)),
        last_step_end=part.steps[-1].end if part.steps else 0,
        issued=issued,
        members=members,
        doing=doing,
        is_working=is_working,
        usual_ns=int(np.median(usual)),
    )


def _waiting_on_host(part: Part, own: Collectives, still_open: Rows) -> _Waiting | None:
    """Return the longest wait in a collective. One that began before the job's last progress is not blocking it."""
    events, is_open = part.events, np.isin(own.row, still_open)
    start = events.start[own.row] - part.field(Field.BEGAN_EARLIER, own.row).integers(0)
    progress = max([0, *(step.end for step in part.steps), *start[~is_open].tolist()])
    if not len(candidates := np.flatnonzero(start >= progress)):
        return None
    waited = events.end[own.row] - start
    at = candidates[np.argmax(waited[candidates])]
    return _Waiting(part.pool.text(own.operation[at]), int(start[at]), int(waited[at]), not is_open[at])


def _main_thread(part: Part, on_host: Rows, still_open: Rows, end: int) -> tuple[str, bool]:
    """Return the innermost open slices of the main thread, and whether it has started one recently.

    The main thread is the one that issues collectives, or else the one that has been stuck longest.
    """
    events, issuers = part.events, part.named(on_host, collectives.is_collective_operator)
    entered = {int(events.track[row]): int(events.start[row]) for row in part.in_time_order(still_open)}
    if not len(issuers) and not entered:
        return "", False
    track = events.track[part.in_time_order(issuers)[-1]] if len(issuers) else min(entered, key=entered.__getitem__)
    stack = part.in_time_order(still_open[events.track[still_open] == track])
    own = on_host[events.track[on_host] == track]
    is_working = end - int(events.start[own].max()) < MIN_NS // 2
    return " > ".join(map(part.name, stack[-3:].tolist())), is_working


def _issued(part: Part, on_host: Rows) -> tuple[dict[str, list[_Call]], dict[str, set[int]]]:
    rows = part.in_time_order(on_host[part.field(Field.COLLECTIVE_GROUP, on_host).present])
    names, groups, lists = (
        part.map_texts(part.field(key, rows).text_ids(), str).tolist()
        for key in (Field.COLLECTIVE_NAME, Field.COLLECTIVE_GROUP, Field.COLLECTIVE_MEMBERS)
    )
    numbers, sources, destinations = (
        part.field(key, rows).integers() for key in (Field.COLLECTIVE_NUMBER, Field.SOURCE_RANK, Field.DESTINATION_RANK)
    )
    start, steps = part.events.start[rows], [None] * len(rows)
    if part.steps:
        under_way = np.where(start >= part.steps[-1].end, part.steps[-1].number + 1, -1)
        steps = np.maximum(
            pick(np.array([step.number for step in part.steps]), step_at(part.steps, start)), under_way
        ).tolist()
    columns = start.tolist(), numbers.tolist(), np.maximum(sources, destinations).tolist(), steps
    issued: dict[str, list[_Call]] = defaultdict(list)
    for group, call in zip(groups, map(_Call, map(collectives.operation_of, names), *columns), strict=True):
        issued[group].append(call)
    listed = {group: text for group, text in zip(groups, lists, strict=True) if text}
    return dict(issued), {group: set(map(int, re.findall(r"\d{1,9}", text))) for group, text in listed.items()}


def find(seen: dict[int, Situation]) -> Wait | None:
    """Of several waits, return the one for a rank that itself waits for none, since the others follow from that."""
    if not any(own.is_sudden for own in seen.values()):
        return None
    threshold = max(MIN_NS, MIN_TIMES * int(np.median([own.usual_ns for own in seen.values()])))
    found = [*_on_hosts(seen, threshold), *_in_collectives(seen, threshold), *_in_messages(seen, threshold)]
    waits_in = {rank: wait.collective for wait in found for rank in wait.waiting}
    found = [
        replace(wait, absent=[replace(one, collective=one.collective or waits_in.get(one.rank)) for one in wait.absent])
        for wait in found
    ]
    return max(found, key=lambda wait: (any(not one.collective for one in wait.absent), wait.waited_ns), default=None)


def _is_absent(own: Situation, since: int, threshold: int) -> bool:
    """A rank that was dumped soon after a wait began, or before, may have arrived after its dump."""
    return not own.runs_on or own.end - since >= threshold


def _on_hosts(seen: dict[int, Situation], threshold: int) -> Iterator[Wait]:
    inside = {rank: own.inside for rank, own in seen.items() if own.inside and own.inside.waited_ns >= threshold // 2}
    first = max(inside.values(), key=lambda one: one.waited_ns, default=None)
    if first is None or first.waited_ns < threshold:
        return
    waiting = sorted(rank for rank, own in inside.items() if own.operation == first.operation)
    # A collective that ended was only slow, unless some rank was in no collective during its second half.
    halfway = first.start + first.waited_ns // 2
    if first.has_ended and all(own.last_collective_end > halfway for own in seen.values()):
        return
    others = {rank: inside[rank].operation if rank in inside else None for rank in sorted(seen.keys() - waiting)}
    # Those that were dumped later, and have ended a step since, did arrive.
    last_seen = max(seen[rank].end for rank in waiting)
    absent = [
        _absent(seen, rank, waiting, operation)
        for rank, operation in others.items()
        if _is_absent(seen[rank], first.start, threshold)
        and not (seen[waiting[0]].runs_on and min(seen[rank].last_step_end, seen[rank].last_collective_end) > last_seen)
    ]
    if absent or not others:
        yield Wait(first.operation, None, None, first.waited_ns, waiting, absent)


def _in_collectives(seen: dict[int, Situation], threshold: int) -> Iterator[Wait]:
    for group in sorted({group for own in seen.values() for group in own.issued}):
        calls = {
            rank: [call for call in own.issued.get(group, ()) if call.operation in _OF_ALL_RANKS and call.number >= 0]
            for rank, own in seen.items()
        }
        calls = {rank: own for rank, own in calls.items() if own}
        members = set[int]().union(*(own.members.get(group, ()) for own in seen.values()))
        reached = {rank: max(call.number for call in own) for rank, own in calls.items()}
        # A member with no call has missed those that the others made well after its trace began.
        for rank in sorted((members & seen.keys()) - calls.keys()):
            since = seen[rank].start + seen[rank].usual_ns
            missed = [call.number for own in calls.values() for call in own if call.start > since]
            reached |= {rank: min(missed) - 1} if missed else {}
        number = min(reached.values(), default=0) + 1
        arrived = {rank: call for rank, own in sorted(calls.items()) for call in own[::-1] if call.number == number}
        absent = [rank for rank in sorted(reached) if reached[rank] < number]
        yield from _wait(seen, arrived, absent, group, number, threshold)


def _in_messages(seen: dict[int, Situation], threshold: int) -> Iterator[Wait]:
    """Count each pair's messages from the last step that the waiting rank began, or else from when both are seen."""
    for rank, own in seen.items():
        channels: dict[tuple[str, str, int], list[_Call]] = defaultdict(list)
        for group, calls in own.issued.items():
            for call in calls:
                if call.operation in _PARTNERS and call.peer in seen and call.peer != rank:
                    channels[group, call.operation, call.peer].append(call)
        for (group, operation, peer), calls in channels.items():
            theirs = seen[peer].issued.get(group, ())
            answers = [call for call in theirs if (call.operation, call.peer) == (_PARTNERS[operation], rank)]
            if (step := calls[-1].step) is not None and step >= 0 and seen[peer].last_step_end:
                calls, answers = ([call for call in side if (call.step or 0) >= step] for side in (calls, answers))
            else:
                since = max(own.start, seen[peer].start)
                calls, answers = ([call for call in side if call.start >= since] for side in (calls, answers))
            if len(calls) > len(answers) and not own.is_working:
                yield from _wait(seen, {rank: calls[len(answers)]}, [peer], group, None, threshold)


def _wait(
    seen: dict[int, Situation],
    arrived: dict[int, _Call],
    absent: list[int],
    group: str,
    number: int | None,
    threshold: int,
) -> Iterator[Wait]:
    if arrived:
        rank, first = max(arrived.items(), key=lambda one: seen[one[0]].end - one[1].start)
        found = [_absent(seen, one, list(arrived)) for one in absent if _is_absent(seen[one], first.start, threshold)]
        if found and (waited := seen[rank].end - first.start) >= threshold:
            yield Wait(first.operation, group, number, waited, list(arrived), found)


def _absent(seen: dict[int, Situation], rank: int, waiting: list[int], collective: str | None = None) -> RankInHang:
    own = seen[rank]
    earlier = min(seen[other].end for other in waiting) - own.end
    has_gone = earlier >= MIN_NS and not own.runs_on
    return RankInHang(rank, collective, own.doing or None, own.is_working and not has_gone, earlier if has_gone else 0)
