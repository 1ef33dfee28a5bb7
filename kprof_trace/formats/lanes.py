"""Splits each track into lanes in which slices nest properly, and keeps the lanes stable from part to part."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kprof_trace import _native
from kprof_trace.model.columns import Rows, distinct, gather, tally
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part
from kprof_trace.model.tracks import Role, Track
from kprof_trace.util.text import natural_order


class Placed(NamedTuple):
    part: Part  # with lane ids in its track columns, and its samples in time order
    lanes: dict[Track, list[int]]  # the tracks in use, in the order in which they are shown
    busiest: int  # the id of the lane with most events, or 0


@dataclass
class _Lane:
    track: Track
    for_messages: bool  # a host's sends and receives stay open across its operators, so they get lanes of their own
    end: int = 0  # of its last slice
    id: int = 0  # once it has been opened


class LaneAllocator:
    """Allocates the lanes of one rank. `open_lane` is called once for each new lane, and returns its id."""

    def __init__(self, open_lane: Callable[[Track, bool], int]) -> None:
        self._open_lane = open_lane
        self._lanes: dict[Track, list[_Lane]] = {}
        self._counter_ids: dict[Track, int] = {}

    def place(self, part: Part, order: Rows) -> Placed:
        """Assign the part's events and samples to lanes. `order` lists the events by start time."""
        events = part.events
        lane, in_part = self._assign(part, order)

        sizes = tally(lane, len(in_part) or 1)
        slice_lanes: dict[Track, list[_Lane]] = {}
        for index in np.flatnonzero(sizes).tolist():
            slice_lanes.setdefault(in_part[index].track, []).append(in_part[index])
        counters = {part.tracks[number] for number in distinct(part.samples.track)}

        lanes: dict[Track, list[int]] = {}
        for shown in _in_display_order([t for t in part.tracks if t in slice_lanes or t in counters]):
            for used in slice_lanes.get(shown, ()):
                used.id = used.id or self._open_lane(shown, used.for_messages)
            lanes[shown] = [used.id for used in slice_lanes.get(shown, ())]
            if shown in counters:
                self._counter_ids[shown] = self._counter_ids.get(shown) or self._open_lane(shown, False)
                lanes[shown].append(self._counter_ids[shown])

        counter_ids = part.map_tracks(lambda counter: self._counter_ids.get(counter, 0), np.uint32)
        lane_ids = np.array([known.id for known in in_part], np.uint32)
        samples = part.samples.take(_native.time_order(part.samples.time, part.samples.time))
        samples = replace(samples, track=counter_ids[samples.track])
        placed = replace(part.with_events(track=gather(lane_ids, lane)), samples=samples)
        return Placed(placed, lanes, in_part[sizes.argmax()].id if len(events) else 0)

    def _assign(self, part: Part, order: Rows) -> tuple[Rows, list[_Lane]]:
        """Return each event's lane index, and the lanes. Only the lanes of this part's tracks are considered."""
        numbers = {track: number for number, track in enumerate(part.tracks)}
        lanes = [lane for track in numbers for lane in self._lanes.get(track, ())]
        events, count = part.events, len(part.tracks)
        known = [(numbers[lane.track] + count * lane.for_messages, lane.end) for lane in lanes]
        has_duplicates = len(numbers) < count
        track = part.map_tracks(numbers.get, np.uint32)[events.track] if has_duplicates else events.track
        messages = part.parallel_ranges.messages.row
        if len(messages := messages[events.are(Kind.RANGE, messages)]):
            track = track.copy()
            track[messages] += count
        assigned, known = _native.assign_lanes(events.start, events.end, track, order, known)
        for number, _ in known[len(lanes) :]:
            lanes.append(_Lane(part.tracks[number % count], number >= count))
            self._lanes.setdefault(lanes[-1].track, []).append(lanes[-1])
        for lane, (_, end) in zip(lanes, known, strict=True):
            lane.end = end
        return assigned, lanes


def _in_display_order(tracks: list[Track]) -> list[Track]:
    """Sort devices and their tracks by name. Processes and threads keep the order of their source."""
    roles = list(Role)
    groups = dict.fromkeys(["", *(track.group for track in tracks if not track.on_device)])
    processes = {group: index for index, group in enumerate(groups)}
    on_devices, on_host = [t for t in tracks if t.on_device], [t for t in tracks if not t.on_device]
    on_devices.sort(key=lambda track: (natural_order(track.group), roles.index(track.role), natural_order(track.name)))
    on_host.sort(key=lambda track: (processes[track.group], roles.index(track.role)))
    return on_devices + on_host
