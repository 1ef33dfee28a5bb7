"""Describes one rank's tracks to Perfetto.

Perfetto opens with every group collapsed, and then draws only the slices of root tracks that have children. So whatever
should show at once is such a root. Roots are sorted by name, and only their children keep a given order. Sibling
tracks of one name are drawn as one row, which is how lanes join up.
"""

from __future__ import annotations

import itertools
import re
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

THREADS = "CPU threads"  # the root of a lone rank's processes
# Siblings are shown by their order number, and each type of sibling has its own band of those numbers: first devices,
# then a band for each role, then processes.
_BAND = 1 << 24
_FIRST_ROLE_BAND, _PROCESS_BAND = 2, 16
_NUMBER = re.compile(r"\d+")


@dataclass(frozen=True)
class RankSlot:
    """A rank's position in a file. Ranks are encoded separately, so their ids interleave to avoid collisions."""

    index: int
    count: int
    title: str  # the titles of a file's ranks sort in their order
    splits_devices: bool  # whether each device is a root, and not a child of its rank
    are_steps_lined_up: bool  # with those of another run, so that the time between them means nothing
    notes: str

    def unique(self, number: int) -> int:
        return number * self.count + self.index


def slots(timeline: Timeline) -> list[RankSlot]:
    count, diagnostics = len(timeline.ranks), Diagnostics(timeline.notes)
    splits_devices = count == 1 or timeline.layout == Layout.DEVICES
    is_lined_up = bool(diagnostics.count(Reason.RUNS_START_TOGETHER))
    notes = ["What was filtered out shows as idle."] * bool(diagnostics.count(Reason.CUT_BY_SELECTION))
    notes += map(str, timeline.notes)
    return [
        RankSlot(index, count, title, splits_devices, is_lined_up, "\n".join(notes * (index == 0)))
        for index, title in enumerate(_sortable_titles(timeline.ranks))
    ]


def _sortable_titles(ranks: tuple[Rank, ...]) -> list[str]:
    """Pad the ranks' numbers. If the titles are still out of order, as "before" and "after" are, number them."""
    width, titles = len(str(max((rank.number or 0 for rank in ranks), default=0))), []
    for rank in ranks:
        number = "" if rank.number is None else f"Rank {rank.number:0{width}}"
        titles.append(" · ".join(filter(None, [rank.label, number, rank.replica, rank.host])))
    if len(titles) == 1 or all(a and a.lower() < b.lower() for a, b in itertools.pairwise(titles)):
        return titles
    return [
        f"Trace {place:0{len(str(len(titles)))}} · {title}".removesuffix(" · ") for place, title in enumerate(titles, 1)
    ]


class TrackTree:
    def __init__(self, slot: RankSlot) -> None:
        self.rank = Rank()  # a recording learns of devices as it goes
        self._slot = slot
        self._count = 0
        self._rank_uuid = 0
        self._groups: dict[tuple[str, bool], int] = {}
        self._allocations: dict[int, int] = {}  # the group of them under each process
        self._orders: dict[Track, int] = {}
        self.unwritten = bytearray()  # the packets that describe new tracks

    def open_lane(self, track: Track, for_messages: bool) -> int:
        """Describe a new lane of a track, and return its uuid. Sends and receives get a row below their thread's."""
        parent = self._group(track)
        band = _FIRST_ROLE_BAND + list(Role).index(track.role)
        if track.role == Role.ALLOCATIONS:
            if parent not in self._allocations:
                self._allocations[parent] = self._add(parent, "Allocations", band * _BAND, is_group=True)
            parent = self._allocations[parent]
        is_groups_own_row = track.role == Role.HEADING or (_is_drawn(track) and track.name == track.group)
        if is_groups_own_row and track not in self._orders:
            self._orders[track] = 0
            return parent
        order = self._orders.setdefault(track, band * _BAND + 2 * len(self._orders)) + for_messages
        name = track.lane_name(for_messages)
        return self._add(parent, name, order, unit=track.unit if track.role == Role.COUNTER else None)

    def _group(self, track: Track) -> int:
        key = (track.group, track.on_device)
        if key not in self._groups:
            if track.on_device:
                self._groups[key] = self._open_device(track.group)
            elif track.group and _is_drawn(track):
                self._groups[key] = self._add(0, track.group, 0, is_group=True)
            else:
                self._groups[key] = self._open_process(track.group)
        return self._groups[key]

    def _open_device(self, name: str) -> int:
        device, slot = self.rank.device(name), self._slot
        about = _describe_device(device)
        if not slot.splits_devices:
            return self._add(self._open_process(""), device.title, len(self._groups), about, is_group=True)
        width = max((len(digits) for known in self.rank.devices for digits in _NUMBER.findall(known.name)), default=0)
        title = _NUMBER.sub(lambda digits: digits[0].zfill(width), name) + device.title.removeprefix(name)
        title = f"Device of {slot.title} · {title}" if slot.count > 1 else title
        return self._add(0, title, 0, "\n".join(filter(None, [about, slot.notes])), is_group=True)

    def _open_process(self, name: str) -> int:
        if not self._rank_uuid:
            slot = self._slot
            title = slot.title if slot.count > 1 else " · ".join(filter(None, [THREADS, slot.title]))
            about = "\n".join(filter(None, [_describe_rank(self.rank), slot.notes]))
            self._rank_uuid = self._add(0, title, 0, about, is_group=True)
        if not name:
            return self._rank_uuid
        return self._add(self._rank_uuid, name, _PROCESS_BAND * _BAND + len(self._groups), is_group=True)

    def _add(
        self, parent: int, name: str, order: int, about: str = "", *, is_group: bool = False, unit: str | None = None
    ) -> int:
        uuid = 1 + self._slot.unique(self._count)
        self._count += 1
        self.unwritten += _native.encode_track(uuid, parent, name, about, order, is_group, unit)
        return uuid


def _is_drawn(track: Track) -> bool:
    """Whether kprof draws the track. Its group is then a device, the rank, or a root of its own such as the steps."""
    return track.role in (Role.OVERVIEW, Role.EXPLANATION)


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
