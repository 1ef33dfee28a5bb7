"""Draws each device's GB/s: the sum, over the work that is running, of its bytes divided by its duration."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from kprof_trace import _native
from kprof_trace.model.columns import Amounts, Rows, groups
from kprof_trace.model.kinds import Trait
from kprof_trace.model.part import Part, concat
from kprof_trace.model.tables import Samples
from kprof_trace.model.tracks import RATE_UNIT, Role, Track, TrackList, device_track

# Work with unknown bytes adds nothing, so the name warns that zero may not mean idle.
_NAME = "GB/s of known bytes"
_MAX_RATE = 2.0**30  # so that their sum cannot overflow


def draw(part: Part) -> Part:
    """Return a part that has only the counter's samples."""
    events = part.events
    costs = part.costs.where((part.costs.bytes >= 0) & ~events.have(Trait.IMPLAUSIBLE, part.costs.row))
    start, end = events.start[costs.row], events.end[costs.row]
    rate = np.minimum(passes(part, costs.row) * costs.bytes.astype(float) / np.maximum(end - start, 1), _MAX_RATE)
    devices, device_of_track = part.device_numbers()
    tracks, samples = TrackList(), [Samples.of()]
    for device, members in groups(device_of_track[events.track[costs.row]]):
        if device < 0:
            track = Track("", f"CPU {_NAME}", Role.COUNTER, unit=RATE_UNIT)
        else:
            track = device_track(devices[device], _NAME, Role.COUNTER, RATE_UNIT)
        times, total = _native.running_total(start[members], end[members], rate[members])
        samples.append(Samples.of(times, tracks.number(track), total))
    return Part(part.pool, tracks.freeze(), samples=Samples.concat(samples))


def drawn_again(part: Part) -> Part:
    """Replace the counter of an enriched part that has gained costs."""
    is_other = part.map_tracks(lambda track: not track.name.endswith(_NAME), bool)[part.samples.track]
    return replace(concat([replace(part, samples=part.samples.take(is_other)), draw(part)]), is_enriched=True)


def passes(part: Part, rows: Rows) -> Amounts:
    """Return how many times each event moves its bytes: twice for a copy within a device, which reads and writes."""
    return 1 + part.are_copies(part.copies.within_device, rows).astype(np.int64)
