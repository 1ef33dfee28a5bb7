"""Describes one rank's tracks to Perfetto.

Perfetto keeps a given order only among the children of a custom track, so everything hangs from
one root. Sibling tracks of one name are drawn as one row, which is how lanes join up.
"""

from __future__ import annotations

from dataclasses import dataclass

from kprof_trace import _native
from kprof_trace.model.args import parse_json
from kprof_trace.model.clocks import ClockFit
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.reasons import Reason
from kprof_trace.model.timeline import Device, Rank, Timeline
from kprof_trace.model.tracks import Role, Track
from kprof_trace.util.choices import Layout
from kprof_trace.util.text import duration

_ROOT = 1
_OVERVIEW = 2**32 - 1  # a second root, so that one click opens it. Roots are shown by name
# Siblings are shown by their order number, and each type of sibling has its own band of those numbers: first devices,
# then a band for each role, then processes, then ranks.
_BAND = 1 << 24
_FIRST_ROLE_BAND, _PROCESS_BAND, _RANK_BAND = 2, 16, 64
_DEVICES_PER_RANK = 1024  # where the devices of all ranks are siblings


@dataclass(frozen=True)
class RankSlot:
    """A rank's position in a file. Ranks are encoded separately, so their ids interleave to avoid collisions."""

    index: int
    count: int
    layout: Layout

    def unique(self, number: int) -> int:
        return number * self.count + self.index


def encode_root(timeline: Timeline) -> bytes:
    first, alone = timeline.ranks[0], len(timeline.ranks) == 1
    plural = "Runs" if all(rank.label for rank in timeline.ranks) else "Ranks"
    name = _rank_title(first) if alone else plural
    lines = [_describe_rank(first) if alone else "", *map(str, timeline.notes)]
    return _native.encode_track(_ROOT, 0, name, "\n".join(filter(None, lines)), 0, True, None)


def encode_overview(timeline: Timeline) -> bytes:
    is_filtered = Diagnostics(timeline.notes).count(Reason.CUT_BY_SELECTION)
    name = "Overview (what was filtered out shows as idle)" if is_filtered else "Overview"
    about = "What each rank is doing. Computing hides communication, and that hides waiting for a late rank."
    return _native.encode_track(_OVERVIEW, 0, name, about, 0, True, None)


class TrackTree:
    def __init__(self, slot: RankSlot) -> None:
        self.rank = Rank()  # a recording learns of devices as it goes
        self._slot = slot
        self._count = 0
        self._rank_uuid = _ROOT if slot.count == 1 else 0
        self._groups: dict[tuple[str, bool], int] = {}
        self._allocations: dict[int, int] = {}  # the group of them under each process
        self._orders: dict[Track, int] = {}
        self.unwritten = bytearray()  # the packets that describe new tracks

    def open_lane(self, track: Track) -> int:
        """Describe a new lane of a track, and return its uuid."""
        if track.role == Role.OVERVIEW:
            return self._add(_OVERVIEW, track.name, self._slot.index)
        parent = self._group(track)
        band = _FIRST_ROLE_BAND + list(Role).index(track.role)
        if track.role == Role.ALLOCATIONS:
            if parent not in self._allocations:
                self._allocations[parent] = self._add(parent, "Allocations", band * _BAND, is_group=True)
            parent = self._allocations[parent]
        if track.role == Role.HEADING and track not in self._orders:
            self._orders[track] = 0
            return parent
        order = self._orders.setdefault(track, band * _BAND + len(self._orders))
        return self._add(parent, track.name, order, unit=track.unit if track.role == Role.COUNTER else None)

    def _group(self, track: Track) -> int:
        key = (track.group, track.on_device)
        if key not in self._groups:
            self._groups[key] = self._open_device(track.group) if track.on_device else self._open_process(track.group)
        return self._groups[key]

    def _open_device(self, name: str) -> int:
        device = self.rank.device(name)
        if self._slot.layout == Layout.DEVICES and self._slot.count > 1:
            parent, title = _ROOT, f"{self.rank.title} · {device.title}"
            order = self._slot.index * _DEVICES_PER_RANK + min(len(self._groups), _DEVICES_PER_RANK - 1)
        else:
            parent, title, order = self._open_process(""), device.title, len(self._groups)
        return self._add(parent, title, order, _describe_device(device), is_group=True)

    def _open_process(self, name: str) -> int:
        if not self._rank_uuid:
            order = _RANK_BAND * _BAND + self._slot.index
            self._rank_uuid = self._add(_ROOT, _rank_title(self.rank), order, _describe_rank(self.rank), is_group=True)
        if not name:
            return self._rank_uuid
        return self._add(self._rank_uuid, name, _PROCESS_BAND * _BAND + len(self._groups), is_group=True)

    def _add(
        self, parent: int, name: str, order: int, about: str = "", *, is_group: bool = False, unit: str | None = None
    ) -> int:
        uuid = _ROOT + 1 + self._slot.unique(self._count)
        self._count += 1
        self.unwritten += _native.encode_track(uuid, parent, name, about, order, is_group, unit)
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
