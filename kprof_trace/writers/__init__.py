"""Writes a timeline to a file. The suffix picks the format."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from kprof_trace.errors import TraceError
from kprof_trace.formats.output_file import write_atomically
from kprof_trace.formats.written import Written
from kprof_trace.model.timeline import Timeline

if TYPE_CHECKING:
    from kprof_trace.parallel import Executor

PERFETTO_SUFFIXES = (".pftrace", ".perfetto-trace", ".perfetto", ".pb")


def format_of(path: Path) -> str:
    name = path.name.lower()
    if name.endswith((".json", ".json.gz")):
        return "json.gz" if name.endswith(".gz") else "json"
    if name.endswith(PERFETTO_SUFFIXES) or not path.suffix:
        return "pftrace"
    raise TraceError(f"{path}: cannot tell the format from the suffix: use .pftrace, .json or .json.gz")


def save(timeline: Timeline, path: Path, executor: Executor | None = None) -> Written:
    """Write the file, whole or not at all."""
    written = Written()
    if format_of(path) == "pftrace":
        from kprof_trace.formats.pftrace import writer

        chunks = writer.encode(timeline, written, executor)
    else:
        from kprof_trace.formats.chrome import writer

        chunks = writer.encode(timeline, written)
        chunks = writer.gzipped(chunks) if format_of(path) == "json.gz" else chunks
    written.size = write_atomically(path, chunks)
    return written
