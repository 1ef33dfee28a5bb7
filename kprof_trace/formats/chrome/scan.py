"""Runs the native JSON scanner over a source, and counts what it had to mend."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from decimal import Decimal
from enum import IntFlag

import numpy as np

from kprof_trace import _native
from kprof_trace.formats.input_file import Source
from kprof_trace.model import args
from kprof_trace.model.columns import Column, Table
from kprof_trace.model.kinds import REPAIRED
from kprof_trace.model.notes import Ledger
from kprof_trace.model.part import Events
from kprof_trace.model.reasons import Reason
from kprof_trace.text import listing

_WHOLE = re.compile(r"^(-?\d+)\.0$")


class Flag(IntFlag):
    """The bits of `_native/json/json_cursor.h`. A repair has the name of its reason."""

    UNESCAPED_QUOTE = 1 << 0
    CONTROL_CHARACTER = 1 << 1
    BAD_ESCAPE = 1 << 2
    INVALID_UTF8 = 1 << 3
    LONE_SURROGATE = 1 << 4
    BAD_NUMBER = 1 << 5
    TIME_AS_TEXT = 1 << 6
    STRAY_COMMA = 1 << 7
    REPAIRS = (1 << 8) - 1
    NO_TIME = 1 << 8
    NO_DURATION = 1 << 9
    TEXT_ID = 1 << 10
    LOCAL_ID = 1 << 11
    HAS_ID = 1 << 12
    BINDS_ENCLOSING = 1 << 13
    PROCESS_SCOPE = 1 << 14
    GLOBAL_SCOPE = 1 << 15


@dataclass(frozen=True, eq=False)
class Records(Table):
    """Events as they stand in the file."""

    phase: Column
    time: Column
    value: Column  # the duration of a complete event, else the id
    position: Column
    name: Column
    category: Column
    thread: Column
    args: Column
    flags: Column
    preceding: Column  # how many plain complete events come before it

    def has(self, flags: Flag) -> Column:
        return (self.flags & np.uint32(flags)).astype(bool)

    def in_phases(self, phases: str) -> Column:
        table = np.zeros(256, bool)
        table[list(phases.encode())] = True
        return table.take(self.phase)

    def as_events(self, end: Column, instant: Column | bool = False) -> Events:
        """The track column holds threads until they are given their rows."""
        return Events.of(self.time.copy(), end.copy(), self.name, self.category, self.thread, self.args, instant)


@dataclass
class Scan:
    pool: _native.Pool
    complete: Events  # "X" events with nothing unusual about them
    records: Records  # all the others
    threads: list[tuple[str, str]]  # pid and tid
    members: dict[str, str]  # the top-level entries, as JSON
    ledger: Ledger

    def base_time(self) -> int | None:
        """Return what the file says to add to its times, or None if that is no time."""
        text = self.members.get("baseTimeNanoseconds", "0").strip('"')
        try:
            base = Decimal(text)
            return int(base) if 0 <= base < 2**62 else None
        except ArithmeticError:
            return None

    def note(self, reason: Reason, records: Records, detail: str | None = None) -> None:
        """Count records under a reason, with some of their names unless there is a better detail."""
        if len(records):
            names = filter(None, map(self.pool.text, dict.fromkeys(records.name[:1000].tolist())))
            detail = listing(list(names) or [""], 3) if detail is None else detail
            self.ledger.add(reason, len(records), position=int(records.position.min()), detail=detail)

    def marked(self, records: Records, reason: Reason) -> Records:
        """Count a repair, and mark each record with it."""
        self.note(reason, records)
        mark = args.Arg.text(self.pool, reason.name.lower(), np.ones(len(records), bool))
        return replace(records, args=args.with_args(self.pool, records.args, {REPAIRED: mark}))


def scan(source: Source) -> Scan:
    pool = _native.Pool()
    first_line = args.parse_json(source.head_text().partition("\n")[0].rstrip().rstrip(","))
    scanner = _native.JsonScanner(pool, isinstance(first_line, dict) and "ph" in first_line)
    for chunk in source.utf8_chunks():
        try:
            scanner.feed(chunk)
        except ValueError as limit:
            raise source.error(limit) from None
    try:
        found = scanner.finish()
    except ValueError as limit:
        raise source.error(limit) from None

    ledger = Ledger()
    for reason, (count, position) in (
        (Reason.UNREADABLE_EVENT, found["lost_events"]),
        (Reason.DAMAGED_BYTES, found["damaged_spans"]),
        (Reason.STRAY_COMMA, found["stray_commas"]),
        (Reason.NOT_AN_EVENT, found["foreign_items"]),
        (Reason.CUT_SHORT, found["cut"]),
    ):
        ledger.add(reason, count, position=position)
    if source.damage and not (source.damage is Reason.CUT_SHORT and found["cut"][0]):
        ledger.add(source.damage, position=source.size)
    members: dict[str, str] = {}
    for key, text, flags, position in found["members"]:
        members.setdefault(key, text)
        for repair in Flag(flags):
            ledger.add(Reason[str(repair.name)], position=position, detail=key)

    complete = found["complete"]
    events = Events(*complete, np.zeros(len(complete[0]), bool))
    threads = [(_WHOLE.sub(r"\1", pid), _WHOLE.sub(r"\1", tid)) for pid, tid in found["threads"]]
    scanned = Scan(pool, events, Records(*found["other"]), threads, members, ledger)
    _mark_repairs(scanned)
    return scanned


def _mark_repairs(scanned: Scan) -> None:
    records = scanned.records
    rows = np.flatnonzero(records.has(Flag.REPAIRS))
    for repair in Flag.REPAIRS if len(rows) else ():
        hit = rows[(records.flags[rows] & np.uint32(repair)) != 0]
        marked = scanned.marked(records.take(hit), Reason[str(repair.name)])
        # A counter's arguments are its series, and nothing is guessed about a time in quotes.
        if repair not in (Flag.TIME_AS_TEXT, Flag.STRAY_COMMA):
            records.args[hit] = np.where(marked.in_phases("C"), records.args[hit], marked.args)
