"""Tracks: the rows that a timeline shows."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple

RATE_UNIT = "GB/s"  # of the counters that are derived from the work under them


class Role(StrEnum):
    """What a track shows. Within a device or a process, tracks appear in this order."""

    HEADING = "heading"  # the device's own row
    EXPLANATION = "explanation"
    STREAM = "stream"
    COPIES = "copies"
    RANGES = "ranges"
    STEPS = "steps"
    THREAD = "thread"
    ASYNC = "async"
    COUNTER = "counter"
    ALLOCATIONS = "allocations"  # of the thread of the same name. They are shown in a group that starts collapsed
    OVERVIEW = "overview"  # a row that sums up others, and shows while they are collapsed


class Track(NamedTuple):
    group: str  # a device or a process; empty for a rank's only process
    name: str
    role: Role
    on_device: bool = False
    unit: str = ""
    stream: int | None = None  # set if the track's work runs in order, on one numbered stream
    thread: int | None = None

    def lane_name(self, for_messages: bool) -> str:
        return f"{self.name} · sends and receives" if for_messages else self.name


def device_track(device: str, name: str, role: Role, unit: str = "", stream: int | None = None) -> Track:
    return Track(device, name, role, True, unit, stream)


def gpu_name(ordinal: int) -> str:
    return f"GPU {ordinal}"  # as the Kineto reader names it, so that both share a row


def stream_track(device: str, stream: int | None) -> Track:
    return device_track(device, "stream" if stream is None else f"stream {stream}", Role.STREAM, stream=stream)


def thread_track(tid: int, name: str = "", suffix: str = "") -> Track:
    """Return a thread's track. Every collector of a recording uses this, so that their events share the track."""
    title = f"thread {tid} ({name})" if name else f"thread {tid}"
    return Track("", title + suffix, Role.THREAD, thread=tid)


class TrackList:
    """Numbers tracks in the order in which they are first asked for."""

    def __init__(self, tracks: tuple[Track, ...] = ()) -> None:
        self._tracks = list(tracks)
        self._numbers = {track: number for number, track in enumerate(tracks)}

    def number(self, track: Track) -> int:
        if track not in self._numbers:
            self._numbers[track] = len(self._tracks)
            self._tracks.append(track)
        return self._numbers[track]

    def __getitem__(self, number: int) -> Track:
        return self._tracks[number]

    def freeze(self) -> tuple[Track, ...]:
        return tuple(self._tracks)
