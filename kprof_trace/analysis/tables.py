"""A timeline's events as columns that go straight into pandas."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from kprof_trace.errors import TraceError
from kprof_trace.model import args, intervals, operators
from kprof_trace.model.columns import Column
from kprof_trace.model.kinds import Kind
from kprof_trace.model.launches import find_launches, issue_times, step_indices
from kprof_trace.model.part import Part
from kprof_trace.model.timeline import ClockFit, Rank, Timeline

Columns = dict[str, Column]


def build(timeline: Timeline, name: str) -> Columns:
    if name in _OF_TIMELINE:
        return _OF_TIMELINE[name](timeline)
    if name not in _OF_PARTS:
        raise TraceError(f"there is no table {name!r}; the tables are: {', '.join([*_OF_PARTS, *_OF_TIMELINE])}")
    pieces = [_of_part(name, rank, part, timeline) for rank, part in timeline.load()]
    pieces = pieces or [_of_part(name, Rank(), Part(), timeline)]
    return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}


def from_rows(rows: Sequence[Mapping[str, Any]], keys: Iterable[str]) -> Columns:
    """Turn rows into columns. A column with an unknown value holds objects, so that it stays None."""
    columns = {key: [row.get(key) for row in rows] for key in keys}
    return {
        key: np.array(cells) if cells and all(isinstance(cell, int | float) for cell in cells) else _objects(cells)
        for key, cells in columns.items()
    }


def _objects(cells: Iterable[Any]) -> Column:
    return np.fromiter(cells, object)


def _of_part(name: str, rank: Rank, part: Part, timeline: Timeline) -> Columns:
    columns = _OF_PARTS[name](part)
    count = len(next(iter(columns.values())))
    labels = {"run": np.full(count, rank.label, object)} if any(other.label for other in timeline.ranks) else {}
    return {**labels, "rank": np.full(count, rank.number or 0), **columns}


def _events(kinds: Kind | None, part: Part) -> Columns:
    rows = np.arange(len(part.events)) if kinds is None else part.rows(kinds)
    if kinds == Kind.KERNEL:
        rows = np.append(rows, operators.cpu_kernels(part))
    rows = rows[np.lexsort((-part.events.end[rows], part.events.start[rows]))]
    events = part.events.take(rows)
    owner = step_indices(part.steps, issue_times(part, find_launches(part))[rows])
    numbers = intervals.pick(np.array([step.number for step in part.steps], np.int64), owner)
    return {
        "device": part.map_tracks(lambda t: t.group if t.on_device else "CPU" if kinds == Kind.KERNEL else None)[
            events.track
        ],
        "track": part.map_tracks(lambda track: track.name)[events.track],
        "name": part.map_texts(events.name, str),
        "category": part.map_texts(events.category, str),
        "start_ns": events.start,
        "end_ns": events.end,
        "duration_ns": events.end - events.start,
        "step": np.where(owner >= 0, numbers.astype(object), None),  # type: ignore[call-overload]
        **({key: _amounts(part, key, rows) for key in ("bytes", "flops")} if kinds and kinds & Kind.WORK else {}),
        "args": _objects(args.unpack(part.pool, handle) for handle in events.args.tolist()),
    }


def _amounts(part: Part, key: str, rows: Column) -> Column:
    amounts = part.arg(key, rows).integers()
    return _objects(None if amount < 0 else amount for amount in amounts.tolist())


def _arrows(part: Part) -> Columns:
    events = part.events
    arrows = part.arrows.take(np.lexsort((events.start[part.arrows.target], events.start[part.arrows.source])))
    return {
        f"{end}{suffix}": column
        for end, rows in arrows.columns().items()
        for suffix, column in (("", part.map_texts(events.name[rows], str)), ("_start_ns", events.start[rows]))
    }


def _counters(part: Part) -> Columns:
    samples = part.samples.take(np.argsort(part.samples.time, kind="stable"))
    return {
        "device": part.map_tracks(lambda track: track.group if track.on_device else None)[samples.track],
        "name": part.map_tracks(lambda track: track.name)[samples.track],
        "time_ns": samples.time,
        "value": samples.value,
    }


def _steps(part: Part) -> Columns:
    number, start, end = np.array(part.steps, np.int64).reshape(-1, 3).T
    return {"step": number, "start_ns": start, "end_ns": end, "duration_ns": end - start}


def _devices(timeline: Timeline) -> Columns:
    rows = [
        {
            **vars(device),
            "rank": rank.number or 0,
            "properties": args.parse_json(device.properties or "{}"),
            **(_fit(device.fit, "offset_ns", "error_ns") if device.fit else {}),
        }
        for rank in timeline.ranks
        for device in rank.devices
    ]
    keys = "rank name model peak_bytes_per_s peak_flops offset_ns drift_ppm error_ns properties"
    return from_rows(rows, keys.split())


def rank_rows(timeline: Timeline) -> list[dict[str, Any]]:
    return [
        {
            "rank": rank.number or 0,
            "label": rank.label or None,
            "host": rank.host or None,
            "world_size": rank.world_size,
            "method": rank.alignment.method if rank.alignment else None,
            **_fit(rank.alignment.fit if rank.alignment else ClockFit(), "shift_ns", "uncertainty_ns"),
        }
        for rank in timeline.ranks
    ]


def _fit(fit: ClockFit, offset: str, error: str) -> dict[str, Any]:
    return {offset: fit.offset_ns, "drift_ppm": fit.drift * 1e6, error: fit.error_ns}


def _ranks(timeline: Timeline) -> Columns:
    rows = rank_rows(timeline)
    return from_rows(rows, rows[0])


def _notes(timeline: Timeline) -> Columns:
    keys = ("reason", "count", "severity", "message", "advice", "position")
    return from_rows([note.to_dict() for note in timeline.notes], keys)


_OF_PARTS: dict[str, Callable[[Part], Columns]] = {
    "events": partial(_events, None),
    "kernels": partial(_events, Kind.KERNEL),
    "copies": partial(_events, Kind.COPY | Kind.MEMSET),
    "operators": partial(_events, Kind.OPERATOR),
    "ranges": partial(_events, Kind.RANGE | Kind.DEVICE_RANGE),
    "graphs": partial(_events, Kind.GRAPH),
    "arrows": _arrows,
    "counters": _counters,
    "steps": _steps,
}
_OF_TIMELINE = {"devices": _devices, "ranks": _ranks, "notes": _notes}
