"""Decides which row of the timeline each pid and tid of a Chrome trace stands for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kprof_trace.formats.chrome.scan import Records, Scan
from kprof_trace.model import args
from kprof_trace.model.columns import distinct, group_ids
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.tracks import Role, Track, TrackList, device_track, thread_title
from kprof_trace.text import natural_order

# Metadata events, and the argument that each one carries.
_METADATA = {
    "process_name": "name",
    "process_labels": "labels",
    "process_sort_index": "sort_index",
    "thread_name": "name",
    "thread_sort_index": "sort_index",
}
_DEVICE_LABEL = re.compile(r"(?!CPU)[A-Z]{3,4} \d+")
_KIND_BITS = 12


class Placer:
    def __init__(self, scanned: Scan, metadata: Records, is_kineto: bool, thread_names: Mapping[str, str]) -> None:
        self.tracks = TrackList()
        self._threads = scanned.threads
        self._is_kineto = is_kineto
        self._thread_names = thread_names
        self._metadata = _read_metadata(scanned, metadata)
        self._device_pids: set[str] = set()
        self._host_threads: set[tuple[str, str]] = set()
        self._main_pid: str | None = None  # the one process whose rows need no heading

    def place(self, part: Part, thread_rows: int) -> Part:
        """Replace the threads in the track column with tracks. Rows past `thread_rows` belong to a process."""
        events = part.events
        # Kinds are single bits, so their logarithm packs them beside the thread.
        bit_of_kind = np.zeros(1 << _KIND_BITS, np.uint32)
        bit_of_kind[1 << np.arange(_KIND_BITS)] = np.arange(_KIND_BITS)
        places = events.track[:thread_rows] * np.uint32(_KIND_BITS) + bit_of_kind.take(part.kind[:thread_rows])
        used = [
            (place, self._threads[place // _KIND_BITS], Kind(1 << place % _KIND_BITS)) for place in distinct(places)
        ]
        self._survey([(thread, kind) for _, thread, kind in used])

        numbers = np.zeros(len(self._threads) * _KIND_BITS, np.uint32)
        for place, thread, kind in sorted(used, key=lambda entry: self._order(*entry[1:])):
            numbers[place] = self.tracks.number(self._track(thread, kind))
        rest = events.take(np.arange(thread_rows, len(events)))
        ids, firsts = group_ids(rest.track, rest.category)
        wide = [self._process_row(rest.track[row], part.pool.text(rest.category[row])) for row in firsts]
        track = np.concatenate([numbers.take(places), np.array(wide, np.uint32)[ids]])
        return part.with_same_kinds(tracks=self.tracks.freeze(), events=replace(events, track=track))

    def counter(self, thread: int, name: str) -> int:
        pid = self._threads[thread][0]
        if self._is_device(pid) and all(host != pid for host, _ in self._host_threads):
            return self.tracks.number(device_track(self.device_name(pid), name, Role.COUNTER))
        return self.tracks.number(Track(self._process_name(pid), name, Role.COUNTER))

    def device_name(self, pid: str) -> str:
        label = self._text("process_labels", pid)
        return label if _DEVICE_LABEL.fullmatch(label) else f"GPU {pid}" if pid.isdigit() else pid or "GPU"

    def _survey(self, used: list[tuple[tuple[str, str], Kind]]) -> None:
        """Tell devices from processes. Device 1 and process 1 can share a pid, so threads decide."""
        if self._is_kineto:
            self._device_pids = {pid for (pid, _), kind in used if kind & Kind.ON_DEVICE}
        for (pid, tid), kind in used:
            # MTIA logs some runtime calls on the device itself.
            calls = kind == Kind.RUNTIME and not self._text("process_labels", pid).startswith("MTIA")
            if calls or kind & (Kind.OPERATOR | Kind.RANGE):
                self._host_threads.add((pid, tid))
        busy = {pid for pid, _ in self._host_threads} or {pid for (pid, _), _ in used if not self._is_device(pid)}
        if self._is_kineto and len(busy) == 1:
            (self._main_pid,) = busy

    def _is_device(self, pid: str) -> bool:
        labelled = self._is_kineto and _DEVICE_LABEL.fullmatch(self._text("process_labels", pid))
        return pid in self._device_pids or bool(labelled)

    def _track(self, thread: tuple[str, str], kind: Kind) -> Track:
        pid, tid = thread
        name = self._text("thread_name", pid, tid)
        on_host = kind & (Kind.OPERATOR | Kind.RANGE | Kind.PYTHON) or thread in self._host_threads
        if kind & Kind.ON_DEVICE or (self._is_device(pid) and not on_host):
            if not name or name.startswith("thread "):
                name = f"stream {tid}" if tid.lstrip("-").isdigit() else tid or "stream"
            suffix = {Kind.DEVICE_RANGE: " · ranges", Kind.GRAPH: " · graphs", Kind.WAIT: " · waits"}.get(kind, "")
            return device_track(self.device_name(pid), name + suffix, Role.RANGES if suffix else Role.STREAM)
        if tid in self._thread_names:
            name = thread_title(tid, self._thread_names[tid])
        elif self._is_kineto and pid == "-1":
            name = "profiler overhead"
        elif not name.startswith(f"thread {tid}"):
            name = thread_title(tid, name) if tid.lstrip("-").isdigit() else name or tid or "thread"
        return Track(self._process_name(pid), name + " · Python" * (kind == Kind.PYTHON), Role.THREAD)

    def _process_row(self, thread: int, category: str) -> int:
        group = self._process_name(self._threads[thread][0])
        return self.tracks.number(Track(group, category or "events", Role.ASYNC))

    def _process_name(self, pid: str) -> str:
        if self._main_pid is not None or not pid:
            return ""
        name = self._text("process_name", pid)
        return f"{name or 'process'} {pid}" if pid.lstrip("-").isdigit() else name or pid

    def _order(self, thread: tuple[str, str], kind: Kind) -> tuple[Any, ...]:
        pid, tid = thread
        process = (pid != self._main_pid, self._index("process_sort_index", pid), natural_order(pid))
        return (
            *process,
            tid != pid,
            self._index("thread_sort_index", pid, tid),
            natural_order(tid),
            kind == Kind.PYTHON,
        )

    def _text(self, name: str, pid: str, tid: str = "") -> str:
        return str(self._metadata.get((name, pid, tid), "")).strip()

    def _index(self, name: str, pid: str, tid: str = "") -> float:
        index = self._metadata.get((name, pid, tid), 0)
        return index if isinstance(index, int | float) else 0


def _read_metadata(scanned: Scan, records: Records) -> dict[tuple[str, str, str], object]:
    """Return the last value of each entry, by its name, pid and (for a thread's) tid."""
    pool = scanned.pool
    known = np.isin(records.name, [pool.find(name) for name in _METADATA])
    scanned.note(Reason.UNSUPPORTED_PHASE, records.take(~known))
    rows = np.flatnonzero(known)[::-1]
    found: dict[tuple[str, str, str], object] = {}
    for row in np.sort(rows[group_ids(records.name[rows], records.thread[rows])[1]]):
        name, (pid, tid) = pool.text(records.name[row]), scanned.threads[records.thread[row]]
        value = args.unpack(pool, records.args[row]).get(_METADATA[name])
        if value is not None:
            found[name, pid, tid if name.startswith("thread") else ""] = value
    return found
