"""Writes Perfetto's protobuf format. docs/file-format.md describes the result."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from functools import partial

import deflate

from kprof_trace import _native
from kprof_trace.formats.lanes import LaneAllocator
from kprof_trace.formats.pftrace.overview import Overview
from kprof_trace.formats.pftrace.track_tree import RankSlot, TrackTree, slots
from kprof_trace.formats.schema import derived, header
from kprof_trace.formats.schema import kprof_trace_pb2 as pb
from kprof_trace.formats.written import Written
from kprof_trace.model.part import Part
from kprof_trace.model.timeline import Clock, Rank, Timeline
from kprof_trace.util import progress
from kprof_trace.util.parallel import Executor, beside, map_in_order

_CHUNK_BYTES = 400_000  # Perfetto wants a packet under 512 KB
# libdeflate makes files 12% to 17% smaller than ISA-L's best level does. A small part can afford its level 6.
_SMALL_PART, _SMALL_LEVEL, _LARGE_LEVEL = 250_000, 6, 3
_FEW_RANKS = 2  # this many are encoded in turn, since in parallel they would all be in memory at once
_WORTH_THREADS = 30_000  # events


def encode(timeline: Timeline, written: Written, executor: Executor | None = None) -> Iterator[bytes]:
    yield encode_opening(timeline)
    count, jobs = len(timeline.ranks), zip(timeline.ranks, slots(timeline), strict=True)
    if count == 1 or (count <= _FEW_RANKS and executor is None):
        for job in jobs:
            yield from _encode_rank(*job, written)
        return
    for done, (encoded, counts) in enumerate(map_in_order(_encode_whole_rank, jobs, executor), 1):
        progress.report("Writing", done, count)
        written.slices += counts.slices
        written.samples += counts.samples
        yield encoded


def encode_opening(timeline: Timeline) -> bytes:
    first = header.encode(timeline)
    first.schema = _deflated(pb.DESCRIPTOR.serialized_pb, _SMALL_LEVEL)
    wall_clock = _native.encode_wall_clock() if timeline.clock == Clock.UNIX else b""
    return _framed(pb.Packet(header=first)) + wall_clock


def encode_header(timeline: Timeline) -> bytes:
    """Encode a later header, which replaces the ones before it."""
    return _framed(pb.Packet(header=header.encode(timeline)))


class RankEncoder:
    """Encodes the parts of one rank, in order, onto the same tracks."""

    def __init__(self, slot: RankSlot) -> None:
        self._slot = slot
        self._tree = TrackTree(slot)
        self._lanes = LaneAllocator(self._tree.open_lane)
        self._overview = Overview(slot)
        self._parts = 0

    def encode(self, rank: Rank, parts: Iterable[Part]) -> Iterator[bytes]:
        """Encode some parts, and after them their overview."""
        for part in parts:
            with beside(partial(self._overview.add, part), is_worth_it=self._is_worth_threads(len(part.events))):
                yield from self._encode_part(rank, part)
        if drawn := self._overview.take():
            yield from self._encode_part(rank, drawn)

    def _encode_part(self, rank: Rank, part: Part) -> Iterator[bytes]:
        self._tree.rank = rank
        order = _native.time_order(part.events.start, part.events.end)
        encoded = derived.encode(part, order)
        placed = self._lanes.place(part, order)
        yield _framed(pb.Packet(part=header.encode_part(self._slot.index, placed.lanes, part.steps)))
        yield bytes(self._tree.unwritten)

        sequence = 1 + self._slot.unique(self._parts)
        self._parts += 1
        checksum = 0
        # The derived columns go first, so that a truncated file has them for all the events that it has.
        for offset in range(0, len(encoded), _CHUNK_BYTES):
            chunk = encoded[offset : offset + _CHUNK_BYTES]
            checksum = deflate.crc32(chunk, checksum)
            yield _framed(pb.Packet(meaning=chunk))
        encoder = _native.PacketEncoder(part.pool, placed.part.to_native(), order, sequence, placed.busiest)
        for compressed in self._compress(iter(partial(encoder.next, _CHUNK_BYTES), b""), len(part.events)):
            checksum = deflate.crc32(compressed, checksum)
            if self._slot.count == 1:
                progress.report("Writing", encoder.events_done(), len(part.events))
            yield _framed(pb.Packet(compressed_packets=compressed))
        yield _framed(pb.Packet(part_end=pb.PartEnd(checksum=checksum)))
        self._tree.unwritten.clear()  # only now: if a write fails, the next part describes those tracks again

    def _is_worth_threads(self, event_count: int) -> bool:
        return event_count > _WORTH_THREADS and self._slot.count <= _FEW_RANKS

    def _compress(self, chunks: Iterator[bytes], event_count: int) -> Iterator[bytes]:
        """Compress the chunks. This is a third of a large conversion, so threads do it unless ranks occupy them."""
        is_large = event_count > _SMALL_PART
        jobs = ((chunk, _LARGE_LEVEL if is_large else _SMALL_LEVEL) for chunk in chunks)
        if self._is_worth_threads(event_count):
            return map_in_order(_deflated, jobs, None)
        return itertools.starmap(_deflated, jobs)


def _deflated(data: bytes, level: int) -> bytes:
    return bytes(deflate.zlib_compress(data, level))


def _encode_rank(rank: Rank, slot: RankSlot, written: Written) -> Iterator[bytes]:
    def counted(part: Part) -> Part:
        written.count(part)
        return part

    return RankEncoder(slot).encode(rank, map(counted, rank.load()))


def _encode_whole_rank(rank: Rank, slot: RankSlot) -> tuple[bytes, Written]:
    written = Written()
    return b"".join(_encode_rank(rank, slot, written)), written


def _framed(packet: pb.Packet) -> bytes:
    return pb.File(packet=[packet]).SerializeToString()
