"""Collectives by kind, group and size: their time, how much of it is waiting, and their bandwidth."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kprof_trace.analysis.index import Index
from kprof_trace.analysis.summary.question import Query, Question
from kprof_trace.knowledge.collectives import GATHERS, POINT_TO_POINT, bus_factor
from kprof_trace.model import activity
from kprof_trace.model.columns import Amounts, Column, Ids, exact_sum, group_ids, groups, marked, pick
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.tables import Collectives


@dataclass(frozen=True)
class CollectiveRow:
    """Calls and times are summed over ranks."""

    name: str
    group: str | None
    group_size: int | None
    bytes: int | None  # of one message
    calls: int
    total_ns: int
    wait_ns: int | None  # for the last rank, in the calls that a merge matched across ranks
    transfer_ns: int | None  # the rest of those calls
    algorithm_bytes_per_s: float | None
    bus_bytes_per_s: float | None
    includes_wait: bool  # waiting cannot be told from transfer, so the rates are lower bounds


class _Key(NamedTuple):
    name: str
    group: str | None
    group_size: int | None
    bytes: int | None


@dataclass
class _CollectiveSums:
    calls: int = 0
    total_ns: int = 0
    matched: int = 0
    wait_ns: int = 0
    transfers: int = 0  # calls that were still running when the last rank arrived
    transfer_ns: int = 0
    saw_every_rank: bool = True


class CollectiveTimes(Question):
    def __init__(self, query: Query) -> None:
        self._wanted = query.filter
        self._times: dict[_Key, _CollectiveSums] = defaultdict(_CollectiveSums)

    def add(self, index: Index) -> None:
        part, events, text = index.part, index.part.events, index.part.pool.text
        found = self._matching(index, part.collectives.take(~events.have(Trait.IMPLAUSIBLE, part.collectives.row)))
        if not len(found):
            return

        operation, group, size, _, message = message_sizes(index, found)
        in_waits = index.positions_in(part.waits.row)[found.row]
        wait, seen = (pick(cells.astype(np.int64), in_waits) for cells in (part.waits.wait, part.waits.ranks))
        duration = activity.communication(part, found.row).duration
        columns = operation, group, size, message
        for _, members in groups(group_ids(*columns)[0]):
            name, group_name, ranks, moved = (int(cells[members[0]]) for cells in columns)
            key = _Key(text(name), text(group_name) or None, ranks or None, moved if moved >= 0 else None)
            times, matched = self._times[key], members[wait[members] >= 0]
            times.calls += len(members)
            times.total_ns += exact_sum(duration[members])
            times.matched += len(matched)
            times.wait_ns += exact_sum(wait[matched])
            times.transfers += int((duration[matched] > wait[matched]).sum())
            times.transfer_ns += exact_sum(duration[matched] - wait[matched])
            ranks = 2 if key.name in POINT_TO_POINT and (seen[matched] == 2).all() else ranks
            times.saw_every_rank &= bool(ranks) and not ((seen[matched] > 0) & (seen[matched] < ranks)).any()

    def rows(self) -> list[CollectiveRow]:
        return sorted(map(_row, self._times, self._times.values()), key=lambda row: (-row.total_ns, row.name))

    def _matching(self, index: Index, found: Collectives) -> Collectives:
        if not self._wanted.pattern:
            return found
        is_work = marked(index.work_matching(self._wanted).row, len(index.part.events))[found.row]
        on_host = index.part.events.are(Kind.RANGE | Kind.OPERATOR, found.row)
        return found.take(is_work | (on_host & index.part.map_names(found.row, self._wanted.search, bool)))


class MessageSizes(NamedTuple):
    operation: Ids
    group_name: Ids
    ranks: Amounts  # 0 if unknown
    sent: Amounts
    bytes: Amounts  # of its result if it gathers, and otherwise of its input


def message_sizes(index: Index, found: Collectives) -> MessageSizes:
    part, messages = index.part, index.part.messages
    in_messages, in_waits = (index.positions_in(table.row)[found.row] for table in (messages, part.waits))
    described = messages.sent, messages.received, messages.group_name, messages.group_size
    sent, received, group, size = (pick(cells.astype(np.int64), in_messages) for cells in described)
    operation = np.where(part.events.have(Trait.ALL_TO_ALL, found.row), part.pool.intern("alltoall"), found.operation)
    size = np.where(size > 0, size, _group_size(index, pick(part.waits.ranks, in_waits)))
    gathers = part.map_texts(operation, GATHERS.__contains__, bool)
    gathered = np.where(received > sent, received, np.where((size > 0) & (sent >= 0), sent * size, -1))
    message = np.where(gathers, gathered, np.where(sent > 0, sent, np.maximum(received, sent)))
    return MessageSizes(operation, np.maximum(group, 0), size, sent, message)


def _group_size(index: Index, seen: Column) -> Column:
    """Infer the size of an unnamed group: it is the world size if every rank took part, or if there are only two."""
    world = index.rank.world_size or 0
    return np.where((seen == world) | (world == 2), world, 0)


def _row(key: _Key, times: _CollectiveSums) -> CollectiveRow:
    calls, time = (times.transfers, times.transfer_ns) if times.transfers else (times.calls, times.total_ns)
    rate = key.bytes * calls / time * 1e9 if key.bytes and time else None
    factor = bus_factor(key.name, key.group_size)
    return CollectiveRow(
        **key._asdict(),
        calls=times.calls,
        total_ns=times.total_ns,
        wait_ns=times.wait_ns if times.matched else None,
        transfer_ns=times.transfer_ns if times.matched else None,
        algorithm_bytes_per_s=rate,
        bus_bytes_per_s=None if rate is None or factor is None else rate * factor,
        includes_wait=not (times.transfers and times.saw_every_rank) and key.group_size != 1,
    )
