"""A part: the events of one rank between two flushes, as columns.

Parts are never changed. An edit returns a new part that shares the pool and the untouched columns.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from kprof_trace._native import Pool, slices_of_kinds
from kprof_trace.model import args as arguments
from kprof_trace.model import intervals
from kprof_trace.model.args import Arg
from kprof_trace.model.columns import (
    Column,
    Content,
    Ids,
    Mask,
    Rows,
    Table,
    Times,
    distinct,
    distinct_rows,
    gather,
    map_rows,
    marked,
    pick,
    spread,
)
from kprof_trace.model.fields import Field, Mark
from kprof_trace.model.kinds import FLAGS, Kind, Trait
from kprof_trace.model.memory import Allocations, OutOfMemory
from kprof_trace.model.parallel import ParallelRanges
from kprof_trace.model.tables import (
    Arrows,
    Batches,
    CallSites,
    Collectives,
    CollectiveWaits,
    CompilerEvents,
    Copies,
    Costs,
    Events,
    GraphEntries,
    Launches,
    Links,
    Messages,
    Replayed,
    Samples,
    Step,
    Work,
)
from kprof_trace.model.tracks import Track, TrackList

_Table = TypeVar("_Table", bound=Table)

# What the native core calls the columns of these tables.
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
    launches: Launches = field(default_factory=Launches.of)
    work: Work = field(default_factory=Work.of)
    costs: Costs = field(default_factory=Costs.of)
    graph_entries: GraphEntries = field(default_factory=GraphEntries.of)
    replayed: Replayed = field(default_factory=Replayed.of)
    batches: Batches = field(default_factory=Batches.of)
    collectives: Collectives = field(default_factory=Collectives.of)
    messages: Messages = field(default_factory=Messages.of)
    waits: CollectiveWaits = field(default_factory=CollectiveWaits.of)
    allocations: Allocations = field(default_factory=Allocations.of)
    out_of_memory: OutOfMemory = field(default_factory=OutOfMemory.of)
    call_sites: CallSites = field(default_factory=CallSites.of)
    copies: Copies = field(default_factory=Copies.of)
    compiler_events: CompilerEvents = field(default_factory=CompilerEvents.of)
    parallel_ranges: ParallelRanges = field(default_factory=ParallelRanges.of)
    aliases: Mapping[Field, str] = field(default_factory=dict)
    uses_accelerator: bool = False  # its operators launch kernels, and so do not count as work themselves
    runs_python: bool = False  # its threads or its operators show that the process runs Python
    is_enriched: bool = False  # enrichment has derived its work, the work's operators and its events' steps

    @classmethod
    def from_native(cls, pool: Pool, columns: Mapping[str, Column]) -> Part:
        empty, tables = cls(pool), {}
        for name, prefix in _NATIVE_PREFIXES.items():
            table = getattr(empty, name)
            tables[name] = table.of(**{key: columns[prefix + key] for key in vars(table) if prefix + key in columns})
        return replace(empty, **tables)

    def to_native(self) -> dict[str, Column]:
        return {
            prefix + name: cells
            for table, prefix in _NATIVE_PREFIXES.items()
            for name, cells in getattr(self, table).columns().items()
        }

    # Finding events.

    def rows(self, kinds: Kind) -> Rows:
        """Return the slices of these kinds. Instants are left out, since they have no duration."""
        return slices_of_kinds(self.events.kind, self.events.instant, kinds.value)

    def having(self, traits: Trait, rows: Rows) -> Rows:
        return rows[self.events.have(traits, rows)]

    def lacking(self, traits: Trait, rows: Rows) -> Rows:
        return rows[~self.events.have(traits, rows)]

    def named(self, rows: Rows, test: Callable[[str], object]) -> Rows:
        """Return the rows whose name passes a test."""
        return rows.compress(self.map_names(rows, lambda name: bool(test(name)), bool))

    def are_copies(self, chosen: Mask, rows: Rows) -> Mask:
        """Mark the rows that are among the chosen copies. `chosen` is a column such as `part.copies.pinned`."""
        return marked(self.copies.row[chosen], len(self.events))[rows]

    def launch_calls(self) -> Rows:
        """Return the runtime call that launched each event, or -1."""
        return spread(self.launches.row, self.launches.call, len(self.events))

    def in_time_order(self, rows: Rows) -> Rows:
        return rows[np.argsort(self.events.start[rows], kind="stable")]

    def enclosing(self, rows: Rows) -> Rows:
        """For each of these rows, return the index among them of its parent on the same track, or -1."""
        events = self.events
        return intervals.parents(events.track[rows], events.start[rows], events.end[rows])

    def outermost(self, rows: Rows) -> Rows:
        return rows.compress(self.enclosing(rows) < 0)

    def holding(self, outer: Rows, inner: Rows) -> Rows:
        """For each inner row, return the innermost outer row on its track that contains its start, or -1."""
        if not len(outer):
            return np.full(len(inner), -1)
        events = self.events
        spans = events.track[outer], events.start[outer], events.end[outer]
        return pick(outer, intervals.around(*spans, events.track[inner], events.start[inner]))

    # Reading them.

    def name(self, row: int) -> str:
        return self.pool.text(self.events.name[row])

    def names(self, rows: Rows) -> set[str]:
        return set(map(self.pool.text, distinct(self.events.name[rows])))

    def arg(self, key: str, rows: Rows) -> Arg:
        """Read an argument by its key. Only readers should: later stages call `field`."""
        return arguments.read(self.pool, self.events.args[rows], key)

    def field(self, wanted: Field, rows: Rows) -> Arg:
        return self.arg(self.key_of(wanted), rows)

    def key_of(self, wanted: Field) -> str:
        return self.aliases.get(wanted, wanted.value)

    def map_texts(self, ids: Ids, function: Callable[[str], Any], dtype: type = object) -> Column:
        """Apply a function to a column of text ids, once for each distinct text."""
        used = distinct(ids)
        results: Column = np.zeros(used[-1] + 1 if used else 0, dtype)
        results[used] = np.fromiter(map(function, map(self.pool.text, used)), dtype, len(used))
        return gather(results, ids)

    def hash_texts(self, ids: Ids) -> Ids:
        """Return a hash of each text that is the same in every file. That of the empty text is 0."""
        return self.map_texts(ids, lambda text: zlib.crc32(text.encode()), np.int64)

    def convert_texts(self, function: Callable[..., str], *ids: Ids) -> Ids:
        """Apply a function to each distinct row of some columns of text ids, and return the ids of its results."""
        numbers, columns = distinct_rows(*ids)
        results = map(function, *(map(self.pool.text, cells) for cells in columns))
        return np.fromiter(map(self.pool.intern, results), np.int64, len(columns[0])).take(numbers)

    def full_names(self, rows: Rows) -> Ids:
        """Return the names that these events had before kernels' names were shortened, if they were."""
        kept = self.field(Field.FULL_NAME, rows).text_ids()
        return np.where(kept > 0, kept, self.events.name[rows])

    def map_names(self, rows: Rows, function: Callable[[str], Any], dtype: type = object) -> Column:
        return self.map_texts(self.events.name[rows], function, dtype)

    def map_tracks(self, function: Callable[[Track], Any], dtype: type = object) -> Column:
        """Return a column with one cell for each track."""
        return np.fromiter(map(function, self.tracks), dtype, len(self.tracks))

    def device_numbers(self) -> tuple[list[str], Ids]:
        """Return the devices' names, and each track's index among them (-1 on the host)."""
        names = dict.fromkeys(track.group for track in self.tracks if track.on_device)
        numbers = {name: index for index, name in enumerate(names)}
        return list(names), self.map_tracks(lambda track: numbers[track.group] if track.on_device else -1, np.int32)

    def step_numbers(self, rows: Rows) -> Ids:
        """Return the number of the step that owns each event, or -1."""
        return pick(np.array([step.number for step in self.steps], np.int64), self.events.step[rows])

    def span(self) -> tuple[int, int] | None:
        """Return the first and last time."""
        pairs = ((self.events.start, self.events.end), (self.samples.time, self.samples.time))
        spans = [(int(start.min()), int(end.max())) for start, end in pairs if len(start)]
        return (min(start for start, _ in spans), max(end for _, end in spans)) if spans else None

    # Editing.

    def with_events(self, **columns: Column) -> Part:
        return replace(self, events=replace(self.events, **columns))

    def with_args(self, rows: Rows, added: Mapping[str, Arg]) -> Part:
        if not len(rows):
            return self
        handles = self.events.args.copy()
        handles[rows] = arguments.with_args(self.pool, handles[rows], added)
        return self.with_events(args=handles)

    def with_mark(self, rows: Rows, mark: Mark, text: str) -> Part:
        return self.with_args(rows, {mark: Arg.repeated_text(self.pool, text, len(rows))})

    def with_traits(self, rows: Rows, added: Trait | Column) -> Part:
        if not len(rows):
            return self
        traits = self.events.traits.copy()
        traits[rows] |= np.asarray(added, FLAGS)
        return self.with_events(traits=traits)

    def take(self, rows: Rows) -> Part:
        """Keep these events, in this order, and the rows of other tables that refer only to them."""
        new_row = spread(rows, np.arange(len(rows), dtype=np.int32), len(self.events))
        tables: dict[str, Any] = {name: renumbered(getattr(self, name), new_row) for name in _TABLES_ABOUT_EVENTS}
        return replace(self, events=self.events.take(rows), **tables)

    def without(self, rows: Rows) -> Part:
        """Drop these events, and the device's events that they launched."""
        if not len(rows):
            return self
        is_dropped = marked(rows, len(self.events))
        is_dropped[self.launches.row[is_dropped[self.launches.call]]] = True
        return self.take(np.flatnonzero(~is_dropped))

    def take_steps(self, kept: Mask) -> Part:
        """Keep these steps. An event of any other is left with none."""
        indices = np.flatnonzero(kept)
        new_index = spread(indices, np.arange(len(indices), dtype=np.int32), len(self.steps))
        part = self.with_events(step=pick(new_index, self.events.step))
        return replace(part, steps=tuple(self.steps[index] for index in indices))

    def retimed(self, convert: Callable[[Times], Times]) -> Part:
        """Pass every time through a conversion."""
        bounds = convert(np.array([(step.start, step.end) for step in self.steps], np.int64).reshape(-1, 2)).tolist()
        steps = (step._replace(start=start, end=end) for step, (start, end) in zip(self.steps, bounds, strict=True))
        part = self.with_events(start=convert(self.events.start), end=convert(self.events.end))
        return replace(part, samples=replace(self.samples, time=convert(self.samples.time)), steps=tuple(steps))

    def moved_to(self, rows: Rows, make_track: Callable[..., Track], *columns: Column) -> Part:
        """Move these events to the tracks that a function makes from each distinct row of some columns."""
        tracks, track = TrackList(self.tracks), self.events.track.copy()
        track[rows] = map_rows(lambda *cells: tracks.number(make_track(*cells)), np.uint32, *columns)
        return replace(self.with_events(track=track), tracks=tracks.freeze())

    def retracked(self, tracks: Sequence[Track]) -> Part:
        """Replace each track with the one at its index. Tracks that become equal are joined."""
        listed = TrackList()
        numbers = np.array([listed.number(track) for track in tracks], np.uint32)
        samples = replace(self.samples, track=numbers[self.samples.track])
        return replace(self.with_events(track=numbers[self.events.track]), tracks=listed.freeze(), samples=samples)


_TABLES = [name for name, value in vars(Part()).items() if isinstance(value, Table)]
_TABLES_ABOUT_EVENTS = [name for name in _TABLES if name not in ("events", "samples")]  # they follow their events
DERIVED_TABLES = [name for name in _TABLES if name not in _NATIVE_PREFIXES]  # these are saved as derived columns


def renumbered(table: _Table, new_row: Rows) -> _Table:
    """Point a table at its events' new rows, and drop the rows that refer to an event whose new row is -1."""
    moved = {name: new_row[vars(table)[name]] for name in table.columns_of(Content.EVENTS)}
    is_kept = np.logical_and.reduce([rows >= 0 for rows in moved.values()])
    return replace(table, **moved).take(is_kept)


def concat(parts: Sequence[Part]) -> Part:
    """Join parts of one rank that are not enriched yet. Put the largest first, since its pool and rows are reused."""
    first = parts[0]
    tracks, moved, offset = TrackList(first.tracks), [], len(first.events)
    for part in parts[1:]:
        moved.append(_moved(part, first.pool, tracks, offset))
        offset += len(part.events)
    tables = {name: getattr(first, name).extended([getattr(part, name) for part in moved]) for name in _TABLES}
    return Part(
        first.pool,
        tracks.freeze(),
        steps=tuple(step for part in parts for step in part.steps),
        aliases={field: key for part in parts for field, key in part.aliases.items()},
        uses_accelerator=any(part.uses_accelerator for part in parts),
        runs_python=any(part.runs_python for part in parts),
        **tables,
    )


def _moved(part: Part, pool: Pool, tracks: TrackList, first_row: int) -> Part:
    """Return the part with its texts in another pool, its tracks renumbered, and its rows offset by `first_row`."""

    def move(table: _Table) -> _Table:
        columns = {name: vars(table)[name] + first_row for name in table.columns_of(Content.EVENTS)}
        if part.pool is not pool:
            texts = table.columns_of(Content.TEXTS)
            columns |= {name: pool.adopt_texts(part.pool, vars(table)[name]) for name in texts}
        return replace(table, **columns)

    numbers = part.map_tracks(tracks.number, np.uint32)
    handles = part.events.args if part.pool is pool else pool.adopt_args(part.pool, part.events.args)
    tables: dict[str, Any] = {name: move(getattr(part, name)) for name in _TABLES_ABOUT_EVENTS}
    events = replace(move(part.events), track=numbers[part.events.track], args=handles)
    return replace(part, events=events, samples=replace(part.samples, track=numbers[part.samples.track]), **tables)
