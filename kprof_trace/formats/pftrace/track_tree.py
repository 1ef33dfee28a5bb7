"""Describes one rank's rows to Perfetto.

Perfetto keeps a given order only among the children of a custom track, so everything hangs from
one root. Sibling tracks of one name are drawn as one row, which is how lanes join up.
"""

from __future__ import annotations

from dataclasses import dataclass

from kprof_trace import _native
from kprof_trace.model.args import parse_json
from kprof_trace.model.timeline import ClockFit, Device, Rank, Timeline
from kprof_trace.model.tracks import Role, Track
from kprof_trace.text import duration

_ROOT = 1
_BAND = 1 << 24  # of order ranks, for each role


@dataclass(frozen=True)
class Seat:
    """A rank's place in a file. Ranks are encoded apart, so their ids interleave and cannot collide."""

    index: int
    count: int
    layout: str

    def unique(self, number: int) -> int:
        return number * self.count + self.index


def encode_root(timeline: Timeline) -> bytes:
    first, alone = timeline.ranks[0], len(timeline.ranks) == 1
    name = _rank_title(first) if alone else "Runs" if all(rank.label for rank in timeline.ranks) else "Ranks"
    lines = [_describe_rank(first)] * alone + [str(note) for note in timeline.notes]
    return _native.encode_track(_ROOT, 0, name, "\n".join(filter(None, lines)), 0, True, None)


class TrackTree:
    def __init__(self, seat: Seat) -> None:
        self.rank = Rank()  # a recording learns of devices as it goes
        self._seat = seat
        self._count = 0
        self._rank_uuid = _ROOT if seat.count == 1 else 0
        self._groups: dict[tuple[str, bool], int] = {}
        self._orders: dict[Track, int] = {}
        self._packets: list[bytes] = []

    def open_lane(self, track: Track) -> int:
        """Describe a new lane of a track, and return its uuid."""
        parent = self._group(track)
        if track.role == Role.HEADING and track not in self._orders:
            self._orders[track] = 0
            return parent
        order = self._orders.setdefault(track, (2 + list(Role).index(track.role)) * _BAND + len(self._orders))
        return self._add(parent, track.name, order, unit=track.unit if track.role == Role.COUNTER else None)

    def take_packets(self) -> bytes:
        packets, self._packets = self._packets, []
        return b"".join(packets)

    def _group(self, track: Track) -> int:
        key = (track.group, track.on_device)
        if key not in self._groups:
            self._groups[key] = self._open_device(track.group) if track.on_device else self._open_process(track.group)
        return self._groups[key]

    def _open_device(self, name: str) -> int:
        device = self.rank.device(name)
        if self._seat.layout == "devices" and self._seat.count > 1:
            order = self._seat.index * 1024 + min(len(self._groups), 1023)
            return self._add(_ROOT, f"{self.rank.title} · {device.title}", order, _describe_device(device), True)
        return self._add(self._open_process(""), device.title, len(self._groups), _describe_device(device), True)

    def _open_process(self, name: str) -> int:
        if not self._rank_uuid:
            order = 64 * _BAND + self._seat.index
            self._rank_uuid = self._add(_ROOT, _rank_title(self.rank), order, _describe_rank(self.rank), True)
        return self._add(self._rank_uuid, name, 16 * _BAND + len(self._groups), "", True) if name else self._rank_uuid

    def _add(
        self, parent: int, name: str, order: int, description: str = "", group: bool = False, unit: str | None = None
    ) -> int:
        uuid = _ROOT + 1 + self._seat.unique(self._count)
        self._count += 1
        self._packets.append(_native.encode_track(uuid, parent, name, description, order, group, unit))
        return uuid


def _rank_title(rank: Rank) -> str:
    return " · ".join(filter(None, [rank.title, rank.host])) or "Timeline"


def _describe_rank(rank: Rank) -> str:
    if rank.alignment is None:
        return ""
    return f"clock alignment: {rank.alignment.method}; {_describe_fit(rank.alignment.fit)}"


def _describe_device(device: Device) -> str:
    properties = parse_json(device.properties or "{}")
    lines = [f"{key}: {value}" for key, value in properties.items()] if isinstance(properties, dict) else []
    if device.peak_bytes_per_s:
        lines.append(f"peak bandwidth: {device.peak_bytes_per_s / 1e9:.6g} GB/s")
    if device.peak_flops:
        lines.append(f"peak compute: {device.peak_flops / 1e12:.6g} TFLOP/s")
    if device.fit:
        lines.append(f"clock: {_describe_fit(device.fit)}")
    return "\n".join(lines)


def _describe_fit(fit: ClockFit) -> str:
    error = "unknown" if fit.error_ns is None else duration(fit.error_ns)
    return f"offset {fit.offset_ns} ns, drift {fit.drift * 1e6:.3f} ppm, error {error}"
