"""AMD's rocprofv3, in its three forms: JSON, a set of CSV files, and the SQLite file that it calls rocpd."""

from __future__ import annotations

import re
from collections.abc import Set
from pathlib import Path

from kprof_trace.formats.input_file import COMPRESSION_SUFFIX, PACKINGS, InputFile
from kprof_trace.formats.protocol import Format, Imported, Match

# The files of a set. The first that is there stands for the whole set.
CSV_KINDS = (
    *(f"{kind}_trace" for kind in ("kernel", "memory_copy", "hip_api", "hsa_api", "marker_api", "rccl_api")),
    *(f"{kind}_trace" for kind in ("memory_allocation", "scratch_memory", "rocdecode_api", "rocjpeg_api")),
    "agent_info",
)
CSV_NAME = re.compile(rf"(?P<run>.*?)(?P<kind>{'|'.join(CSV_KINDS)})\.csv(?P<packing>{COMPRESSION_SUFFIX})?")
_RESULTS_NAME = re.compile(rf"(?P<run>.*)(?P<kind>results\.(db|json|pftrace)){COMPRESSION_SUFFIX}?")
_BEST_FIRST = ("results.db", "results.json", *(f"{kind}.csv" for kind in CSV_KINDS), "results.pftrace")

_JSON = re.compile(r'\s*\{\s*"rocprofiler-sdk-tool"')
_CSV = re.compile(r"(\s*sep=.\s*|\s*)[^\n{]*?\b(?P<sign>Start_Timestamp|Logical_Node_Id)\b")


def _recognise(file: InputFile) -> Match:
    if file.head.startswith(b"SQLite format 3\0"):
        return Match.YES if b"rocpd_" in file.head else Match.NO
    text = file.head_text()[:4096]
    if _JSON.match(text):
        return Match.YES
    if not (header := _CSV.match(text)):
        return Match.NO
    is_trace = header["sign"] == "Start_Timestamp" and "Correlation_Id" in text and "Counter_Name" not in text
    return Match.YES if is_trace else Match.POSSIBLE if "_Id" in text else Match.NO


def _read(file: InputFile) -> Imported:
    from kprof_trace.formats.rocprof import from_csv, from_json, from_rocpd

    if file.head.startswith(b"SQLite"):
        return from_rocpd.read(file)
    return from_json.read(file) if _JSON.match(file.head_text()) else from_csv.read(file)


def _repeats(path: Path, others: Set[Path]) -> bool:
    if not (name := CSV_NAME.fullmatch(path.name) or _RESULTS_NAME.fullmatch(path.name)):
        return False
    better = _BEST_FIRST[: _BEST_FIRST.index(name["kind"] if "." in name["kind"] else f"{name['kind']}.csv")]
    return not others.isdisjoint(
        path.with_name(name["run"] + kind + packing) for kind in better for packing in PACKINGS
    )


FORMAT = Format("a rocprofv3 file", _recognise, _read, repeats=_repeats)
