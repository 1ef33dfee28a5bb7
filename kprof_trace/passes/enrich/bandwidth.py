"""Draws each device's GB/s: the sum, over the work that is running, of its bytes divided by its duration."""

from __future__ import annotations

import numpy as np

from kprof_trace import _native
from kprof_trace.model.columns import Column, groups, run_starts
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part, Samples
from kprof_trace.model.tracks import Role, Track, TrackList, device_track

# Work with unknown bytes adds nothing, so the name says what a zero means.
_NAME, UNIT = "GB/s of known bytes", "GB/s"
_SCALE = 2**20  # rates are summed as integers, so that the total returns to exactly zero


def build(part: Part) -> Part:
    """Return a part of the samples."""
    rows = part.rows(Kind.WORK | Kind.OPERATOR)
    size = part.arg("bytes", rows).integers()
    rows, size = rows[size >= 0], size[size >= 0]
    start, end = part.events.start[rows], part.events.end[rows]
    rate = np.rint(np.minimum(size / np.maximum(end - start, 1), 2.0**30) * _SCALE).astype(np.int64)
    devices, device_of_track = part.device_numbers()
    tracks, samples = TrackList(), [Samples.of()]
    for device, members in groups(device_of_track[part.events.track[rows]]):
        on_host = Track("", f"CPU {_NAME}", Role.COUNTER, unit=UNIT)
        track = tracks.number(device_track(devices[device], _NAME, Role.COUNTER, UNIT) if device >= 0 else on_host)
        times = np.concatenate([start[members], end[members]])
        order = _native.time_order(times, times)
        times, total = times[order], np.cumsum(np.concatenate([rate[members], -rate[members]])[order])
        settled = np.roll(run_starts(times), -1)
        times, total = times[settled], _rounded(total[settled] / _SCALE)
        samples.append(Samples.of(times, track, total).take(run_starts(total)))
    return Part(part.pool, tracks.freeze(), samples=Samples.concat(samples))


def _rounded(rates: Column) -> Column:
    """Keep three digits, and whole numbers from 100 on. More would be noise, and would not compress."""
    scale = 10.0 ** np.maximum(2 - np.floor(np.log10(np.maximum(rates, 1e-6))), 0)
    return np.asarray(np.rint(rates * scale) / scale)
