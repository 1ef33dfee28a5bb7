"""Reads a .pftrace that we wrote, from the same packets that Perfetto reads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from google.protobuf.message import DecodeError
from isal import isal_zlib

from kprof_trace import _native
from kprof_trace.errors import TraceError
from kprof_trace.formats.input_file import InflateError, Source
from kprof_trace.formats.schema import header
from kprof_trace.formats.schema import kprof_trace_pb2 as pb
from kprof_trace.model.args import Arg
from kprof_trace.model.kinds import REPAIRED
from kprof_trace.model.notes import Ledger
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.spool import Blob, Spool
from kprof_trace.model.timeline import PartSource, Timeline

_MAX_PACKET_BYTES = 1 << 30


@dataclass
class _StoredPart:
    header: pb.PartHeader
    position: int
    chunks: list[Blob] = field(default_factory=list)
    checksum: int = 0
    verdict: Reason | None = Reason.CUT_SHORT  # until its end turns up


def read(source: Source) -> Timeline:
    ledger, spool = Ledger(), Spool()
    timeline: Timeline | None = None
    parts: list[_StoredPart] = []
    for position, packet in _packets(source, ledger):
        if packet.HasField("header"):
            try:
                timeline = header.decode(packet.header)
            except header.NewerFormatError as error:
                raise source.error(error) from None
            except (ValueError, TypeError):
                ledger.add(Reason.DAMAGED_BYTES, position=position)
        elif packet.HasField("part"):
            parts.append(_StoredPart(packet.part, position))
        elif packet.HasField("part_end") and parts and parts[-1].verdict is Reason.CUT_SHORT:
            parts[-1].verdict = None if packet.part_end.checksum == parts[-1].checksum else Reason.DAMAGED_BYTES
        elif packet.HasField("compressed_packets"):
            if not parts or parts[-1].verdict is not Reason.CUT_SHORT:
                ledger.add(Reason.DAMAGED_BYTES, position=position)  # its part's header is lost
                continue
            parts[-1].chunks.append(spool.put(packet.compressed_packets))
            parts[-1].checksum = isal_zlib.crc32(packet.compressed_packets, parts[-1].checksum)
    if timeline is None:
        raise source.error("is a kprof_trace file whose header is damaged or cut short")

    sources: list[list[PartSource]] = [[] for _ in timeline.ranks]
    for part in parts:
        try:
            header.decode_part(part.header)
            load = partial(_decode, str(source.path), part.header.SerializeToString(), part.chunks, not part.verdict)
            sources[part.header.rank_index].append(load)
        except (ValueError, IndexError):
            part.verdict = Reason.DAMAGED_BYTES
        if part.verdict and not ledger.count(part.verdict):
            ledger.add(part.verdict, position=source.size if part.verdict is Reason.CUT_SHORT else part.position)
    if not all(sources) and not ledger.freeze():
        ledger.add(Reason.CUT_SHORT, position=source.size)  # every rank is written with at least one part
    ledger.extend(timeline.notes)
    ranks = tuple(replace(rank, parts=tuple(loads)) for rank, loads in zip(timeline.ranks, sources, strict=True))
    return replace(timeline, ranks=ranks, notes=ledger.freeze())


def _packets(source: Source, ledger: Ledger) -> Iterator[tuple[int, pb.Packet]]:
    """Yield the top-level packets, with their positions, up to the first break in the framing."""
    buffer, position = bytearray(), 0
    for chunk in source.chunks():
        buffer += chunk
        while frame := _frame(buffer):
            start, end = frame
            if buffer[0] != 0x0A or end > _MAX_PACKET_BYTES:
                ledger.add(Reason.DAMAGED_BYTES, position=position, detail="nothing after them could be read")
                return
            if end > len(buffer):
                break
            try:
                yield position, pb.Packet.FromString(bytes(buffer[start:end]))
            except (DecodeError, UnicodeDecodeError):
                ledger.add(Reason.DAMAGED_BYTES, position=position)
            position += end
            del buffer[:end]
    if buffer or source.damage:
        ledger.add(source.damage or Reason.CUT_SHORT, position=position)


def _frame(buffer: bytearray) -> tuple[int, int] | None:
    """Return where the first packet's content starts and ends, once its length is whole."""
    length = 0
    for index, byte in enumerate(buffer[1:7]):
        length |= (byte & 0x7F) << 7 * index
        if byte < 0x80 or index == 5:
            return index + 2, index + 2 + length
    return None


def _decode(path: str, part_header: bytes, chunks: list[Blob], whole: bool) -> Part:
    """Decode a part. One that is known not to be whole gives what comes before its damage."""
    tracks, lanes, steps = header.decode_part(pb.PartHeader.FromString(part_header))
    pool = _native.Pool()
    decoder = _native.PacketDecoder(pool, lanes)
    try:
        for chunk in chunks:
            inflater = isal_zlib.decompressobj()
            packets = inflater.decompress(chunk(), _MAX_PACKET_BYTES)
            if not inflater.eof:
                raise ValueError("a compressed packet is cut short or too large")
            decoder.feed(packets)
    except (ValueError, InflateError) as error:
        if whole:
            raise TraceError(f"{path}: is damaged: {error}") from None
    columns, unclosed = decoder.finish()
    part = Part.from_native(pool, columns)
    part = replace(part, tracks=tracks, steps=steps, arrows=part.arrows.take(part.arrows.target >= 0))
    return part.with_args(unclosed, {REPAIRED: Arg.text(pool, "cut_short", np.ones(len(unclosed), bool))})
