"""`Trace`, the public handle on a timeline, and the public functions. Each imports its task when it is called."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

from kprof_trace.api import loading
from kprof_trace.api.inputs import Filters, Inputs, parse_window, title_of
from kprof_trace.errors import TraceError
from kprof_trace.formats import overwriting
from kprof_trace.model.notes import Note
from kprof_trace.model.timeline import Timeline, new_recording_id
from kprof_trace.util.text import counted

if TYPE_CHECKING:
    from kprof_trace.model.columns import Column
    from kprof_trace.model.event_types import Event
    from kprof_trace.model.number_sets import Numbers
    from kprof_trace.report.base import Report
    from kprof_trace.util.parallel import Executor

StrPath = str | os.PathLike[str]
Window = str | tuple[int | None, int | None]  # "10ms:25ms", or nanoseconds. Both count from the first event


class Trace:
    """Events of one or more ranks on one clock. Make one with `load`, `merge`, `record` or `from_events`."""

    def __init__(self, timeline: Timeline, title: str = "The trace") -> None:
        self._timeline, self._title = timeline, title

    @classmethod
    def from_events(cls, events: Iterable[Event]) -> Trace:
        """Build a trace from the event API's events, in any order. A wrong one raises TraceError."""
        from kprof_trace.formats.events import reader

        return cls(loading.enriched(reader.read(events)).identified(new_recording_id()))

    @property
    def notes(self) -> list[Note]:
        """What the trace lacks, and what was changed to keep it. The most serious come first."""
        return list(self._timeline.notes)

    def save(self, path: StrPath, *, executor: Executor | None = None) -> Path:
        """Write a .pftrace, .json, .json.gz or .json.zst file, whole or not at all, and return its path.

        It replaces an earlier trace of ours, but not a recording that this one was not made from. An `executor`
        encodes the ranks side by side.
        """
        overwriting.save(self._timeline, Path(path), executor)
        return Path(path)

    def select(
        self,
        *,
        steps: Numbers | None = None,
        window_ns: tuple[int | None, int | None] | None = None,
        clip: bool = False,
        ranks: Numbers | None = None,
        devices: Iterable[str | int] | str | int | None = None,
        categories: Iterable[str] | str | None = None,
        min_duration_ns: int | None = None,
        drop_args: bool = False,
        short_names: bool = False,
        pack_streams: bool = False,
    ) -> Trace:
        """Return a smaller trace, whose notes count what was dropped. docs/files-and-notes.md has the rules."""
        filters = Filters(
            steps=steps,
            window_ns=window_ns,
            clip=clip,
            ranks=ranks,
            devices=devices,
            categories=categories,
            min_duration_ns=min_duration_ns,
            drop_args=drop_args,
            short_names=short_names,
            pack_streams=pack_streams,
        )
        return Trace(filters.apply(self._timeline), self._title)

    def table(self, name: str) -> dict[str, Column]:
        """Return columns for `pandas.DataFrame`. docs/reference.md lists the tables."""
        from kprof_trace.analysis.inspect import tables

        return tables.build(self._timeline, name)

    def open(self, *, ui: str | None = None, browser: bool = True, wait: bool = True) -> str:
        """Show the trace in ui.perfetto.dev, or in a self-hosted `ui`, and return the link.

        It is served over loopback until the UI has fetched it, or for ten minutes. With `wait`, the interpreter
        does not exit before that.
        """
        from kprof_trace.api import viewing

        server, _ = viewing.run(_inputs(self), ui)
        server.serve_briefly(browser, wait)
        return server.link

    def __repr__(self) -> str:
        timeline = self._timeline
        devices = sum(len(rank.devices) for rank in timeline.ranks)
        counts = zip((len(timeline.ranks), devices, len(timeline.notes)), ("rank", "device", "note"), strict=True)
        return f"<Trace: {', '.join(counted(*count) for count in counts)}>"


Traces = Trace | StrPath | Iterable[Trace | StrPath]


def load(path: StrPath) -> Trace:
    """Read a trace of any format that we know, judging by its content. A folder's traces are merged."""
    inputs = _inputs(path)
    return Trace(inputs.load(), inputs.title)


def merge(
    paths: Traces,
    align: str = "auto",
    offsets_ns: Mapping[int, int] | Sequence[int] | None = None,
    executor: Executor | None = None,
    *,
    layout: str = "ranks",
) -> Trace:
    """Put the traces of many ranks on the lowest rank's clock. `table("ranks")` says how, and how well."""
    from kprof_trace.api import merging

    inputs = _inputs(paths, executor)
    return Trace(merging.run(inputs, align, offsets_ns, layout), inputs.title)


def summarize(
    trace: Traces,
    *,
    by: str | None = None,
    filter: str | None = None,
    top: int | None = None,
    sort: str | None = None,
    ops: bool = False,
    window: Window | None = None,
    comm: Iterable[str] | str = (),
    peak_bytes_per_s: float | None = None,
    peak_flops: float | None = None,
) -> Report:
    """Say where the time went. Several traces are merged first. docs/reports.md defines each metric.

    `window` counts only the time in a range such as "10ms:25ms", from the first event.
    """
    from kprof_trace.api import hints, summarizing

    checked = hints.checked_hints(comm, peak_bytes_per_s, peak_flops)
    inputs = _in_window(_inputs(trace), window)
    return summarizing.run(inputs, checked, summarizing.Request.of(by, filter, top, sort, ops))


def compare(
    before: Traces,
    after: Traces | None = None,
    *,
    step: int | None = None,
    by: str | None = None,
    filter: str | None = None,
    top: int | None = None,
    sort: str | None = None,
    metric: str | None = None,
    fail_above: float | None = None,
    strict: bool = True,
    noise_floor_ns: float | None = None,
) -> Report:
    """Say what changed. Each side is a trace, or a folder or list of repeated runs.

    With `step` in place of `after`, that step of one trace is set against its other steps.

    An inconclusive gate has not `passed`, unless `strict` is false. `noise_floor_ns` is the least noise that the gate
    assumes, for what the traces cannot show.
    """
    from kprof_trace.api import comparing

    if after is not None and step is None:
        sides = _inputs(before), _inputs(after)
    elif after is None and step is not None:
        sides = comparing.around_step(_inputs(before), step)
    else:
        raise TraceError("compare takes either two traces, or one and a step")
    return comparing.run(
        *sides,
        by=by,
        filter=filter,
        top=top,
        sort=sort,
        metric=metric,
        fail_above=fail_above,
        strict=strict,
        noise_floor_ns=noise_floor_ns,
    ).report


def explain(
    trace: Traces,
    what_if: Mapping[str, float] | None = None,
    *,
    details: bool = False,
    window: Window | None = None,
    executor: Executor | None = None,
    comm: Iterable[str] | str = (),
    peak_bytes_per_s: float | None = None,
    peak_flops: float | None = None,
) -> Report:
    """Say why the job is slow, and what a fix would gain.

    `what_if` maps patterns of names to factors for their times. `window` is as for `summarize`. Of several runs, each
    is explained by itself. The report prints on one screen, or with `details` has its tables too.
    """
    from kprof_trace.api import explaining, hints

    if not isinstance(what_if, Mapping | None):
        raise TraceError('what_if must map patterns to factors, as {"gemm": 0.5} does')
    checked = hints.checked_hints(comm, peak_bytes_per_s, peak_flops)
    explained = explaining.run(_in_window(_inputs(trace, executor), window), checked, (what_if or {}).items(), details)
    return explained.of_all_runs or explained.report


def _in_window(inputs: Inputs, window: Window | None) -> Inputs:
    if window is None:
        return inputs
    times = parse_window(window, "window") if isinstance(window, str) else window
    is_pair = isinstance(times, Sequence) and len(times) == 2
    if not is_pair or not all(isinstance(time, Integral | None) for time in times):
        raise TraceError(f'window: {window!r} is neither a range such as "10ms:25ms" nor two whole nanoseconds')
    return replace(inputs, filters=Filters(window_ns=times, is_window_relative=True, clip=True))


def _inputs(traces: Traces, executor: Executor | None = None) -> Inputs:
    listed = [traces] if isinstance(traces, str | os.PathLike | Trace) else list(traces)
    if not listed:
        raise TraceError("no trace was given")
    sources = [item._timeline if isinstance(item, Trace) else Path(item) for item in listed]
    title = title_of([item._title if isinstance(item, Trace) else Path(item) for item in listed])
    return Inputs(sources, title, executor=executor)
