"""What `kprof merge` says about each rank's clock."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass

from kprof_trace.analysis.inspect.tables import RankRow, rank_rows
from kprof_trace.analysis.rows import NoteRow, note_rows, to_plain
from kprof_trace.model.timeline import Timeline
from kprof_trace.util.text import duration, printable


@dataclass(frozen=True)
class Merged:
    ranks: list[RankRow]
    notes: list[NoteRow]


def as_json(timeline: Timeline) -> str:
    return json.dumps(to_plain(Merged(rank_rows(timeline), note_rows(timeline.notes))), indent=2)


def lines(timeline: Timeline) -> Iterator[str]:
    yield f"{'rank':>5}  {'method':<12}{'shift (ns)':>22}{'drift (ppm)':>13}{'uncertainty':>13}"
    for row in rank_rows(timeline):
        label = printable(row.label or "")
        error = "unknown" if row.uncertainty_ns is None else f"±{duration(row.uncertainty_ns)}"
        yield f"{row.rank:>5}  {row.method:<12}{row.shift_ns:>+22,}{row.drift_ppm:>13.2f}{error:>13}  {label}".rstrip()
