"""Builds a part from events that arrive as Python objects, as the event API's and tinygrad's do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kprof_trace._native import Pool
from kprof_trace.model import args
from kprof_trace.model.arrows import with_arrows
from kprof_trace.model.kinds import BANDWIDTH, CATEGORY, REPLAY, Kind
from kprof_trace.model.notes import Ledger
from kprof_trace.model.part import Arrows, Events, Part, Samples
from kprof_trace.model.timeline import Device
from kprof_trace.model.tracks import Role, Track, TrackList, device_track


class PartBuilder:
    def __init__(self) -> None:
        self._pool, self._tracks = Pool(), TrackList()
        self._events: list[tuple[int, ...]] = []
        self._arrows: list[tuple[int, int]] = []
        self._samples: list[tuple[int, int, float]] = []

    def add(
        self, track: Track, category: str, name: str, start: int, end: int | None, values: Mapping[str, Any]
    ) -> int:
        """Add a slice, or an instant if it has no end. Returns its row."""
        intern, handle = self._pool.intern, args.pack(self._pool, values)
        times = start, start if end is None else end
        self._events.append((*times, intern(name), intern(category), self._tracks.number(track), handle, end is None))
        return len(self._events) - 1

    def add_copy(
        self, track: Track, name: str, start: int, end: int, size: int | None, direction: str, values: Mapping[str, Any]
    ) -> int:
        rate = size / (end - start) if size is not None and end > start else None
        facts = known(bytes=size, direction=direction or None) | known(**{BANDWIDTH: rate})
        return self.add(track, CATEGORY[Kind.COPY], name, start, end, {**values, **facts})

    def add_graph(self, name: str, replay: int, rows: Sequence[int], deps: Sequence[Sequence[int]]) -> None:
        """Add one slice over entries that were added with this replay's number, on the device that began it."""
        first = min(rows, key=lambda row: self._events[row][0])
        start, end = self._events[first][0], max(self._events[row][1] for row in rows)
        track = device_track(self._tracks[self._events[first][4]].group, "graphs", Role.RANGES)
        self.add(track, CATEGORY[Kind.GRAPH], name, start, end, {REPLAY: replay, "entries": len(rows)})
        self._arrows += [(rows[source], rows[target]) for target, sources in enumerate(deps) for source in sources]

    def add_registration(self, device: Device, time: int, **more: Any) -> None:
        """Show a device's properties and clock as an instant on its heading."""
        properties = args.parse_json(device.properties or "{}")
        facts = known(device=device.name, peak_bytes_per_s=device.peak_bytes_per_s, peak_flops=device.peak_flops)
        if fit := device.fit:
            facts |= known(offset_ns=fit.offset_ns, drift_ppm=fit.drift * 1e6, residual_ns=fit.error_ns)
            facts["clock_samples"] = fit.samples
        heading = device_track(device.name, "", Role.HEADING)
        self.add(heading, "device", "device registration", time, None, {**properties, **facts, **more})

    def add_sample(self, track: Track, time: int, value: float) -> None:
        self._samples.append((time, self._tracks.number(track), value))

    def first_time(self, default: int) -> int:
        return min((row[0] for rows in (self._events, self._samples) for row in rows), default=default)

    def build(self, ledger: Ledger) -> Part:
        events = Events.of(*np.array(self._events, np.int64).reshape(-1, 7).T)
        samples = Samples.of(*zip(*self._samples, strict=True))
        part = Part(self._pool, self._tracks.freeze(), events, samples=samples)
        return with_arrows(part, Arrows.of(*zip(*self._arrows, strict=True)), ledger)


def known(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
