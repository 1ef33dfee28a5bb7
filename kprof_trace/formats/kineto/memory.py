"""Draws the totals that come with each allocation as counters."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from kprof_trace.formats.kineto.tracks import KinetoPlacer
from kprof_trace.model.columns import Column, Rows, groups
from kprof_trace.model.part import Part
from kprof_trace.model.tables import Samples
from kprof_trace.model.tracks import Role, Track, device_track


def add_counters(part: Part, placer: KinetoPlacer) -> Part:
    if (name := part.pool.find("[memory]")) < 0:
        return part
    rows = part.in_time_order(np.flatnonzero((part.events.name == name) & part.events.instant))
    on_host = part.arg("Device Type", rows).integers(0) == 0
    added = [part.samples]
    for device, members in groups(np.where(on_host, -1, part.arg("Device Id", rows).integers())):
        for title, values in _series(part, rows[members]).items():
            if device < 0:
                track = Track("", f"CPU {title}", Role.COUNTER, unit="bytes")
            else:
                track = device_track(placer.device_name(str(device)), title, Role.COUNTER, "bytes")
            known = np.isfinite(values)
            times = part.events.start[rows[members][known]]
            added.append(Samples.of(times, placer.tracks.number(track), values[known]))
    return replace(part, tracks=placer.tracks.freeze(), samples=Samples.concat(added))


def _series(part: Part, rows: Rows) -> dict[str, Column]:
    allocated, reserved = (part.arg(key, rows).numbers() for key in ("Total Allocated", "Total Reserved"))
    if np.isnan(allocated).all():
        return {"memory allocated since the start": np.nancumsum(part.arg("Bytes", rows).numbers())}
    return {"memory allocated": allocated} | ({"memory reserved": reserved} if (reserved > 0).any() else {})
