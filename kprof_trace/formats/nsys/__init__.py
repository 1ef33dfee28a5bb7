"""NVIDIA's Nsight Systems: the SQLite file that it exports, and through that its own report."""

from __future__ import annotations

from collections.abc import Set
from pathlib import Path

from kprof_trace.formats.input_file import PACKINGS, InputFile
from kprof_trace.formats.protocol import Format, Imported, Match

_SQLITE, _REPORT = b"SQLite format 3\0", b"NVIDIA Tegra Profiler Report"
_SIGNS = (b"StringIds", b"CUPTI_ACTIVITY_KIND_", b"NVTX_EVENTS")


def _recognise(file: InputFile) -> Match:
    if file.head.startswith(_SQLITE):
        # A schema is nearly always at the start, but may lie anywhere.
        return Match.YES if any(sign in file.head for sign in _SIGNS) else Match.POSSIBLE
    is_report = file.head.startswith(_REPORT) or (file.path.suffix == ".nsys-rep" and bool(file.head))
    return Match.YES if is_report else Match.NO


def _read(file: InputFile) -> Imported:
    from kprof_trace.formats.nsys import reader, report

    return reader.read(file) if file.head.startswith(_SQLITE) else report.read(file)


def _repeats(path: Path, others: Set[Path]) -> bool:
    exports = (path.with_name(f"{path.stem}.sqlite{packing}") for packing in PACKINGS)
    return path.suffix == ".nsys-rep" and not others.isdisjoint(exports)


FORMAT = Format("an Nsight Systems file", _recognise, _read, repeats=_repeats)
