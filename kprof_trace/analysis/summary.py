"""Where the time went: by device, kernel, graph, step and rank."""

from __future__ import annotations

import re
from dataclasses import dataclass

from kprof_trace.analysis.devices import DeviceRow, DeviceTimes, Peaks
from kprof_trace.analysis.index import indexes
from kprof_trace.analysis.kernels import KernelRow, Kernels
from kprof_trace.analysis.operator_log import LogEntry, OperatorLog
from kprof_trace.analysis.rows import NoteRow, note_rows
from kprof_trace.analysis.stragglers import StragglerRow, Stragglers
from kprof_trace.analysis.totals import GraphRow, StepRow, Total, Totals
from kprof_trace.model.timeline import Timeline


@dataclass(frozen=True, kw_only=True)
class SummaryOptions:
    filter: re.Pattern[str]
    communication: tuple[re.Pattern[str], ...]
    peaks: Peaks
    ops: bool


@dataclass(frozen=True)
class Summary:
    totals: Total
    devices: list[DeviceRow]
    kernels: list[KernelRow]
    graphs: list[GraphRow]
    steps: list[StepRow]
    stragglers: list[StragglerRow]
    notes: list[NoteRow]
    ops: list[LogEntry] | None  # only on request


def summarize(timeline: Timeline, options: SummaryOptions) -> Summary:
    totals, devices = Totals(options.filter), DeviceTimes(options.peaks)
    kernels, stragglers = Kernels(options.filter, options.peaks), Stragglers(timeline)
    log = OperatorLog(options.filter) if options.ops else None
    for index in indexes(timeline, options.communication):
        for analysis in (totals, devices, kernels, stragglers, log):
            if analysis is not None:
                analysis.add(index)
    return Summary(
        totals=totals.whole,
        devices=devices.rows(),
        kernels=kernels.rows(),
        graphs=totals.graphs(),
        steps=totals.steps,
        stragglers=stragglers.rows(),
        notes=note_rows(timeline.notes),
        ops=log.rows() if log else None,
    )
