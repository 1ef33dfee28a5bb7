"""The formats that we know. Content picks the one that reads a file, and a suffix the one that writes it."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path

from kprof_trace.errors import TraceError
from kprof_trace.formats.input_file import InputFile
from kprof_trace.formats.output_file import write_atomically
from kprof_trace.formats.protocol import Encoder, Format, Imported, Match
from kprof_trace.formats.provenance import Provenance
from kprof_trace.formats.written import Written
from kprof_trace.model.timeline import Timeline
from kprof_trace.util.parallel import Executor

# The first that recognises a file reads it, so those with the most distinctive signatures come first.
PACKAGES = [
    "kprof_trace.formats.xspace",
    "kprof_trace.formats.pftrace",
    "kprof_trace.formats.perfetto",
    "kprof_trace.formats.snapshot",
    "kprof_trace.formats.tinygrad",
    "kprof_trace.formats.rocprof",
    "kprof_trace.formats.nsys",
    "kprof_trace.formats.chrome",
]
_DEFAULT_SUFFIX = ".pftrace"
_PEEK_BYTES = 1 << 16


def formats() -> Iterator[Format]:
    return (importlib.import_module(package).FORMAT for package in PACKAGES)


def recognise(file: InputFile) -> tuple[Format | None, Match]:
    for candidate in formats():
        if (match := candidate.recognise(file)) is not Match.NO:
            return candidate, match
    return None, Match.NO


def read(file: InputFile) -> Imported | Timeline:
    found, _ = recognise(file)
    if found is not None:
        return found.read(file)
    if not file.head.strip():
        raise file.error("is cut short before its first event" if file.damage else "is empty")
    *others, last = sorted({known.description for known in formats()})
    raise file.error(f"is not a trace: expected {', '.join(others)} or {last}")


def provenance_of(path: Path) -> Provenance | None:
    """Return a file's provenance, or None if it is not a trace or cannot be read."""
    with contextlib.suppress(TraceError), InputFile(path, _PEEK_BYTES) as file:
        found, match = recognise(file)
        if found and match is Match.YES:
            return found.provenance(file) or Provenance(recordings=frozenset([file.fingerprint()]))
    return None


def fingerprint_of(path: Path) -> str:
    with InputFile(path, _PEEK_BYTES) as file:
        return file.fingerprint()


def output_suffix(path: Path) -> str | None:
    """Return the suffix that picks a format for this name, if it has one."""
    return next((suffix for suffix in _encoders() if path.name.lower().endswith(suffix)), None)


def encoder_for(path: Path) -> Encoder:
    suffix = output_suffix(path) if path.suffix else _DEFAULT_SUFFIX
    if suffix is None:
        raise TraceError(f"{path}: cannot tell the format from the suffix: use .pftrace, .json, .json.gz or .json.zst")
    return _encoders()[suffix]


def can_append(path: Path) -> bool:
    return encoder_for(path) is _encoders()[_DEFAULT_SUFFIX]


def save(timeline: Timeline, path: Path, executor: Executor | None = None) -> Written:
    """Write the file, whole or not at all."""
    written = Written()
    written.size = write_atomically(path, encoder_for(path)(timeline, written, executor))
    return written


def _encoders() -> dict[str, Encoder]:
    return {suffix: encoder for known in formats() for suffix, encoder in known.encoders.items()}
