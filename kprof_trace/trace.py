"""`Trace`, the public handle on a timeline, and the functions that make one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kprof_trace import readers, writers
from kprof_trace.model.notes import Note
from kprof_trace.model.timeline import Timeline
from kprof_trace.text import counted

if TYPE_CHECKING:
    from kprof_trace.model.columns import Column
    from kprof_trace.model.event_types import Event
    from kprof_trace.model.spans import Numbers
    from kprof_trace.parallel import Executor

StrPath = str | os.PathLike[str]


class Trace:
    """Events of one or more ranks on one clock. Make one with `load`, `merge`, `record` or `from_events`."""

    def __init__(self, timeline: Timeline, executor: Executor | None = None) -> None:
        self._timeline, self._executor = timeline, executor

    @classmethod
    def from_events(cls, events: Iterable[Event]) -> Trace:
        """Build a trace from the event API's events, in any order. A wrong one raises TraceError."""
        from kprof_trace.readers import events as reader

        return cls(reader.read(events))

    @property
    def notes(self) -> list[Note]:
        """What the trace lacks, and what was changed to keep it. The most serious come first."""
        return list(self._timeline.notes)

    def save(self, path: StrPath) -> Path:
        """Write a .pftrace, .json or .json.gz file, whole or not at all, and return its path."""
        from kprof_trace.parallel import is_open

        writers.save(self._timeline, Path(path), self._executor if is_open(self._executor) else None)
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
        return Trace(select(self._timeline, selection), self._executor)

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


def merge(
    paths: Iterable[StrPath | Trace] | StrPath,
    align: str = "auto",
    offsets_ns: Mapping[int, int] | Sequence[int] | None = None,
    executor: Executor | None = None,
    *,
    layout: str = "ranks",
) -> Trace:
    """Put the traces of many ranks on the lowest rank's clock. `table("ranks")` says how, and how well."""
    from kprof_trace import merging

    return Trace(merging.merge(_inputs(paths), align, offsets_ns, executor, layout), executor)


def _inputs(given: Iterable[StrPath | Trace] | StrPath | Trace) -> list[Path | Timeline]:
    listed = [given] if isinstance(given, str | os.PathLike | Trace) else given
    return [item._timeline if isinstance(item, Trace) else Path(item) for item in listed]
