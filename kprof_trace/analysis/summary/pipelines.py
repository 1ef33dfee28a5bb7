"""Recognises pipelines from their structure alone, whichever library runs them, and measures their stages.

A rank is *fed* by another if, in most steps, it computes next to nothing until that one's first result arrives. A
pipeline is a chain of ranks that feed each other. In ring attention or a halo exchange every rank computes first, so
none is fed.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kprof_trace.analysis.index import Index
from kprof_trace.analysis.stragglers import RankId
from kprof_trace.knowledge.collectives import POINT_TO_POINT
from kprof_trace.model import activity, intervals, training
from kprof_trace.model.activity import Activity
from kprof_trace.model.columns import (
    FOREVER,
    Ids,
    Mask,
    Rows,
    Table,
    Times,
    column,
    groups,
    marked,
    pick,
    reduce_by,
    run_starts,
)
from kprof_trace.model.kinds import Trait
from kprof_trace.model.parallel import Purpose
from kprof_trace.model.part import Part

_FED_SHARE = 0.25  # of what its feeder computed first, that a rank may compute before it is fed
_RESULT_SHARE = 0.001  # of its step's computing, that a rank must have done for a message to be a result
_NEXT_SHARE = 0.1  # of the computing before a stage's first result, that makes a later message another microbatch's
_LEAST_MATCHED = 0.75  # of a stage's messages, or else some of its neighbours are not in the trace
_SAME_STEP = 0.25  # the share by which the steps of one pipeline's stages may differ in length


@dataclass(frozen=True, eq=False)
class _Messages(Table):
    """A rank's sends and receives in its whole steps, in the order of their calls."""

    link: Ids = column(np.int64)  # -1 if it has no partner
    step: Ids = column(np.int64)  # its number
    direction: Ids = column(np.int8)  # 1 for a send, -1 for a receive, and 0 if that is unknown
    is_early: Mask = column(np.bool_)  # it may be a receive, and came before the step's first send
    after_backward: Mask = column(np.bool_)
    computed: Times = column(np.int64)  # in its step, before it was sent or by the time that it was received
    to_compute: Times = column(np.int64)  # in all of its step


@dataclass(frozen=True, eq=False)
class StageSteps(Table):
    number: Ids = column(np.int64)  # -1 for a whole part, if it has no steps
    time: Times = column(np.int64)
    compute: Times = column(np.int64)
    for_messages: Times = column(np.int64)  # the waiting in sends and receives that no work hides
    around: Times = column(np.int64)  # and in collectives before the first message or after the last


class PartMessages(NamedTuple):
    rank: RankId
    messages: _Messages
    steps: StageSteps

    @classmethod
    def of(cls, index: Index) -> PartMessages:
        rank, (rows, link, direction) = RankId.of(index.rank), _exchanges(index.part)
        if not (link >= 0).any():
            return cls(rank, _Messages.of(), StageSteps.of())
        return cls(rank, *_measured(index.part, rows, link, direction))


class Pipeline(NamedTuple):
    ranks: list[RankId]  # of its stages, in order
    steps: list[StageSteps]
    microbatches: int
    chunks: int  # of the model on each stage, in an interleaved schedule
    is_counted: bool  # otherwise the microbatches are estimated from times
    is_whole: bool  # its stages' messages are matched, and their steps agree


def find(parts: Sequence[PartMessages]) -> list[Pipeline]:
    of_rank: dict[RankId, list[PartMessages]] = defaultdict(list)
    for part in parts:
        if len(part.messages):
            of_rank[part.rank].append(part)
    if not of_rank:
        return []
    ranks = list(of_rank)
    steps = [StageSteps.concat([part.steps for part in own]) for own in of_rank.values()]
    messages = [_Messages.concat([part.messages for part in own]) for own in of_rank.values()]
    every, owner = _Messages.concat(messages), np.repeat(np.arange(len(ranks)), list(map(len, messages)))
    order = np.argsort(every.link, kind="stable")
    firsts = np.flatnonzero((every.link[order[:-1]] == every.link[order[1:]]) & (every.link[order[1:]] >= 0))
    other = np.full(len(every), -1)
    other[order[firsts]], other[order[firsts + 1]] = order[firsts + 1], order[firsts]
    peers = np.split(pick(owner, other), np.cumsum(list(map(len, messages)))[:-1])

    found = []
    for chain in _chains(_feeders(every, owner, other, list(map(len, steps)))):
        first, last = chain[0], chain[-1]
        sent = _results(messages[first].take(peers[first] == chain[1]))
        looped = _results(messages[last].take(peers[last] == first))
        count = sent - looped if sent > looped and sent % (sent - looped) == 0 else sent
        times = [np.median(steps[stage].time) for stage in chain]
        is_whole = min(times) >= (1 - _SAME_STEP) * max(times)
        is_whole &= all((peers[stage] >= 0).mean() >= _LEAST_MATCHED for stage in chain)
        counts = (count, sent // count, True) if count else (_estimated_microbatches(messages[first]), 1, False)
        found.append(Pipeline([ranks[at] for at in chain], [steps[at] for at in chain], *counts, bool(is_whole)))
    return found


def stages(pipelines: Sequence[Pipeline]) -> dict[RankId, int]:
    """Return the stage of each rank that is in a pipeline. Only ranks of one stage are meant to do the same work."""
    return {rank: stage for pipeline in pipelines for stage, rank in enumerate(pipeline.ranks)}


def _feeders(every: _Messages, owner: Ids, other: Rows, step_counts: list[int]) -> dict[int, int]:
    theirs = every.take(other)
    feeds = (other >= 0) & every.is_early & (theirs.computed > _RESULT_SHARE * theirs.to_compute)
    feeds &= (every.computed <= _FED_SHARE * theirs.computed) & (every.computed < every.to_compute)
    rows = np.flatnonzero(feeds)
    rows = rows[run_starts(owner[rows], every.step[rows])]
    votes = Counter(zip(owner[rows].tolist(), owner[other[rows]].tolist(), strict=True))
    return {fed: feeder for (fed, feeder), count in votes.items() if 2 * count >= step_counts[fed]}


def _chains(feeders: dict[int, int]) -> Iterator[list[int]]:
    """A rank that feeds several hands out work, and is no stage."""
    fed: dict[int, list[int]] = defaultdict(list)
    for rank, feeder in feeders.items():
        fed[feeder].append(rank)
    for first in sorted(fed.keys() - feeders.keys()):
        chain = [first]
        while len(fed[chain[-1]]) == 1:
            chain += fed[chain[-1]]
        if not fed[chain[-1]]:
            yield chain


def _results(own: _Messages) -> int:
    """Count the results of forward passes that are sent in a usual step. One may take several messages."""
    own = own.take((own.direction > 0) & ~own.after_backward & (own.computed > _RESULT_SHARE * own.to_compute))
    counts = [
        1 + int((np.diff(own.computed[rows]) > _NEXT_SHARE * own.computed[rows[0]]).sum())
        for _, rows in groups(own.step)
    ]
    return sorted(counts)[len(counts) // 2] if counts else 0


def _estimated_microbatches(own: _Messages) -> int:
    """The first stage runs one forward pass before its first message, and one backward pass after its last."""
    counts = [
        own.to_compute[rows[0]] / max(own.computed[rows[0]] + own.to_compute[rows[0]] - own.computed[rows[-1]], 1)
        for _, rows in groups(own.step)
    ]
    return max(round(float(np.median(counts))), 1)


def _exchanges(part: Part) -> tuple[Rows, Ids, Ids]:
    """Return the event, the link and the direction of each message, with those that are known only by a kernel."""
    stated, found, waits = part.parallel_ranges.messages, part.collectives, part.waits
    bare = part.lacking(Trait.ALL_TO_ALL, found.row[part.map_texts(found.operation, POINT_TO_POINT.__contains__, bool)])
    bare = bare[~np.isin(bare, stated.row)]
    pairs = waits.take((waits.ranks == 2) & np.isin(waits.row, bare))
    alone = bare[~np.isin(bare, waits.row)]
    rows = np.concatenate([stated.row, pairs.row, alone])
    link = np.concatenate([stated.link, pairs.collective, np.full(len(alone), -1)])
    direction = np.append(np.where(stated.purpose == Purpose.SEND, 1, -1), np.zeros(len(rows) - len(stated), int))
    return rows, link, direction


def _measured(part: Part, rows: Rows, link: Ids, direction: Ids) -> tuple[_Messages, StageSteps]:
    events, work, doing = part.events, training.computing(part), activity.of_part(part)
    whole = [(s.number, s.start, s.start + s.queued_at_start, s.end + s.queued_at_end) for s in part.steps]
    first, last = part.span() or (0, 0)
    number, called, start, end = np.array(whole or [(-1, first, first, last)], np.int64).T
    is_kept = np.array([not step.cut_short for step in part.steps] or [True])
    issued, step = training.issue_times(part, rows), events.step[rows] if part.steps else np.zeros(len(rows), int)
    order = np.lexsort((events.start[rows], issued))
    order = order[(step[order] >= 0) & is_kept[step[order]]]
    rows, link, direction, issued, step = (cells[order] for cells in (rows, link, direction, issued, step))

    ran, until = activity.communication(part, rows), np.append(0, np.cumsum(events.duration[work.row]))
    done = np.searchsorted(work.issued, issued)
    sent_after = until[done] - until[np.searchsorted(work.issued, called)][step]
    received_after = doing.time_in(Activity.COMPUTE, start[step], np.maximum(ran.end, start[step]))
    compute = doing.time_in(Activity.COMPUTE, start, end)
    first_send = reduce_by(np.minimum, step[direction > 0], ran.start[direction > 0], len(number), FOREVER)
    messages = _Messages.of(
        link=link,
        step=number[step],
        direction=direction,
        is_early=np.where(direction == 0, run_starts(step), (direction < 0) & (ran.end <= first_send[step])),
        after_backward=pick(work.of_pass, done - 1) == training.Pass.BACKWARD,
        computed=np.where(direction < 0, received_after, sent_after),
        to_compute=compute[step],
    )

    # A GPU is idle while its host waits for a message.
    free = doing.take(np.isin(doing.activity, (Activity.WAITING, Activity.IDLE)))
    for_messages = np.zeros(len(number), np.int64)
    if len(rows):
        waited = intervals.joined(ran.start, ran.arrival)
        bounds = np.sort(np.concatenate([*waited, start, end]))
        is_waiting = intervals.time_covered(*waited, bounds[:-1], bounds[1:]) > 0
        exposed = np.append(
            0, np.cumsum(intervals.time_covered(free.start, free.end, bounds[:-1], bounds[1:]) * is_waiting)
        )
        for_messages = exposed[np.searchsorted(bounds, end)] - exposed[np.searchsorted(bounds, start)]
    opened = np.clip(reduce_by(np.minimum, step, ran.start, len(number), FOREVER), start, end)
    closed = np.clip(reduce_by(np.maximum, step, ran.end, len(number), -FOREVER), opened, end)
    around = doing.time_in(Activity.WAITING, start, opened) + doing.time_in(Activity.WAITING, closed, end)
    steps = StageSteps.of(number, end - start, compute, for_messages, around)
    return messages, steps.take(marked(step, len(number)))
