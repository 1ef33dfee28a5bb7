"""Reads a file into a timeline. Its content picks the reader."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from kprof_trace.errors import TraceError, file_error
from kprof_trace.formats.input_file import CHUNK_BYTES, Source
from kprof_trace.model.timeline import Timeline
from kprof_trace.text import natural_order

_Input = TypeVar("_Input")
_OUR_HEADER = re.compile(rb"\n[\x80-\xff]{0,4}[\x00-\x7f]\xda\x6f")  # a packet that starts with field 1787
_JSON_SIGNS = re.compile(r'"(traceEvents|ph|schemaVersion|deviceProperties|baseTimeNanoseconds)"\s*:')


def read(path: Path, chunk_bytes: int = CHUNK_BYTES) -> Timeline:
    try:
        with Source(path, chunk_bytes) as source:
            return _read(source)
    except MemoryError:
        raise TraceError(f"{path}: does not fit in this machine's memory") from None


def _read(source: Source) -> Timeline:
    match _format_of(source):
        case "pftrace":
            from kprof_trace.formats.pftrace import reader

            return reader.read(source)
        case "json":
            from kprof_trace.formats.chrome import reader

            return reader.read(source)
        case "pickle":
            from kprof_trace.formats.tinygrad import reader

            return reader.read(source)
        case "foreign":
            raise source.error(
                "is a Perfetto trace that kprof_trace did not write. Open it in ui.perfetto.dev as it is"
            )
    if not source.head.strip():
        raise source.error("is cut short before its first event" if source.damage else "is empty")
    raise source.error("is not a trace: expected Chrome or Kineto JSON, a .pftrace of ours or a tinygrad pickle")


def _format_of(source: Source) -> str | None:
    if _OUR_HEADER.match(source.head):
        return "pftrace"
    if re.match(rb"\x80[\x02-\x05]", source.head):
        return "pickle"
    text = source.head_text()
    # A packet starts with a line break too, but only JSON goes on without control characters.
    if source.head.startswith(b"\n") and re.search("[\x00-\x08\x0e-\x1f]", text[:64]):
        return "foreign"
    return "json" if text.lstrip().startswith(("{", "[")) or _JSON_SIGNS.search(text) else None


def expand_folders(inputs: Iterable[_Input]) -> list[_Input | Path]:
    """Replace each folder with the traces in it."""
    found: list[_Input | Path] = []
    for given in inputs:
        found += traces_in(given) if isinstance(given, Path) and given.is_dir() else [given]
    if not found:
        raise TraceError("no trace was given")
    return found


def traces_in(folder: Path) -> list[Path]:
    """List a folder's traces. A .pftrace beside the file that it was converted from counts once."""
    try:
        files = [path for path in folder.iterdir() if path.is_file() and not path.name.startswith(".")]
    except OSError as error:
        raise file_error(folder, "be read", error) from None
    traces = sorted(filter(_may_be_trace, files), key=lambda path: natural_order(path.name))
    converted = {converted_name(path) for path in traces if path.suffix != ".pftrace"}
    if not traces:
        raise TraceError(f"{folder}: has no trace files")
    return [path for path in traces if path not in converted]


def converted_name(path: Path) -> Path:
    stem = re.sub(r"(\.pt\.trace|\.trace)?(\.json|\.jsonl|\.pkl|\.pftrace)?(\.gz)?$", "", path.name, count=1)
    return path.with_name(f"{stem or 'trace'}.pftrace")


def _may_be_trace(path: Path) -> bool:
    try:
        with Source(path, 1 << 16) as source:
            found = _format_of(source)
            # Metadata can push the first sign of a trace past the head, so a long JSON file is tried.
            if found == "json":
                return bool(_JSON_SIGNS.search(source.head_text())) or (len(source.head) >= 1 << 16 and _named(path))
            return found == "pftrace" or (found == "pickle" and b"tinygrad." in source.head) or _named(path)
    except TraceError:
        return True  # reading it gives the user the reason


def _named(path: Path) -> bool:
    return ".trace." in path.name or path.name.endswith((".pftrace", ".json.gz"))
