"""Pairs each send with its receive, by their order.

A *channel* is all that one rank sends to one peer, or receives from it, in one group and with one tag. A channel's
messages arrive in the order in which they were sent, so two channels pair up one by one. Their times cannot replace
that order, since a host's send lasts until its wait() and a receive may be posted long before its send. But they can
refute a pairing: the two ends of a message must overlap. That settles two things which the trace may not state: where
one rank's window begins in the other's, and which rank a peer's number within an unnamed group stands for.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kprof_trace.model.columns import NO_ROWS, Ids, Mask, Rows, Times, group_ids, groups
from kprof_trace.passes.align.participants import Participants

_UNALIGNED_NS = 1_000_000  # by which clocks may disagree beyond their stated error, if the steps confirm a pairing
_MAX_GUESSES = 64  # channels that are tried for a peer that is not stated, which keeps the time linear
_LEAST_COVERAGE = 0.5  # of the messages in the time that both channels span, for a peer that is not stated


class _Channel(NamedTuple):
    rank: int
    peer: int
    place: int
    rows: Rows  # of the participants, in order
    start: Times  # widened by the error of the rank's clock, as `end` is
    end: Times
    step: Ids
    elements: Ids
    on_device: bool


class _Pairing(NamedTuple):
    sender: _Channel
    receiver: _Channel
    sends: Rows  # of the participants
    receives: Rows


def pair(every: Participants, rank: Ids, clock_error: Times) -> tuple[Rows, Rows]:
    """Return the rows of the sends that have a partner, and those of their receives."""
    is_free, sends, receives = every.direction != 0, [NO_ROWS], [NO_ROWS]
    # With no peer stated, a middle stage's channel mixes its two neighbours. Each pass of training goes to one of them.
    for by_pass in (False, True):
        for senders, receivers in _channels(every, is_free, rank, clock_error, by_pass):
            for found in _unambiguous(list(_pairings(senders, receivers))):
                sends.append(found.sends)
                receives.append(found.receives)
                is_free[found.sends] = is_free[found.receives] = False
        is_free &= (every.peer < 0) & (every.place < 0)
    return np.concatenate(sends), np.concatenate(receives)


def _channels(
    every: Participants, chosen: Mask, rank: Ids, clock_error: Times, by_pass: bool
) -> Iterator[tuple[list[_Channel], list[_Channel]]]:
    """Yield the channels that send and those that receive, for each group and tag."""
    rows = np.flatnonzero(chosen)
    rows = rows[np.argsort((every.start - every.lead)[rows], kind="stable")]
    own = every.take(rows)
    place = np.where(own.peer >= 0, -1, own.place)
    start, end = own.start - own.lead - clock_error[rows], own.end + clock_error[rows]
    for _, shared in groups(group_ids(own.group, own.tag, own.on_device, own.is_backward & by_pass)[0]):
        sides: dict[int, list[_Channel]] = {1: [], -1: []}
        keys = rank[rows[shared]], own.peer[shared], place[shared]
        for _, members in groups(group_ids(own.direction[shared], *keys)[0]):
            first, at = members[0], shared[members]
            number, peer, its_place = (int(cells[first]) for cells in keys)
            columns = rows[at], start[at], end[at], own.step[at], own.elements[at]
            channel = _Channel(number, peer, its_place, *columns, bool(own.on_device[at[0]]))
            sides[int(own.direction[at[0]])].append(channel)
        yield sides[1], sides[-1]


def _pairings(senders: list[_Channel], receivers: list[_Channel]) -> Iterator[_Pairing]:
    """Yield each pairing of two channels that the trace allows."""
    of_rank: dict[int, list[_Channel]] = defaultdict(list)
    for receiver in receivers:
        of_rank[receiver.rank].append(receiver)
    for sender in senders:
        # A number within the group is the rank itself if the group is the whole job, which is the usual case.
        named = of_rank[max(sender.peer, sender.place)]
        named = [one for one in named if max(one.peer, one.place) == sender.rank != one.rank]
        found = [pairing for one in named if (pairing := _by_order(sender, one, is_stated=True))]
        if not found and (sender.peer >= 0 or len(receivers) <= _MAX_GUESSES):
            others = of_rank[sender.peer] if sender.peer >= 0 else receivers
            others = [one for one in others if _may_be_peers(sender, one)]
            found = [pairing for one in others if (pairing := _by_order(sender, one, sender.peer >= 0))]
        yield from found


def _may_be_peers(one: _Channel, other: _Channel) -> bool:
    """A group numbers its ranks from 0, in their order."""
    if one.rank == other.rank or one.peer not in (-1, other.rank) or other.peer not in (-1, one.rank):
        return False
    if one.place > other.rank or other.place > one.rank:
        return False
    places = one.place - other.place
    return min(one.place, other.place) < 0 or 0 < places / (other.rank - one.rank) <= 1


def _by_order(sender: _Channel, receiver: _Channel, is_stated: bool) -> _Pairing | None:
    """Pair two channels, if their times and sizes allow it in just one way."""
    for sends, receives, slack in _ways(sender, receiver, is_stated):
        sent, received = sender.elements[sends], receiver.elements[receives]
        fits = (sent == received) | (np.minimum(sent, received) < 0)
        fits &= receiver.end[receives] + slack >= sender.start[sends]
        if slack >= 0:
            fits &= sender.end[sends] + slack >= receiver.start[receives]
        if len(sends) and fits.all() and (is_stated or len(sends) >= _LEAST_COVERAGE * _in_common(sender, receiver)):
            return _Pairing(sender, receiver, sender.rows[sends], receiver.rows[receives])
    return None


def _ways(sender: _Channel, receiver: _Channel, is_stated: bool) -> Iterator[tuple[Rows, Rows, int]]:
    """Yield ways to pair two channels, the surest first, each with the time by which its pairs may fail to overlap.

    That time is -1 where a send may end any time before its receive begins.
    """
    count, other_count = len(sender.rows), len(receiver.rows)

    def shifted(by: int) -> tuple[Rows, Rows]:
        sends = np.arange(max(-by, 0), min(count, other_count - by))
        return sends, sends + by

    # Send i is receive i + shift, which is none that ended before the send began, nor any that began after it ended.
    ended = np.searchsorted(np.maximum.accumulate(receiver.end), sender.start)
    begun = np.searchsorted(np.maximum.accumulate(receiver.start), sender.end, "right")
    least = int((ended - np.arange(count))[ended > 0].max(initial=1 - count))
    most = int((begun - 1 - np.arange(count))[begun < other_count].min(initial=other_count - 1))
    if least == most:
        yield *shifted(least), 0
    yield *_within_steps(sender.step, receiver.step), _UNALIGNED_NS if is_stated else 0
    if least <= 0 <= most and count == other_count:
        yield *shifted(0), 0
    # A device buffers a small message. A receive that was there first then shows the shift, as it ends with its send.
    if is_stated and sender.on_device and least > most:
        sends, receives = shifted(least)
        if 4 * (receiver.start[receives] <= sender.start[sends]).sum() >= len(sends):
            yield sends, receives, -1


def _within_steps(steps: Ids, other_steps: Ids) -> tuple[Rows, Rows]:
    """Pair by position in each step in which both have as many messages. So a lost event costs only its own step."""
    ids = group_ids(np.append(steps, other_steps))[0]
    own, other = ids[: len(steps)], ids[len(steps) :]
    agrees = np.bincount(own, minlength=len(ids)) == np.bincount(other, minlength=len(ids))
    sends, receives = np.flatnonzero(agrees[own] & (steps >= 0)), np.flatnonzero(agrees[other] & (other_steps >= 0))
    return sends[np.argsort(own[sends], kind="stable")], receives[np.argsort(other[receives], kind="stable")]


def _in_common(one: _Channel, other: _Channel) -> int:
    """Return how many messages the busier of two channels has in the time that both span."""
    first, last = max(one.start[0], other.start[0]), min(one.end.max(), other.end.max())
    return max(int(((side.end >= first) & (side.start <= last)).sum()) for side in (one, other))


def _unambiguous(left: list[_Pairing]) -> Iterator[_Pairing]:
    """Yield the pairings that leave no doubt. A channel with one possible partner takes it from those with several."""

    def ends(found: _Pairing) -> tuple[int, int]:
        return int(found.sender.rows[0]), int(found.receiver.rows[0])

    while left:
        choices = Counter(end for found in left for end in ends(found))
        forced = [found for found in left if min(choices[end] for end in ends(found)) == 1]
        claims = Counter(end for found in forced for end in ends(found))
        if not forced:
            return
        yield from (found for found in forced if max(claims[end] for end in ends(found)) == 1)
        left = [found for found in left if not any(claims[end] for end in ends(found))]
