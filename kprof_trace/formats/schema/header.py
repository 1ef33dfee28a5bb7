"""Converts between the model and the messages of `proto/kprof_trace.proto`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kprof_trace.formats.schema import kprof_trace_pb2 as pb
from kprof_trace.model.notes import Note
from kprof_trace.model.part import Step
from kprof_trace.model.timeline import Alignment, ClockFit, Device, Rank, Timeline
from kprof_trace.model.tracks import Role, Track

FORMAT_VERSION = 1
JSON_KEY = "kprofTrace"  # where a Chrome JSON file holds the same messages

# Each message has the fields of the class of its name.
_CLASSES: dict[str, Any] = {
    "Header": Timeline,
    **{model.__name__: model for model in (Rank, Device, ClockFit, Alignment, Note)},
}


def encode(timeline: Timeline) -> pb.Header:
    return pb.Header(format_version=FORMAT_VERSION, **_to_fields(timeline))


def decode(header: pb.Header) -> Timeline:
    """Return a timeline whose ranks have no parts yet. Raises ValueError for one that we cannot have written."""
    if header.format_version > FORMAT_VERSION:
        raise NewerFormatError(
            f"has format version {header.format_version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade kprof_trace"
        )
    timeline: Timeline = _from_message(header)
    if not header.format_version or not timeline.ranks or timeline.clock not in ("unix", "local"):
        raise ValueError("its header is incomplete")
    return timeline


class NewerFormatError(ValueError):
    pass


def encode_part(rank_index: int, lanes: Mapping[Track, Sequence[int]], steps: Iterable[Step]) -> pb.PartHeader:
    return pb.PartHeader(
        rank_index=rank_index,
        tracks=[pb.Track(**track._asdict(), lanes=ids) for track, ids in lanes.items()],
        steps=[pb.Step(number=step.number, start_ns=step.start, end_ns=step.end) for step in steps],
    )


def decode_part(header: pb.PartHeader) -> tuple[tuple[Track, ...], dict[int, int], tuple[Step, ...]]:
    """Return the tracks, the index of each lane's track, and the steps."""
    tracks = tuple(Track(t.group, t.name, Role(t.role), t.on_device, t.unit) for t in header.tracks)
    lanes = {lane: index for index, track in enumerate(header.tracks) for lane in track.lanes}
    steps = tuple(Step(step.number, step.start_ns, step.end_ns) for step in header.steps)
    if any(not 0 <= step.start <= step.end for step in steps):
        raise ValueError("a step ends before it starts")
    return tracks, lanes, steps


def _to_fields(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_to_fields(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    return {name: _to_fields(item) for name, item in vars(value).items() if name != "parts" and item is not None}


def _from_message(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("its header has a number that is not finite")
    if isinstance(value, str | int | float):
        return value
    if not hasattr(value, "DESCRIPTOR"):
        return tuple(map(_from_message, value))
    model = _CLASSES[value.DESCRIPTOR.name]
    wanted = {field.name for field in dataclasses.fields(model)}
    present = (f.name for f in value.DESCRIPTOR.fields if not f.has_presence or value.HasField(f.name))
    return model(**{name: _from_message(getattr(value, name)) for name in present if name in wanted})
