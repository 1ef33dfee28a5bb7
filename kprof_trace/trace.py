"""`Trace`, the public handle on a timeline, and the functions that make one."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from kprof_trace import readers, writers
from kprof_trace.model.notes import Note
from kprof_trace.model.timeline import Timeline
from kprof_trace.text import counted

if TYPE_CHECKING:
    from kprof_trace.model.columns import Column
    from kprof_trace.model.spans import Numbers

StrPath = str | os.PathLike[str]


class Trace:
    """Events of one or more ranks on one clock. Make one with `load`, `merge`, `record` or `from_events`."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline

    @property
    def notes(self) -> list[Note]:
        """What the trace lacks, and what was changed to keep it. The most serious come first."""
        return list(self._timeline.notes)

    def save(self, path: StrPath) -> Path:
        """Write a .pftrace, .json or .json.gz file, whole or not at all, and return its path."""
        writers.save(self._timeline, Path(path))
        return Path(path)

    def select(
        self,
        *,
        steps: Numbers | None = None,
        window_ns: tuple[int | None, int | None] | None = None,
        ranks: Numbers | None = None,
        devices: Iterable[str | int] | str | int | None = None,
        categories: Iterable[str] | str | None = None,
        min_duration_ns: int | None = None,
        drop_args: bool = False,
        short_names: bool = False,
        pack_streams: bool = False,
    ) -> Trace:
        """Return a smaller trace, whose notes count what was cut. docs/files-and-notes.md has the rules."""
        from kprof_trace.analysis.selection import Selection, select

        selection = Selection.of(
            steps, window_ns, ranks, devices, categories, min_duration_ns, drop_args, short_names, pack_streams
        )
        return Trace(select(self._timeline, selection))

    def table(self, name: str) -> dict[str, Column]:
        """Return columns for `pandas.DataFrame`. docs/reference.md lists the tables."""
        from kprof_trace.analysis import tables

        return tables.build(self._timeline, name)

    def __repr__(self) -> str:
        timeline = self._timeline
        devices = sum(len(rank.devices) for rank in timeline.ranks)
        counts = zip((len(timeline.ranks), devices, len(timeline.notes)), ("rank", "device", "note"), strict=True)
        return f"<Trace: {', '.join(counted(*count) for count in counts)}>"


def load(path: StrPath) -> Trace:
    """Read a trace of any format that we know, judging by its content."""
    return Trace(readers.read(Path(path)))
