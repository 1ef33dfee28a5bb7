"""Joins graph replays to captures in other files: among the inputs, or in the subfolder where servers put them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from kprof_trace.api import loading
from kprof_trace.api.duplicates import each_once
from kprof_trace.errors import TraceError
from kprof_trace.formats import folders
from kprof_trace.model.kinds import Kind
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.spool import Spool, freeze
from kprof_trace.model.timeline import Rank, Timeline
from kprof_trace.passes import enrich
from kprof_trace.passes.enrich.graphs import captures, owners
from kprof_trace.passes.enrich.graphs.captures import Capture
from kprof_trace.util import progress
from kprof_trace.util.parallel import Executor, map_in_order
from kprof_trace.util.text import listing

_SUBFOLDER = "capture_traces"
_RANK_IN_NAME = re.compile(r"(?:rank|tp)[-_]?([0-9]{1,9})", re.IGNORECASE)


@dataclass
class Graphs:
    """What one input has of graphs."""

    path: Path | None
    captures: list[tuple[int, Capture]] = field(default_factory=list)  # each with its rank
    has_replays: bool = False
    lacks_owners: bool = False
    is_live: bool = False
    steps: int = 0

    @classmethod
    def of(cls, path: Path | None, timeline: Timeline) -> Graphs:
        found = cls(path)
        for rank, part in timeline.load():
            found.add(rank, part)
        return found

    def add(self, rank: Rank, part: Part) -> None:
        self.captures += ((_number(rank, self.path), one) for one in captures.find(part, str(self.path)))
        self.has_replays |= bool(len(part.rows(Kind.GRAPH)))
        self.lacks_owners |= owners.lacks_owners(part)
        self.is_live |= rank.producer.is_live
        self.steps += len(part.steps)

    def only_captures(self, others_replay: bool) -> bool:
        """Whether the file was made for its captures. It may have the eager runs that come before those, too."""
        is_labelled = any(capture.label for _, capture in self.captures)
        may_be = bool(self.captures) and not self.has_replays
        return may_be and (is_labelled or (others_replay and self.steps <= 1 and not self.is_live))


class Read(NamedTuple):
    timeline: Timeline
    graphs: Graphs


def read(path: Path, executor: Executor | None = None) -> Timeline:
    """Read one file, with the captures in the subfolder beside it."""
    timeline = loading.read(path)
    if not (path.parent / _SUBFOLDER).is_dir():
        return timeline
    return joined([Read(timeline, Graphs.of(path, timeline))], executor)[0]


def read_each(sources: Sequence[Path | Timeline]) -> Iterator[tuple[Path | Timeline, Timeline]]:
    """Yield each source that is not just a capture, with its timeline. Those without graphs come one at a time."""
    if len(sources) == 1:
        yield sources[0], read(sources[0]) if isinstance(sources[0], Path) else sources[0]
        return
    waiting, spool = list[Read](), Spool()
    for source in sources:
        timeline = loading.read(source) if isinstance(source, Path) else source
        graphs = Graphs.of(source if isinstance(source, Path) else None, timeline)
        if waiting or graphs.captures or graphs.lacks_owners:
            ranks = tuple(_stored(rank, rank.load(), spool) for rank in timeline.ranks)
            waiting.append(Read(replace(timeline, ranks=ranks), graphs))
        else:
            yield source, timeline
    for index, timeline in joined(waiting).items():
        yield sources[len(sources) - len(waiting) + index], timeline


def joined(inputs: Sequence[Read], executor: Executor | None = None) -> dict[int, Timeline]:
    """Return the timelines of the inputs that are not just captures, by their indices, with owners in their replays."""
    any_replays = any(one.graphs.has_replays for one in inputs)
    kept = {index: one for index, one in enumerate(inputs) if not one.graphs.only_captures(any_replays)}
    kept = kept or dict(enumerate(inputs))
    given = [one.graphs for index, one in enumerate(inputs) if index not in kept]
    lacking = [one for one in kept.values() if one.graphs.lacks_owners]
    beside = _in_subfolders(lacking, inputs, diagnostics := Diagnostics(), executor)
    names = [*(one.path.name for one in given if one.path), *[f"those in {_SUBFOLDER}/"] * any(beside.values())]
    diagnostics.add(Reason.CAPTURES_JOINED, len(given) + sum(map(len, beside.values())), detail=listing(names, 3))

    found: dict[int, Timeline] = {}
    spool, with_captures = Spool(), [one.graphs for one in kept.values() if one.graphs.captures]
    for index, (timeline, graphs) in kept.items():
        if graphs.lacks_owners:
            files = [*given, *(beside.get(graphs.path.parent, ()) if graphs.path else ())]
            timeline = _with_owners(timeline, graphs, with_captures, files, spool)
        notes = timeline.notes if found else Diagnostics([*timeline.notes, *diagnostics.freeze()]).freeze()
        found[index] = replace(timeline, notes=notes)
    return found


def _with_owners(
    timeline: Timeline, own: Graphs, traces: Sequence[Graphs], files: Sequence[Graphs], spool: Spool
) -> Timeline:
    """A rank takes the captures of its own number. If no file has any, all ranks are taken to run the same graphs."""
    sources = [graphs for graphs in (*traces, *files) if graphs is not own]
    if not sources:
        return timeline
    diagnostics = Diagnostics(note for note in timeline.notes if note.reason != Reason.GRAPH_IN_DOUBT.code)
    ranks = []
    for rank in timeline.ranks:
        number = _number(rank, own.path)
        found = [capture for graphs in sources for of, capture in graphs.captures if of == number]
        found = found or [capture for graphs in files for _, capture in graphs.captures]
        found = [
            *(one for of, one in own.captures if of == number),
            *(one._replace(end=None, number=-1) for one in found),
        ]
        ranks.append(_stored(rank, (enrich.with_captures(part, found, diagnostics) for part in rank.load()), spool))
    return replace(timeline, ranks=tuple(ranks), notes=diagnostics.freeze())


def _in_subfolders(
    lacking: Sequence[Read], inputs: Sequence[Read], diagnostics: Diagnostics, executor: Executor | None
) -> dict[Path, list[Graphs]]:
    """Read the captures beside these inputs, and return them by the folder of those. Other ranks' are skipped."""
    ranks: dict[Path, set[int]] = defaultdict(set)
    for timeline, graphs in lacking:
        if graphs.path and (graphs.path.parent / _SUBFOLDER).is_dir():
            ranks[graphs.path.parent].update(_number(rank, graphs.path) for rank in timeline.ranks)
    given = {one.graphs.path.resolve() for one in inputs if one.graphs.path}
    found: dict[Path, list[Graphs]] = {folder: [] for folder in ranks}
    for folder, numbers in ranks.items():
        try:
            paths = [path for path in each_once(folders.traces_in(folder / _SUBFOLDER)) if path.resolve() not in given]
        except TraceError as error:
            diagnostics.add(Reason.CAPTURE_UNREADABLE, detail=str(error))
            continue
        paths = [path for path in paths if _number(Rank(), path) in numbers] or paths
        for done, result in enumerate(
            map_in_order(_read_captures, [(path.absolute(),) for path in paths], executor), 1
        ):
            progress.report("Reading captures", done, len(paths))
            if isinstance(result, str):
                diagnostics.add(Reason.CAPTURE_UNREADABLE, detail=result)
            else:
                found[folder].append(result)
    return found


def _read_captures(path: Path) -> Graphs | str:
    try:
        found = Graphs.of(path, loading.read(path))
    except TraceError as error:
        return str(error)
    return found if found.captures else f"{path.name}: has no whole capture"


def _number(rank: Rank, path: Path | None) -> int:
    in_name = _RANK_IN_NAME.search(path.name) if path else None
    return rank.number if rank.number is not None else int(in_name[1]) if in_name else 0


def _stored(rank: Rank, parts: Iterable[Part], spool: Spool) -> Rank:
    return replace(rank, parts=tuple(spool.keep(freeze(part)) for part in parts))
