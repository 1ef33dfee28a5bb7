"""The folder in which `kprof tune -o` keeps its traces, its result and a patch."""

from __future__ import annotations

import json
from pathlib import Path

from kprof_trace.api import outputs
from kprof_trace.errors import TraceError
from kprof_trace.formats.output_file import check_writable
from kprof_trace.report.base import Report
from kprof_trace.tuning import edits
from kprof_trace.tuning.search import Search
from kprof_trace.util.text import listing

_RESULT, _PATCH = "tune.json", "fixes.patch"
_NAMES = (_RESULT, _PATCH, "before.pftrace", "after.pftrace")


def check(folder: Path) -> None:
    """Only an earlier result of `kprof tune` is replaced."""
    outputs.make_folder(folder)
    result = folder / _RESULT
    is_earlier_result = result.is_file() and b'"speedup_low"' in result.read_bytes()
    if not is_earlier_result and (taken := [name for name in _NAMES if (folder / name).exists()]):
        raise TraceError(f"{folder}: has {listing(taken)}, which kprof tune did not write; choose another folder")
    check_writable(result)


def keep(folder: Path, search: Search, report: Report) -> str:
    """Return a line that says what was written."""
    for name in _NAMES[1:]:
        (folder / name).unlink(missing_ok=True)
    outputs.write_text(folder / _RESULT, json.dumps(report.to_dict(), indent=2))
    for name, trace in search.traces.items():
        trace.save(folder / f"{name}.pftrace")
    if patch := edits.patch(search.edits):
        (folder / _PATCH).write_bytes(patch)
    said = f"wrote {listing(name for name in _NAMES if (folder / name).exists())} in {folder}"
    return f"{said}; to apply the patch, run: patch -p0 < {folder / _PATCH}" if patch else said
