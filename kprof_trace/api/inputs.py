"""The traces that a task works on, and the filters that make them smaller.

Every command imports this module, so NumPy is loaded only when a trace is read.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from kprof_trace.errors import TraceError
from kprof_trace.util.text import nanoseconds

if TYPE_CHECKING:
    from kprof_trace.model.number_sets import Numbers
    from kprof_trace.model.timeline import Timeline
    from kprof_trace.util.parallel import Executor


@dataclass(frozen=True, kw_only=True)
class Filters:
    """The filters as the user gives them. One that is None keeps everything."""

    steps: Numbers | None = None
    window_ns: tuple[int | None, int | None] | None = None
    is_window_relative: bool = False  # whether the window counts from the first event
    clip: bool = False  # whether slices are clipped to the window, or kept whole
    ranks: Numbers | None = None
    devices: Iterable[str | int] | str | int | None = None
    categories: Iterable[str] | str | None = None
    min_duration_ns: int | None = None
    drop_args: bool = False
    short_names: bool = False
    pack_streams: bool = False

    def apply(self, timeline: Timeline) -> Timeline:
        if all(value is None or value is False for value in vars(self).values()):
            return timeline  # most commands filter nothing, and are spared the imports below
        from kprof_trace.model.columns import FOREVER
        from kprof_trace.model.number_sets import NumberSet
        from kprof_trace.passes.select.filtering import select
        from kprof_trace.passes.select.selection import Selection, clamped_time, text_set

        window = None
        if self.window_ns is not None:
            origin = timeline.start() if self.is_window_relative else 0
            start, end = (None if time is None else origin + time for time in self.window_ns)
            window = clamped_time(start, 0), clamped_time(end, FOREVER)
            if self.clip and window[0] >= window[1]:
                raise TraceError("the window is empty: it must end after it starts")
        selection = Selection(
            steps=None if self.steps is None else NumberSet.of(self.steps, "steps"),
            window=window,
            clip=self.clip and window is not None,
            ranks=None if self.ranks is None else NumberSet.of(self.ranks, "ranks"),
            devices=None if self.devices is None else text_set(self.devices),
            categories=None if self.categories is None else text_set(self.categories),
            min_duration=None if self.min_duration_ns is None else clamped_time(self.min_duration_ns, 0),
            drop_args=self.drop_args,
            short_names=self.short_names,
            pack_streams=self.pack_streams,
        )
        return select(timeline, selection)


@dataclass(frozen=True)
class Inputs:
    sources: Sequence[Path | Timeline]  # a path may be a folder of traces
    title: str  # what reports and errors call them
    filters: Filters = field(default_factory=Filters)
    executor: Executor | None = None  # does the work for each rank

    @classmethod
    def of(cls, paths: Sequence[Path], filters: Filters | None = None, executor: Executor | None = None) -> Inputs:
        return cls(paths, title_of(paths), filters or Filters(), executor)

    @property
    def is_one_trace(self) -> bool:
        return len(self.sources) == 1 and not (isinstance(self.sources[0], Path) and self.sources[0].is_dir())

    def load(self) -> Timeline:
        return self.filtered(self.merged())

    def merged(self) -> Timeline:
        """Read one trace, or merge several. The filters are not applied."""
        from kprof_trace.api import captures

        sources, first = self.sources, self.sources[0]
        if self.is_one_trace:
            timeline = captures.read(first, self.executor) if isinstance(first, Path) else first
            # The processes of one file share a clock, but only a merge matches their collectives.
            if len(timeline.ranks) == 1 or any(rank.alignment or not rank.measured for rank in timeline.ranks):
                return timeline
            sources = [timeline]
        from kprof_trace.api import merging

        return merging.merge(sources, executor=self.executor)

    def filtered(self, timeline: Timeline) -> Timeline:
        with errors_about(self.title):
            return self.filters.apply(timeline)


def parse_window(text: str, option: str) -> tuple[int | None, int | None]:
    if text.count(":") != 1:
        raise TraceError(f"{option}: {text!r} is not a range, such as 10ms:25ms")
    start, end = (nanoseconds(time, option) if time else None for time in text.split(":"))
    if min(start or 0, end or 0) < 0:
        raise TraceError(f"{option}: {text!r} has a negative time, but a window is counted from the first event")
    return start, end


def title_of(sources: Sequence[Path | str]) -> str:
    """Name a list of traces after the first one, which is given by its path or its title."""
    first = (sources[0].name or str(sources[0])) if isinstance(sources[0], Path) else sources[0]
    return f"{first} and {len(sources) - 1:,} more" if len(sources) > 1 else first


@contextlib.contextmanager
def errors_about(subject: object) -> Iterator[None]:
    """Put the subject in front of the message of any TraceError."""
    try:
        yield
    except TraceError as error:
        raise TraceError(f"{subject}: {error}") from None
