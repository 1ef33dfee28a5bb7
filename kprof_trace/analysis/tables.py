"""A timeline's events as columns that go straight into pandas."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kprof_trace.analysis.index import CPU, Index, indexes
from kprof_trace.analysis.rows import Columns, NoteRow, note_rows, objects, to_columns
from kprof_trace.errors import TraceError
from kprof_trace.model import args, paths
from kprof_trace.model.clocks import ClockFit
from kprof_trace.model.columns import Column, Rows, pick, spread
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.model.timeline import Rank, Timeline

_MAY_BE_UNKNOWN = ("step", "bytes", "flops")  # while the parts' columns are joined, these have -1 for that


@dataclass(frozen=True)
class RegisteredDevice:
    rank: int
    name: str
    kind: str
    model: str
    model_inferred: bool
    peak_bytes_per_s: float | None
    peak_flops: float | None
    offset_ns: int | None
    drift_ppm: float | None
    error_ns: int | None
    properties: Any


@dataclass(frozen=True)
class RankRow:
    rank: int
    label: str | None
    host: str | None
    world_size: int | None
    method: str | None
    shift_ns: int
    drift_ppm: float
    uncertainty_ns: int | None


def build(timeline: Timeline, name: str) -> Columns:
    if name in _OF_TIMELINE:
        row_type, rows = _OF_TIMELINE[name]
        return to_columns(row_type, rows(timeline))
    if name not in _OF_PARTS:
        raise TraceError(f"there is no table {name!r}; the tables are: {', '.join([*_OF_PARTS, *_OF_TIMELINE])}")
    from kprof_trace.analysis.unknowns import with_unknowns

    has_labels = any(rank.label for rank in timeline.ranks)
    pieces = [_of_part(name, index, has_labels) for index in indexes(timeline)]
    pieces = pieces or [_of_part(name, Index(Rank(), Part()), has_labels)]
    columns = {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}
    return columns | {key: with_unknowns(columns[key], columns[key] < 0) for key in _MAY_BE_UNKNOWN if key in columns}


def rank_rows(timeline: Timeline) -> list[RankRow]:
    rows = []
    for rank in timeline.ranks:
        method, fit = (rank.alignment.method.value, rank.alignment.fit) if rank.alignment else (None, ClockFit())
        identity = rank.number or 0, rank.label or None, rank.host or None, rank.world_size
        rows.append(RankRow(*identity, method, fit.offset_ns, fit.drift * 1e6, fit.error_ns))
    return rows


def _device_rows(timeline: Timeline) -> list[RegisteredDevice]:
    return [
        RegisteredDevice(
            rank=rank.number or 0,
            name=device.name,
            kind=device.kind.value,
            model=device.model,
            model_inferred=device.model_inferred,
            peak_bytes_per_s=device.peak_bytes_per_s,
            peak_flops=device.peak_flops,
            offset_ns=device.fit.offset_ns if device.fit else None,
            drift_ppm=device.fit.drift * 1e6 if device.fit else None,
            error_ns=device.fit.error_ns if device.fit else None,
            properties=args.parse_json(device.properties or "{}"),
        )
        for rank in timeline.ranks
        for device in rank.devices
    ]


def _of_part(name: str, index: Index, has_labels: bool) -> Columns:
    columns = _OF_PARTS[name](index)
    count = len(next(iter(columns.values())))
    labels = {"run": np.full(count, index.rank.label, object)} if has_labels else {}
    return {**labels, "rank": np.full(count, index.rank.number or 0), **columns}


def _all_events(index: Index) -> Columns:
    return _events(index, np.arange(len(index.part.events)))


def _slices(kinds: Kind, index: Index) -> Columns:
    return _events(index, index.part.rows(kinds))


def _work(kinds: Kind, index: Index) -> Columns:
    work = index.part.lacking(Trait.WHOLE_GRAPH, index.work.row)
    return _events(index, work[index.part.events.are(kinds, work)], are_work=True)


def _events(index: Index, rows: Rows, are_work: bool = False) -> Columns:
    part, work = index.part, index.work
    rows = rows[np.lexsort((rows, -part.events.end[rows], part.events.start[rows]))]
    events, place, host = part.events.take(rows), index.place_in_work[rows], CPU if are_work else None
    operator = np.maximum(pick(work.operator.astype(np.int64), place), 0)
    kind_names = np.empty(max(Kind) + 1, object)
    kind_names[list(Kind)] = [str(kind.name).lower() for kind in Kind]
    return {
        "device": part.map_tracks(lambda track: track.group if track.on_device else host)[events.track],
        "track": part.map_tracks(lambda track: track.name)[events.track],
        "name": part.map_texts(events.name, str),
        "category": part.map_texts(events.category, str),
        "start_ns": events.start,
        "end_ns": events.end,
        "duration_ns": events.duration,
        "step": part.step_numbers(rows),
        **(_costs(part, rows) if are_work else {}),
        "args": objects(args.unpack(part.pool, handle) for handle in events.args.tolist()),
        "kind": kind_names[np.where(events.have(Trait.WHOLE_GRAPH), Kind.GRAPH, events.kind)],
        "operator": part.map_texts(operator, lambda name: name or None),
        **({sort: _origins(index, sort, place) for sort in ("module", "line")} if are_work else {}),
    }


def _costs(part: Part, rows: Rows) -> Columns:
    place = spread(part.costs.row, np.arange(len(part.costs)), len(part.events))[rows]
    return {"bytes": pick(part.costs.bytes, place), "flops": pick(part.costs.flops, place)}


def _origins(index: Index, sort: str, place: Rows) -> Column:
    return index.part.map_texts(index.origin(sort, index.work)[place], lambda path: paths.last(path) or None)


def _arrows(index: Index) -> Columns:
    part, start = index.part, index.part.events.start
    arrows = part.arrows.take(np.lexsort((start[part.arrows.target], start[part.arrows.source])))
    return {
        "source": part.map_names(arrows.source, str),
        "source_start_ns": start[arrows.source],
        "target": part.map_names(arrows.target, str),
        "target_start_ns": start[arrows.target],
    }


def _counters(index: Index) -> Columns:
    part = index.part
    samples = part.samples.take(np.argsort(part.samples.time, kind="stable"))
    return {
        "device": part.map_tracks(lambda track: track.group if track.on_device else None)[samples.track],
        "name": part.map_tracks(lambda track: track.name)[samples.track],
        "time_ns": samples.time,
        "value": samples.value,
    }


def _steps(index: Index) -> Columns:
    cells = [(step.number, step.start, step.end, step.time) for step in index.part.steps]
    number, start, end, time = np.array(cells, np.int64).reshape(-1, 4).T
    return {
        "step": number,
        "start_ns": start,
        "end_ns": end,
        "duration_ns": end - start,
        "time_ns": time,
        "cut_short": np.array([step.cut_short for step in index.part.steps], bool),
    }


_OF_PARTS: dict[str, Callable[[Index], Columns]] = {
    "events": _all_events,
    "kernels": partial(_work, Kind.KERNEL | Kind.OPERATOR),
    "copies": partial(_work, Kind.COPY | Kind.MEMSET),
    "operators": partial(_slices, Kind.OPERATOR),
    "ranges": partial(_slices, Kind.RANGE | Kind.DEVICE_RANGE),
    "graphs": partial(_slices, Kind.GRAPH),
    "arrows": _arrows,
    "counters": _counters,
    "steps": _steps,
}
_OF_TIMELINE: dict[str, tuple[type, Callable[[Timeline], list[Any]]]] = {
    "devices": (RegisteredDevice, _device_rows),
    "ranks": (RankRow, rank_rows),
    "notes": (NoteRow, lambda timeline: note_rows(timeline.notes)),
}
