"""Says what changed between two sets of runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kprof_trace.analysis import stalls
from kprof_trace.analysis.compare import comparison, series
from kprof_trace.analysis.compare.gate import CompareOptions
from kprof_trace.analysis.compare.runs import SIDES, Run
from kprof_trace.analysis.summary.question import ask
from kprof_trace.api import captures
from kprof_trace.api.duplicates import each_once
from kprof_trace.api.inputs import Filters, Inputs, errors_about
from kprof_trace.errors import TraceError
from kprof_trace.formats.folders import expand_folders
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.number_sets import format_runs
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.tables import LINK_ID_LIMIT
from kprof_trace.model.timeline import Clock, Timeline
from kprof_trace.passes.enrich import inferred_steps
from kprof_trace.passes.merge import runs
from kprof_trace.passes.merge.lining_up import lined_up
from kprof_trace.passes.merge.numbering import stated_number
from kprof_trace.report import compare_page
from kprof_trace.report.base import Report
from kprof_trace.report.ordering import COMPARISON_COLUMNS, Order
from kprof_trace.util.choices import By, Metric, choose
from kprof_trace.util.text import compile_filter, listing


class _LoadedSide:
    """The runs of one side. They are sorted by rank alone, so that each profiling window is a sample of its own."""

    def __init__(self, inputs: Inputs, by: By | None) -> None:
        self._inputs = inputs
        self.runs: list[Run] = []
        self.diagnostics = Diagnostics()
        self._first_run: list[Path | Timeline] = []
        # A rank or a device is picked from the whole job, not from each of its files.
        sources = [inputs.merged()] if inputs.filters.ranks or inputs.filters.devices else inputs.sources
        placed: list[list[runs.Source]] = []
        for source, read in captures.read_each(each_once(expand_folders(sources))):
            timeline, name = self._filtered(source, read), source.name if isinstance(source, Path) else ""
            number = runs.place(runs.Source(timeline, name), placed)
            ranks = tuple(replace(rank, number=stated_number(rank, name)) for rank in timeline.ranks)
            if number == len(self.runs):
                self.runs.append(Run(by))
            if number == 0:
                self._first_run.append(source)
            self.diagnostics.extend(note for note in timeline.notes if note.severity != "info")
            self.runs[number].diagnostics.extend(timeline.notes)
            ask([self.runs[number]], inferred_steps.added(replace(timeline, ranks=ranks)))

    def first_run(self) -> Timeline:
        from kprof_trace.api import merging

        loaded = [self._filtered(*pair) for pair in captures.read_each(self._first_run)]
        return loaded[0] if len(loaded) == 1 else merging.merge(loaded)

    def _filtered(self, source: Path | Timeline, timeline: Timeline) -> Timeline:
        if isinstance(source, Timeline):
            return self._inputs.filtered(timeline)
        with errors_about(source):
            return self._inputs.filters.apply(timeline)


@dataclass(frozen=True)
class Compared:
    report: Report
    passed: bool
    sides: tuple[_LoadedSide, _LoadedSide]

    def side_by_side(self) -> Timeline:
        """Put each side's first run on one timeline, with its label, and line their steps up."""
        ranks = []
        for label, own in zip(SIDES, lined_up([side.first_run() for side in self.sides]), strict=True):
            for rank in own:
                rank = replace(rank, label=" · ".join(filter(None, [label, rank.label])), measured=None)
                ranks.append(rank if label == SIDES[0] else rank.mapped(_with_other_link_ids))
        diagnostics = _notes(self.sides)
        diagnostics.add(Reason.RUNS_START_TOGETHER)
        return Timeline(tuple(ranks), Clock.LOCAL, notes=diagnostics.freeze())


def run(
    before: Inputs,
    after: Inputs,
    *,
    by: str | None,
    filter: str | None,
    top: int | None,
    sort: str | None,
    metric: str | None,
    fail_above: float | None,
    strict: bool,
    noise_floor_ns: float | None = None,
) -> Compared:
    if fail_above is not None and not 0 <= fail_above < math.inf:
        raise TraceError(f"the gate's threshold must be a percentage of zero or more, not {fail_above}")
    if noise_floor_ns is not None and not 0 <= noise_floor_ns < math.inf:
        raise TraceError(f"the noise floor must be a time of zero or more, not {noise_floor_ns}")
    options = CompareOptions(
        filter=compile_filter(filter),
        metric=None if metric is None else choose(Metric, metric, "metric"),
        fail_above=fail_above,
        strict=strict,
        noise_floor_ns=noise_floor_ns,
        by=None if by is None else choose(By, by, "by"),
    )
    order = Order.of(sort, top, COMPARISON_COLUMNS)
    sides = _LoadedSide(before, options.by), _LoadedSide(after, options.by)
    result = comparison.compare(sides[0].runs, sides[1].runs, options, _notes(sides))
    short = comparison.short_names(sides[0].runs, sides[1].runs)
    is_one_run = before.sources == after.sources and isinstance(after.filters.steps, int)
    report = compare_page.report(result, short, (before.title, after.title), order, is_one_run=is_one_run)
    return Compared(report, result.gate.passed, sides)


def around_step(inputs: Inputs, step: int) -> tuple[Inputs, Inputs]:
    """Return a trace's other steps and this one, as the two sides of a comparison."""
    loaded = inferred_steps.added(inputs.load())
    times = {one.number: one.time for _, part in loaded.load() for one in part.steps if not one.cut_short}
    numbers = set(times)
    if step not in numbers or len(numbers) < 2:
        has = f"the steps are: {listing(format_runs(numbers))}" if numbers else "it has no steps"
        raise TraceError(f"{inputs.title}: step {step} cannot be set against the others; {has}")
    del times[step]
    limit = stalls.threshold(times.values())
    usual = [number for number, time in times.items() if time <= limit]
    usual = usual[series.warm_up_length(np.array([times[number] for number in usual], float)) :]
    others = Inputs([loaded], f"{inputs.title}, other steps", Filters(steps=usual))
    return others, Inputs([loaded], f"step {step}", Filters(steps=step))


def _with_other_link_ids(part: Part) -> Part:
    """Keep the arrows between one side's ranks from joining those of the other side."""
    return replace(part, links=replace(part.links, id=LINK_ID_LIMIT - part.links.id))


def _notes(sides: Sequence[_LoadedSide]) -> Diagnostics:
    return Diagnostics(
        replace(note, detail=f"{note.detail} ({label})".strip(), position=None)
        for label, side in zip(SIDES, sides, strict=True)
        for note in side.diagnostics.freeze()
    )
