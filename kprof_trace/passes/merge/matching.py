"""Matches collectives across ranks that are on one clock, and works out who waited for whom."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kprof_trace.model import intervals
from kprof_trace.model.args import Arg
from kprof_trace.model.columns import Ids, Rows, Table, Times, hash_together, run_ends, run_starts
from kprof_trace.model.part import Part
from kprof_trace.model.tables import CollectiveWaits, Links
from kprof_trace.passes.align.participants import Participants
from kprof_trace.passes.merge import pairing

# The two kernels of a message end together: to within this time, and this share of the time for which both ran.
_TOGETHER_NS, _TOGETHER_SHARE = 20_000, 0.1


@dataclass(frozen=True, eq=False)
class Matches(Table):
    """One row for each participant of a matched collective."""

    member: Rows
    participant: Rows  # an index among that member's participants
    row: Rows
    message: Rows  # as in `Participants`
    collective: Ids
    wait: Times
    transfer: Times
    tail: Times  # as in `ParallelRanges`
    last_rank: Ids
    ranks: Ids  # how many take part
    arrow_in: Ids  # link ids, or 0
    arrow_out: Ids


class _Catalogue:
    """The collectives seen so far, each described by its first participant."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self.key, self.start, self.end = (np.zeros(0, np.int64) for _ in range(3))

    def enter(self, participants: Participants, slack: int) -> Rows:
        """Return each participant's collective. Partners share a key, overlap, and end nearest each other."""
        key, start, end = hash_together(participants.key, participants.sequence), participants.start, participants.end
        collective = intervals.nearest(self.key, self.end, key, end)
        rows = np.flatnonzero(collective >= 0)
        found = collective[rows]
        is_mutual = intervals.nearest(key, end, self.key[found], self.end[found]) == rows
        overlap = np.minimum(end[rows], self.end[found]) - np.maximum(start[rows], self.start[found])
        # Clock error can separate two short participants, but cannot join a long collective's end to the next one's
        # start.
        apart = np.abs(end[rows] - self.end[found])
        meets = (overlap >= slack) | ((overlap >= -slack) & (apart <= 2 * slack))
        # The stages of a pipeline wait at the same time, each for another peer, so overlap alone shows nothing there.
        if self._ranks > 2:
            is_together = apart <= 2 * slack + _TOGETHER_NS + _TOGETHER_SHARE * overlap
            meets &= is_together | ~participants.is_exchange[rows]
        collective[rows[~(is_mutual & meets)]] = -1

        new = collective < 0
        collective[new] = len(self.key) + np.arange(new.sum())
        self.key = np.append(self.key, key[new])
        self.start, self.end = np.append(self.start, start[new]), np.append(self.end, end[new])
        return collective


def match(
    members: Sequence[Participants], rank_numbers: Sequence[int], clock_errors: Sequence[int], ids_taken: int
) -> Matches:
    every = Participants.concat(members)
    member = np.repeat(np.arange(len(members)), list(map(len, members)))
    participant = np.concatenate([np.arange(len(own)) for own in members])
    rank, start = np.array(rank_numbers, np.int64)[member], every.start - every.lead
    catalogue, collective = _Catalogue(len(set(rank_numbers))), np.zeros(len(every), np.int64)
    plain = (own.take(own.direction == 0) for own in members)
    collective[every.direction == 0] = np.concatenate(list(map(catalogue.enter, plain, clock_errors)))

    # A pair is numbered after its send, and so is a message with no partner.
    send, receive = pairing.pair(every, rank, np.array(clock_errors, np.int64)[member])
    collective[every.direction != 0] = len(catalogue.start) + np.flatnonzero(every.direction != 0)
    collective[receive] = collective[send]
    first_start = np.append(catalogue.start, start)
    # A host's send lasts until its wait(), however long ago it was received.
    tail = np.zeros(len(every), np.int64)
    tail[send] = np.clip(every.end[send] - every.end[receive], 0, (every.end - every.start)[send])
    end = every.end - tail * ~every.on_device

    # Order collectives by time, and their participants by arrival. Arrows follow that order, to the last rank.
    order = np.lexsort((member, start, collective, first_start[collective]))
    has_partners = np.bincount(collective)[collective[order]] > 1
    order = order[has_partners]
    arrives_first, arrives_last = run_starts(collective[order]), run_ends(collective[order])
    number = np.cumsum(arrives_first) - 1
    last_arrival = order[arrives_last][number]
    wait = np.maximum(np.minimum(start[last_arrival], end[order]) - every.start[order], 0)
    link = np.arange(1, len(order) + 1) + ids_taken
    return Matches(
        member=member[order],
        participant=participant[order],
        row=every.row[order],
        message=every.message[order],
        collective=number + ids_taken,
        wait=wait,
        transfer=end[order] - every.start[order] - wait,
        tail=(every.end - end)[order],
        last_rank=rank[last_arrival],
        ranks=np.bincount(number)[number],
        arrow_in=np.where(arrives_first, 0, link - 1),
        arrow_out=np.where(arrives_last, 0, link),
    )


def with_matches(matches: Matches, part: Part) -> Part:
    """Put these matches on their rows, in place of any from an earlier merge."""
    links = Links.concat(
        [Links.of(matches.row, matches.arrow_in, False), Links.of(matches.row, matches.arrow_out, True)]
    )
    messages, ranges = matches.take(matches.message >= 0), part.parallel_ranges
    link, tail = ranges.link.copy(), ranges.tail.copy()
    link[messages.message], tail[messages.message] = messages.collective, messages.tail

    # A kernel that carries several messages waits for the last of their peers.
    matches = matches.take(np.lexsort((matches.wait, matches.row)))
    matches = matches.take(run_ends(matches.row))
    rows = matches.row
    shown = {
        "collective": matches.collective,
        "wait_ns": matches.wait,
        "transfer_ns": matches.transfer,
        "last rank": matches.last_rank,
    }
    part = part.with_args(rows, {key: Arg.of(values) for key, values in shown.items()})
    earlier = part.waits.take(~np.isin(part.waits.row, rows))
    waits = CollectiveWaits.of(rows, matches.wait, matches.last_rank, matches.ranks, matches.collective)
    return replace(
        part,
        links=links.take(links.id > 0),
        waits=CollectiveWaits.concat([earlier, waits]),
        parallel_ranges=replace(ranges, link=link, tail=tail),
    )
