"""What Kineto, PyTorch's profiler, adds to the Chrome trace format."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from kprof_trace.formats.chrome.scan import Flag, Scan
from kprof_trace.formats.chrome.tracks import Placer
from kprof_trace.model import args
from kprof_trace.model.columns import FOREVER, Column, distinct, groups
from kprof_trace.model.kinds import KIND_OF_CATEGORY, RENAMED_CATEGORIES, Kind
from kprof_trace.model.part import Part, Samples, Step
from kprof_trace.model.reasons import Reason
from kprof_trace.model.timeline import Device, Rank
from kprof_trace.model.tracks import Role, Track, device_track
from kprof_trace.text import listing, valid_unicode

_LAUNCH_FLOW_CATEGORIES = ("ac2g", "async", "async_cpu_to_gpu", "async_gpu")
_WINDOW_MARKERS = re.compile("Iteration Start: |Record Window End$")
_STEP = re.compile(r"ProfilerStep#([0-9]{1,18})")
_HOUR = 3600 * 10**9
_MAX_METADATA_BYTES = 1 << 14
_USED_MEMBERS = ("baseTimeNanoseconds", "deviceProperties", "displayTimeUnit", "kprofTrace")


def recognise(scanned: Scan) -> bool:
    if "schemaVersion" in scanned.members:
        return True
    ids = _ids(scanned, [*KIND_OF_CATEGORY, *RENAMED_CATEGORIES])
    return bool(np.isin(scanned.complete.category, ids).any() or np.isin(scanned.records.category, ids).any())


def normalise(scanned: Scan) -> None:
    """Bring every version's events to today's form, and count the ones that are not to be drawn."""
    pool, records = scanned.pool, scanned.records
    for old, new in RENAMED_CATEGORIES.items():
        for column in (scanned.complete.category, records.category) if pool.find(old) >= 0 else ():
            column[column == pool.find(old)] = pool.intern(new)

    own = records.category == pool.find("Trace")
    markers = np.flatnonzero(records.in_phases("i") & records.has(Flag.GLOBAL_SCOPE))
    own[markers] |= Part(pool).map_texts(records.name[markers], lambda name: bool(_WINDOW_MARKERS.match(name)), bool)
    spans = np.flatnonzero(scanned.complete.category == pool.find("Trace"))
    scanned.ledger.add(Reason.PROFILER_BOOKKEEPING, int(own.sum()) + len(spans))
    scanned.complete = scanned.complete.without(spans)

    # Most of these ends have no start, and one graph launch has hundreds of ends.
    redrawn = np.zeros(len(records), bool)
    if pool.find("correlation") >= 0:
        for category in _ids(scanned, _LAUNCH_FLOW_CATEGORIES):
            redrawn |= records.category == category
        redrawn &= records.in_phases("stf")
    scanned.ledger.add(Reason.LAUNCH_FLOWS, int(redrawn.sum()))
    scanned.records = records.take(~(own | redrawn))
    _flag_untimed(scanned)


def _flag_untimed(scanned: Scan) -> None:
    """Kineto stamps 0 on a record whose time it never got. A trace may also really start at 0."""
    records = scanned.records
    events = ~records.in_phases("M") & ~records.has(Flag.NO_TIME)
    zero = events & (records.time == 0)
    if not zero.any():
        return
    first = min(scanned.complete.start.min(initial=FOREVER), records.time.min(where=events & ~zero, initial=FOREVER))
    if not _HOUR < first < FOREVER:
        work = _ids(scanned, [category for category, kind in KIND_OF_CATEGORY.items() if kind & Kind.WORK])
        zero &= records.in_phases("X") & (records.value == 0) & np.isin(records.category, work)
    records.flags[zero] |= np.uint32(Flag.NO_TIME)


def _ids(scanned: Scan, texts: Any) -> list[int]:
    return [found for found in map(scanned.pool.find, texts) if found >= 0]


def add_steps(part: Part) -> Part:
    steps = set()
    for row in part.named(part.rows(Kind.RANGE | Kind.OPERATOR), _STEP.fullmatch).tolist():
        number = int(part.name(row).partition("#")[2])
        steps.add(Step(number, int(part.events.start[row]), int(part.events.end[row])))
    return part.with_same_kinds(steps=tuple(sorted(steps, key=lambda step: (step.start, step.number))))


def add_memory_counters(part: Part, placer: Placer) -> Part:
    """Draw the totals that come with each allocation."""
    if (name := part.pool.find("[memory]")) < 0:
        return part
    rows = np.flatnonzero((part.events.name == name) & part.events.instant)
    rows = rows[np.argsort(part.events.start[rows], kind="stable")]
    on_host = part.arg("Device Type", rows).integers(0) == 0
    added = [part.samples]
    for device, members in groups(np.where(on_host, -1, part.arg("Device Id", rows).integers())):
        for title, values in _memory_series(part, rows[members]).items():
            if device < 0:
                track = Track("", f"CPU {title}", Role.COUNTER, unit="bytes")
            else:
                track = device_track(placer.device_name(str(device)), title, Role.COUNTER, "bytes")
            known = np.isfinite(values)
            times = part.events.start[rows[members][known]]
            added.append(Samples.of(times, placer.tracks.number(track), values[known]))
    return part.with_same_kinds(tracks=placer.tracks.freeze(), samples=Samples.concat(added))


def _memory_series(part: Part, rows: Column) -> dict[str, Column]:
    allocated, reserved = (part.arg(key, rows).numbers() for key in ("Total Allocated", "Total Reserved"))
    if np.isnan(allocated).all():
        return {"memory allocated since the start": np.nancumsum(part.arg("Bytes", rows).numbers())}
    return {"memory allocated": allocated} | ({"memory reserved": reserved} if (reserved > 0).any() else {})


def describe_rank(scanned: Scan, part: Part, producer: str) -> Rank:
    """Read the top-level entries. Any of them may be missing or of the wrong type."""
    members = {key: text for key, text in scanned.members.items() if key not in _USED_MEMBERS}
    large = [key for key, text in members.items() if len(text) > _MAX_METADATA_BYTES]
    scanned.ledger.add(Reason.METADATA_DROPPED, len(large), detail=listing(large))
    kept = ",".join(f"{args.to_json(key)}:{text}" for key, text in members.items() if key not in large)
    distributed = _entry(scanned, "distributedInfo", dict)
    listed = [entry for entry in _entry(scanned, "deviceProperties", list) if isinstance(entry, dict)]
    properties = {str(_natural(entry.get("id", index))): entry for index, entry in enumerate(listed)}
    used = (part.tracks[track] for track in {*distinct(part.events.track), *distinct(part.samples.track)})
    names = sorted({track.group for track in used if track.on_device})
    return Rank(
        number=_natural(distributed.get("rank")),
        world_size=_natural(distributed.get("world_size")),
        host=valid_unicode(_entry(scanned, "host_name", str)),
        producer=producer,
        devices=tuple(_device(name, properties.get(name.rpartition(" ")[2], {})) for name in names),
        metadata=f"{{{kept}}}",
    )


def lists_gpus(scanned: Scan) -> bool:
    return bool(_entry(scanned, "deviceProperties", list))


def _device(name: str, properties: dict[str, Any]) -> Device:
    return Device(name, str(properties.get("name") or ""), args.to_json(properties) if properties else "")


def _entry(scanned: Scan, key: str, kind: type) -> Any:
    value = args.parse_json(scanned.members.get(key, "null"))
    return value if isinstance(value, kind) else kind()


def _natural(value: object) -> int | None:
    match = re.fullmatch(r"([0-9]{1,9})(\.0)?", str(value))
    return int(match[1]) if match else None
