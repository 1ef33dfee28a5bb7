"""Spreads each track over lanes in which slices nest, and keeps lanes steady from part to part."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kprof_trace import _native
from kprof_trace.model.columns import Rows, distinct
from kprof_trace.model.part import Part
from kprof_trace.model.tracks import Role, Track, TrackList
from kprof_trace.text import natural_order


class Placed(NamedTuple):
    part: Part  # with lane ids in its track columns, and its samples in time order
    order: Rows  # in which its events begin
    lanes: dict[Track, list[int]]  # the tracks in use, in the order in which they are shown
    busiest: int  # the id of the lane with most events, or 0


class LaneBook:
    """The lanes of one rank. `open_lane` is called once for each, and returns its id."""

    def __init__(self, open_lane: Callable[[Track], int]) -> None:
        self._open_lane = open_lane
        self._tracks = TrackList()
        self._lanes: list[tuple[int, int]] = []  # track, and when its last slice ends
        self._lane_ids: list[int] = []
        self._counter_ids: dict[Track, int] = {}

    def place(self, part: Part) -> Placed:
        events = part.events
        order = _native.time_order(events.start, events.end)
        numbers = part.map_tracks(self._tracks.number, np.uint32)
        numbers_are_unchanged = np.array_equal(numbers, np.arange(len(numbers)))
        track = events.track if numbers_are_unchanged else numbers[events.track]
        lane, self._lanes = _native.assign_lanes(events.start, events.end, track, order, self._lanes)
        self._lane_ids += [0] * (len(self._lanes) - len(self._lane_ids))

        sizes = np.bincount(lane, minlength=1)
        slice_lanes: dict[Track, list[int]] = {}
        for index in np.flatnonzero(sizes).tolist():
            slice_lanes.setdefault(self._tracks[self._lanes[index][0]], []).append(index)
        counters = {part.tracks[number] for number in distinct(part.samples.track)}

        lanes: dict[Track, list[int]] = {}
        for shown in _in_display_order([t for t in part.tracks if t in slice_lanes or t in counters]):
            for index in slice_lanes.get(shown, ()):
                self._lane_ids[index] = self._lane_ids[index] or self._open_lane(shown)
            lanes[shown] = [self._lane_ids[index] for index in slice_lanes.get(shown, ())]
            if shown in counters:
                self._counter_ids[shown] = self._counter_ids.get(shown) or self._open_lane(shown)
                lanes[shown].append(self._counter_ids[shown])

        counter_ids = part.map_tracks(lambda counter: self._counter_ids.get(counter, 0), np.uint32)
        samples = part.samples.take(_native.time_order(part.samples.time, part.samples.time))
        placed = replace(
            part,
            events=replace(events, track=np.array(self._lane_ids, np.uint32).take(lane)),
            samples=replace(samples, track=counter_ids[samples.track]),
        )
        return Placed(placed, order, lanes, self._lane_ids[sizes.argmax()] if len(events) else 0)


def _in_display_order(tracks: list[Track]) -> list[Track]:
    """Devices and their tracks go by name. Processes and threads keep the order of their source."""
    roles = list(Role)
    groups = dict.fromkeys(["", *(track.group for track in tracks if not track.on_device)])
    processes = {group: index for index, group in enumerate(groups)}
    on_devices = sorted(
        (track for track in tracks if track.on_device),
        key=lambda track: (natural_order(track.group), roles.index(track.role), natural_order(track.name)),
    )
    on_host = sorted(
        (track for track in tracks if not track.on_device),
        key=lambda track: (processes[track.group], roles.index(track.role)),
    )
    return on_devices + on_host
