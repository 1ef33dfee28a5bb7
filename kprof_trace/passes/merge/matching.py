"""Matches collectives across ranks that are on one clock, and works out who waited for whom."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kprof_trace.model import intervals
from kprof_trace.model.args import Arg
from kprof_trace.model.columns import Column, Table, combine, run_starts
from kprof_trace.model.communication import COLLECTIVE, LAST_RANK, TRANSFER, WAITING, Collectives
from kprof_trace.model.part import Links, Part


@dataclass(frozen=True, eq=False)
class Matches(Table):
    """One row for each rank's share of a matched collective."""

    member: Column
    index: Column  # into that member's collectives
    collective: Column
    waiting: Column
    transfer: Column
    last_rank: Column
    arrow_in: Column  # link ids, or 0
    arrow_out: Column


def match(members: Sequence[Collectives], numbers: Sequence[int], slack: Sequence[int]) -> Matches:
    """Shares of one collective are alike, end nearest each other, and overlap to within the clocks' `slack`."""
    keys, starts, ends = (np.zeros(0, np.int64) for _ in range(3))  # of each collective's first share
    found = []
    for ours, allowed in zip(members, slack, strict=True):
        key = combine(ours.key, ours.sequence)
        collective = intervals.nearest(keys, ends, key, ours.end)
        rows = np.flatnonzero(collective >= 0)
        mutual = intervals.nearest(key, ours.end, keys[collective[rows]], ends[collective[rows]]) == rows
        overlap = np.minimum(ours.end[rows], ends[collective[rows]]) - np.maximum(
            ours.start[rows], starts[collective[rows]]
        )
        collective[rows[~mutual | (overlap < -allowed)]] = -1
        new = collective < 0
        collective[new] = len(keys) + np.arange(new.sum())
        keys, starts, ends = (
            np.append(keys, key[new]),
            np.append(starts, ours.start[new]),
            np.append(ends, ours.end[new]),
        )
        found.append(collective)

    collective, start, end = (np.concatenate(c) for c in (found, [m.start for m in members], [m.end for m in members]))
    member = np.repeat(np.arange(len(members)), [len(ours) for ours in members])
    index = np.concatenate([np.arange(len(ours)) for ours in members])
    # Arrows follow the order of arrival, so each chain ends at the rank that came last.
    order = np.lexsort((member, start, collective, starts[collective]))
    order = order[np.bincount(collective)[collective[order]] > 1]
    first = run_starts(collective[order])
    number, final = np.cumsum(first) - 1, np.roll(first, -1)
    last = order[final][number]
    waiting = np.minimum(start[last], end[order]) - start[order]
    links = np.arange(1, len(order) + 1)
    return Matches(
        member[order],
        index[order],
        number,
        waiting,
        end[order] - start[order] - waiting,
        np.array(numbers, np.int64)[member[last]],
        np.where(first, 0, links - 1),
        np.where(final, 0, links),
    )


def show(part: Part, rows: Column, matches: Matches) -> Part:
    """Put matches on these rows, in place of any from an earlier merge."""
    columns = {
        COLLECTIVE: matches.collective,
        WAITING: matches.waiting,
        TRANSFER: matches.transfer,
        LAST_RANK: matches.last_rank,
    }
    part = part.with_args(rows, {key: Arg.of(values) for key, values in columns.items()})
    links = Links.concat([Links.of(rows, matches.arrow_in, False), Links.of(rows, matches.arrow_out, True)])
    return part.with_same_kinds(links=links.take(links.id > 0))
