"""A part: the events of one rank between two flushes, as columns.

Rows are in no particular order. Parts are never changed: an edit returns a new part that shares
the pool and the untouched columns.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kprof_trace._native import Pool
from kprof_trace.model import args as arguments
from kprof_trace.model.args import Arg
from kprof_trace.model.columns import Column, Table, distinct
from kprof_trace.model.kinds import KIND_OF_CATEGORY, KIND_OF_MTIA_NAME, MTIA_CATEGORY, Kind
from kprof_trace.model.tracks import Track, TrackList

LINK_ID_LIMIT = 1 << 40  # the arrows within a part are numbered from here

Cells = Column | Sequence[float] | float


def _columns(*typed: tuple[Cells, type]) -> list[Column]:
    """Convert to contiguous columns of the first one's length, repeating single values."""
    count = len(np.asarray(typed[0][0]))
    return [np.ascontiguousarray(np.broadcast_to(np.asarray(cells, dtype), count)) for cells, dtype in typed]


@dataclass(frozen=True, eq=False)
class Events(Table):
    """Slices and instants. Names and categories are text ids, and args are handles, in the part's pool."""

    start: Column
    end: Column
    name: Column
    category: Column
    track: Column
    args: Column
    instant: Column

    @classmethod
    def of(
        cls,
        start: Cells = (),
        end: Cells = 0,
        name: Cells = 0,
        category: Cells = 0,
        track: Cells = 0,
        args: Cells = 0,
        instant: Cells = False,
    ) -> Events:
        ids = [(cells, np.uint32) for cells in (name, category, track, args)]
        return cls(*_columns((start, np.int64), (end, np.int64), *ids, (instant, np.bool_)))


@dataclass(frozen=True, eq=False)
class Arrows(Table):
    """Pairs of event rows."""

    source: Column
    target: Column

    @classmethod
    def of(cls, source: Cells = (), target: Cells = 0) -> Arrows:
        return cls(*_columns((source, np.int32), (target, np.int32)))


@dataclass(frozen=True, eq=False)
class Links(Table):
    """Ends of arrows between parts. The two ends of one share an id."""

    row: Column
    id: Column
    outgoing: Column

    @classmethod
    def of(cls, row: Cells = (), id: Cells = 0, outgoing: Cells = False) -> Links:
        return cls(*_columns((row, np.int32), (id, np.int64), (outgoing, np.bool_)))


@dataclass(frozen=True, eq=False)
class Samples(Table):
    """Values of counters."""

    time: Column
    track: Column
    value: Column

    @classmethod
    def of(cls, time: Cells = (), track: Cells = 0, value: Cells = 0) -> Samples:
        return cls(*_columns((time, np.int64), (track, np.uint32), (value, np.float64)))


class Step(NamedTuple):
    number: int
    start: int
    end: int


_NATIVE_PREFIXES = {"events": "", "arrows": "arrow_", "links": "link_", "samples": "sample_"}


@dataclass(frozen=True, eq=False)
class Part:
    pool: Pool = field(default_factory=Pool)
    tracks: tuple[Track, ...] = ()
    events: Events = field(default_factory=Events.of)
    arrows: Arrows = field(default_factory=Arrows.of)
    links: Links = field(default_factory=Links.of)
    samples: Samples = field(default_factory=Samples.of)
    steps: tuple[Step, ...] = ()

    @classmethod
    def from_native(cls, pool: Pool, columns: Mapping[str, Column]) -> Part:
        empty = cls(pool)
        tables = {}
        for name, prefix in _NATIVE_PREFIXES.items():
            table = getattr(empty, name)
            tables[name] = type(table)(*(columns[prefix + column] for column in table.columns()))
        return cls(pool, **tables)

    def to_native(self) -> dict[str, Column]:
        return {
            prefix + name: column
            for table, prefix in _NATIVE_PREFIXES.items()
            for name, column in getattr(self, table).columns().items()
        }

    @cached_property
    def kind(self) -> Column:
        kinds = self._look_up(KIND_OF_CATEGORY, self.events.category, Kind.OTHER)
        if (mtia := self.pool.find(MTIA_CATEGORY)) >= 0:
            rows = np.flatnonzero(self.events.category == mtia)
            kinds[rows] = self._look_up(KIND_OF_MTIA_NAME, self.events.name[rows], Kind.KERNEL)
        return kinds

    def _look_up(self, kinds: Mapping[str, Kind], ids: Column, default: Kind) -> Column:
        table = np.full(len(self.pool) + 1, default, np.uint16)  # the last cell takes texts that are absent
        for text, kind in kinds.items():
            table[self.pool.find(text)] = kind
        return table.take(ids)

    def rows(self, kinds: Kind) -> Column:
        """Return the rows of slices of these kinds. Instants, whose length is unknown, are left out."""
        return np.flatnonzero((self.kind & np.uint16(kinds)).astype(bool) > self.events.instant)

    def arg(self, key: str, rows: Column) -> Arg:
        return arguments.read(self.pool, self.events.args[rows], key)

    def name(self, row: int) -> str:
        return self.pool.text(self.events.name[row])

    def map_texts(self, ids: Column, function: Callable[[str], Any], dtype: type = object) -> Column:
        """Apply a function to a column of text ids, once for each distinct text."""
        used = distinct(ids)
        table: Column = np.zeros(used[-1] + 1 if used else 0, dtype)
        for text in used:
            table[text] = function(self.pool.text(text))
        return table[ids]

    def named(self, rows: Column, test: Callable[[str], object]) -> Column:
        """Return the rows whose name passes a test."""
        return rows.compress(self.map_texts(self.events.name[rows], lambda name: bool(test(name)), bool))

    def map_tracks(self, function: Callable[[Track], Any], dtype: type = object) -> Column:
        """Return a column with one cell for each track."""
        return np.fromiter(map(function, self.tracks), dtype, len(self.tracks))

    def device_numbers(self) -> tuple[list[str], Column]:
        """Return the devices' names, and each track's index among them (-1 on the host)."""
        names = {name: index for index, name in enumerate(dict.fromkeys(t.group for t in self.tracks if t.on_device))}
        return list(names), self.map_tracks(lambda track: names[track.group] if track.on_device else -1, np.int32)

    def span(self) -> tuple[int, int] | None:
        """Return the first and last time."""
        pairs = ((self.events.start, self.events.end), (self.samples.time, self.samples.time))
        spans = [(int(start.min()), int(end.max())) for start, end in pairs if len(start)]
        return (min(start for start, _ in spans), max(end for _, end in spans)) if spans else None

    def with_args(self, rows: Column, added: Mapping[str, Arg]) -> Part:
        if not len(rows):
            return self
        handles = self.events.args.copy()
        handles[rows] = arguments.with_args(self.pool, handles[rows], added)
        return self.with_same_kinds(events=replace(self.events, args=handles))

    def with_same_kinds(self, **changes: Any) -> Part:
        """Like `replace`, for changes that leave every row's kind as it is."""
        changed = replace(self, **changes)
        if "kind" in vars(self):
            vars(changed)["kind"] = self.kind
        return changed

    def take(self, rows: Column) -> Part:
        """Keep these event rows, in this order, and the arrows between them."""
        moved = np.full(len(self.events), -1, np.int32)
        moved[rows] = np.arange(len(rows))
        arrows = Arrows(moved[self.arrows.source], moved[self.arrows.target])
        links = replace(self.links, row=moved[self.links.row])
        return replace(
            self,
            events=self.events.take(rows),
            arrows=arrows.take((arrows.source >= 0) & (arrows.target >= 0)),
            links=links.take(links.row >= 0),
        )

    def retimed(self, convert: Callable[[Column], Column]) -> Part:
        """Pass every time through a conversion."""
        bounds = convert(np.array([step[1:] for step in self.steps], np.int64).reshape(-1, 2)).tolist()
        return self.with_same_kinds(
            events=replace(self.events, start=convert(self.events.start), end=convert(self.events.end)),
            samples=replace(self.samples, time=convert(self.samples.time)),
            steps=tuple(Step(step.number, *times) for step, times in zip(self.steps, bounds, strict=True)),
        )

    def retracked(self, tracks: Sequence[Track]) -> Part:
        """Replace each track with the one at its index. Tracks that become equal are joined."""
        listed = TrackList()
        numbers = np.array([listed.number(track) for track in tracks], np.uint32)
        return self.with_same_kinds(
            tracks=listed.freeze(),
            events=replace(self.events, track=numbers[self.events.track]),
            samples=replace(self.samples, track=numbers[self.samples.track]),
        )


def concat(parts: Sequence[Part]) -> Part:
    """Join parts of one rank. The first one's pool and rows are kept, so put the largest first."""
    pool, tracks = parts[0].pool, TrackList(parts[0].tracks)
    moved, offset = [parts[0]], len(parts[0].events)
    for part in parts[1:]:
        numbers = part.map_tracks(tracks.number, np.uint32)
        events = replace(part.events, track=numbers[part.events.track])
        if part.pool is not pool:
            name, category = (pool.adopt_texts(part.pool, ids) for ids in (events.name, events.category))
            events = replace(events, name=name, category=category, args=pool.adopt_args(part.pool, events.args))
        arrows = Arrows(part.arrows.source + offset, part.arrows.target + offset)
        links = replace(part.links, row=part.links.row + offset)
        samples = replace(part.samples, track=numbers[part.samples.track])
        moved.append(Part(pool, (), events, arrows, links, samples, part.steps))
        offset += len(events)
    return Part(
        pool,
        tracks.freeze(),
        Events.concat([part.events for part in moved]),
        Arrows.concat([part.arrows for part in moved]),
        Links.concat([part.links for part in moved]),
        Samples.concat([part.samples for part in moved]),
        tuple(step for part in moved for step in part.steps),
    )
