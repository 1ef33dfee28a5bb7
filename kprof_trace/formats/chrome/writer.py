"""Writes Chrome's JSON trace format, for tools that read nothing else.

Every lane is a thread of its own, because Perfetto drops slices that partly overlap on one thread. Our header goes in a
top-level entry that other readers ignore.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from google.protobuf.json_format import MessageToDict
from isal import isal_zlib

from kprof_trace import _native
from kprof_trace.formats.chrome.dialect import OWN_MEMBER, PROVENANCE_MEMBER
from kprof_trace.formats.chrome.own_json import describe_part
from kprof_trace.formats.lanes import LaneAllocator
from kprof_trace.formats.provenance import Provenance
from kprof_trace.formats.schema import header
from kprof_trace.formats.written import Written
from kprof_trace.model.tables import LINK_ID_LIMIT, Step
from kprof_trace.model.timeline import Rank, Timeline
from kprof_trace.model.tracks import Role, Track

_CHUNK_BYTES = 1 << 20


def encode(timeline: Timeline, written: Written) -> Iterator[bytes]:
    # Most readers store times as doubles, which are exact to the nanosecond only while they are small.
    base = max(timeline.start() // 10**9 - 1, 0) * 10**9
    provenance = json.dumps(vars(Provenance.of(timeline)), default=sorted)
    opening = f'"baseTimeNanoseconds":{base},"displayTimeUnit":"ns","{PROVENANCE_MEMBER}":{provenance}'
    yield f'{{{opening},"traceEvents":[\n'.encode()
    yield b'{"ph":"M","name":"process_sort_index","pid":1,"args":{"sort_index":1}}'
    threads = _Threads()
    arrows, ranks, parts = LINK_ID_LIMIT, [], []
    for index, rank in enumerate(timeline.ranks):
        allocator = LaneAllocator(partial(threads.open_lane, index, rank))
        lanes: dict[Track, set[int]] = {}
        steps: list[Step] = []
        for part in rank.load():
            order = _native.time_order(part.events.start, part.events.end)
            placed = allocator.place(part, order)
            yield threads.take_metadata()
            listed = [("", 0)] * (threads.count + 1)
            for track, tids in placed.lanes.items():
                lanes.setdefault(track, set()).update(tids)
                for tid in tids:
                    listed[tid] = (f'"pid":{threads.pid(index, track)},"tid":{tid}', part.pool.intern(track.name))
            columns = placed.part.to_native()
            formatter = _native.JsonFormatter(part.pool, columns, order, listed, base, written.slices, arrows)
            yield from iter(partial(formatter.next, _CHUNK_BYTES), b"")
            written.count(part)
            arrows += len(part.arrows)
            steps += part.steps
            parts.append(describe_part(index, part, order))
        ranks.append(header.encode_part(index, {track: sorted(tids) for track, tids in lanes.items()}, steps))
    ours = {"header": MessageToDict(header.encode(timeline)), "ranks": list(map(MessageToDict, ranks)), "parts": parts}
    yield f'\n],"{OWN_MEMBER}":{json.dumps(ours, sort_keys=True)}}}\n'.encode()


def compressed(chunks: Iterable[bytes], suffix: str) -> Iterator[bytes]:
    """Compress the chunks if the suffix asks for it."""
    compressor: Any
    if suffix.endswith(".gz"):
        compressor = isal_zlib.compressobj(3, wbits=31)
    elif suffix.endswith(".zst"):
        import zstandard

        compressor = zstandard.ZstdCompressor(write_checksum=True).compressobj()
    else:
        yield from chunks
        return
    yield from map(compressor.compress, chunks)
    yield compressor.flush()


class _Threads:
    """Gives each device or process a pid, and each lane a tid."""

    def __init__(self) -> None:
        self.count = 0
        self._pids: dict[tuple[int, str, bool], int] = {}
        self._metadata: list[str] = []

    def pid(self, rank_index: int, track: Track) -> int:
        return self._pids[rank_index, track.group, track.on_device]

    def open_lane(self, rank_index: int, rank: Rank, track: Track, for_messages: bool) -> int:
        key = (rank_index, track.group, track.on_device)
        if key not in self._pids:
            self._pids[key] = len(self._pids) + 1
            group = rank.device(track.group).title if track.on_device else track.group or "Host"
            self._name("process", self._pids[key], 0, " · ".join(filter(None, [rank.title, group])))
        self.count += 1
        if track.role != Role.COUNTER:
            self._name("thread", self._pids[key], self.count, track.lane_name(for_messages))
        return self.count

    def take_metadata(self) -> bytes:
        events, self._metadata = self._metadata, []
        return "".join(f",\n{event}" for event in events).encode()

    def _name(self, what: str, pid: int, tid: int, name: str) -> None:
        for key, value in (("name", name), ("sort_index", tid or pid)):
            event = {"ph": "M", "name": f"{what}_{key}", "pid": pid, "tid": tid, "args": {key: value}}
            self._metadata.append(json.dumps(event))
