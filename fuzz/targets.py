"""What the fuzzers run. Any input must give a TraceError, or a trace that can be written, read back and reported on."""

from __future__ import annotations

import contextlib
import gzip
import json
import warnings
import zlib
from pathlib import Path

import zstandard

import kprof_trace as kp
from kprof_trace import _native
from kprof_trace.api import loading
from kprof_trace.formats.chrome import writer as chrome_json
from kprof_trace.formats.pftrace import writer as pftrace
from kprof_trace.formats.schema import kprof_trace_pb2 as pb
from kprof_trace.formats.written import Written
from tests.formats import snapshots, third_party

SAMPLES = Path(__file__).parent.parent / "tests" / "data"
# In a pftrace input, what follows each of these is deflated into the last part, with a good checksum.
_RAW_DERIVED, _RAW_PACKETS = b"<meaning>", b"<packets>"


def run(target: str, data: bytes, folder: Path) -> None:
    if target == "json":
        assert _scan(data, len(data) + 1) == _scan(data, 1 + len(data) % 23)
    path = folder / "input"
    path.write_bytes(_sealed(data) if target == "pftrace" else data)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            timeline = loading.read(path)
            parts = [part for _, part in timeline.load()]
        except kp.TraceError:
            return
        path.write_bytes(b"".join(pftrace.encode(timeline, Written())))
        assert sum(len(part.events) for _, part in loading.read(path).load()) == sum(len(part.events) for part in parts)
        if len(data) % 4 == 3:
            with contextlib.suppress(kp.TraceError):
                json.dumps(kp.explain(kp.Trace(timeline)).to_dict(), allow_nan=False)
        elif len(data) % 2:
            json.loads(b"".join(chrome_json.encode(timeline, Written())), parse_int=str)
        else:
            report = kp.summarize(kp.Trace(timeline), ops=True)
            json.dumps([report.to_dict(), str(report)], allow_nan=False)


def _scan(data: bytes, chunk_bytes: int) -> object:
    scanner = _native.JsonScanner(_native.Pool(), False)
    try:
        for start in range(0, len(data), chunk_bytes):
            scanner.feed(data[start : start + chunk_bytes])
        found = scanner.finish()
    except ValueError as limit:
        return str(limit)
    return {
        **found,
        "complete": found["complete"][1].tolist(),
        "other": [found["other"][i].tolist() for i in (0, 1, 3, 8)],
    }


def _sealed(data: bytes) -> bytes:
    rest, marker, packets = data.partition(_RAW_PACKETS)
    head, has_derived, meaning = rest.partition(_RAW_DERIVED)
    meaning, chunk = zlib.compress(meaning, 0) if has_derived else b"", zlib.compress(packets, 0)
    tail = [pb.Packet(meaning=meaning)] if has_derived else []
    tail += [pb.Packet(compressed_packets=chunk), pb.Packet(part_end=pb.PartEnd(checksum=zlib.crc32(meaning + chunk)))]
    return head + pb.File(packet=tail).SerializeToString() if marker else data


def seeds(target: str, folder: Path) -> list[bytes]:
    if target == "pickle":
        return [(SAMPLES / "tinygrad.pkl").read_bytes(), snapshots.training(steps=2, fails=True).pickled()]
    if target == "rocprof":
        sheets = (sheet.encode() for sheet in third_party.rocprof_sheets().values())
        return [third_party.rocprof_json().encode(), *sheets]
    if target == "xspace":
        return [third_party.xspace(2), third_party.compiled_xspace()]
    if target == "perfetto":
        return [
            third_party.perfetto_trace(),
            gzip.decompress((SAMPLES / "foreign" / "torch_2_16.pftrace").read_bytes()),
        ]
    if target == "sqlite":
        return [third_party.database(third_party.nsys_tables((7, 8))), third_party.database(third_party.rocpd_tables())]
    sources = [(SAMPLES / name).read_bytes() for name in ("kineto.json", "chrome.json")]
    if target == "json":
        ours = kp.load(SAMPLES / "chrome.json").save(folder / "seed.json").read_bytes()
        damaged = b'[{"ph":"X","name":"a "b", c\\u\n","ts":"1.5e3","dur":2,"args":{"x":[inf,"\\ud800\xff"]}},'
        packed = gzip.compress(damaged), zstandard.compress(damaged), damaged.decode("latin-1").encode("utf-16")
        return [
            *sources,
            ours,
            damaged,
            *packed,
            *(json.dumps(events).encode() for events in third_party.DIALECTS.values()),
        ]
    found = [(SAMPLES / "version1" / "slimmed.pftrace").read_bytes()]
    for name in ("kineto.json", "chrome.json"):
        whole = kp.load(SAMPLES / name).save(folder / "seed.pftrace").read_bytes()
        *head, meaning, chunk, _ = pb.File.FromString(whole).packet
        head[0].header.schema = b""
        raw = _RAW_DERIVED, zlib.decompress(meaning.meaning), _RAW_PACKETS, zlib.decompress(chunk.compressed_packets)
        found += [whole, b"".join([pb.File(packet=head).SerializeToString(), *raw])]
    return found
