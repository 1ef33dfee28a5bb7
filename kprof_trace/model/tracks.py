"""The rows of the timeline."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple


class Role(StrEnum):
    """What a row holds. Within a device or a process, rows are shown in this order."""

    HEADING = "heading"  # the device's own row
    STREAM = "stream"
    COPIES = "copies"
    RANGES = "ranges"
    STEPS = "steps"
    THREAD = "thread"
    ASYNC = "async"
    COUNTER = "counter"


class Track(NamedTuple):
    group: str  # a device or a process; empty for a rank's only process
    name: str
    role: Role
    on_device: bool = False
    unit: str = ""


def device_track(device: str, name: str, role: Role, unit: str = "") -> Track:
    return Track(device, name, role, True, unit)


def thread_title(tid: object, name: str = "") -> str:
    return f"thread {tid} ({name})" if name else f"thread {tid}"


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
