"""What a summary says, and in which order."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from kprof_trace.analysis.index import CPU
from kprof_trace.analysis.rows import NoteRow
from kprof_trace.analysis.summary.devices import DeviceRow
from kprof_trace.analysis.summary.kernels import KernelRow
from kprof_trace.analysis.summary.slices import SliceRow
from kprof_trace.analysis.summary.stragglers import OUTSIDE, StragglerRow
from kprof_trace.analysis.summary.summary import Summary
from kprof_trace.analysis.summary.totals import GraphRow, StepRow, Total
from kprof_trace.knowledge.kernel_names import ShortNames
from kprof_trace.model.reasons import Reason
from kprof_trace.model.timeline import Device
from kprof_trace.report import groups_page, inside_page, operator_lines, phases_page, resources_page
from kprof_trace.report.base import Report
from kprof_trace.report.ordering import Order
from kprof_trace.report.page import CALLS, PEAK, RANK, TOTAL_MS, Heading, Page, Section, marked_section
from kprof_trace.util.choices import By
from kprof_trace.util.text import clipped, count, counted, digits, duration, giga, listing, milliseconds, percent, size

_RUNS_AHEAD = 1.1  # the headline also gives the CPU's time if a step takes this many times as long
_FLOPS_KNOWN = 0.1  # a step has a rate only if FLOPs are known for this share of its kernel time
_UNEVEN = 1.25  # it also gives the mean step if that is this many times the median


def report(summary: Summary, short: ShortNames, title: str, order: Order) -> Report:
    order.check(*((summary.kernels, "kernels") if summary.groups is None else (summary.groups, "groups")))
    kernels, groups = order.sorted(summary.kernels), summary.groups and order.sorted(summary.groups)
    page = _page(replace(summary, kernels=kernels, groups=groups), short, title, order)
    time = attrgetter("total_ns")
    return Report(replace(summary, kernels=order.kept(kernels, time), groups=groups and order.kept(groups, time)), page)


def _page(summary: Summary, short: ShortNames, title: str, order: Order) -> Page:
    by = summary.grouping and By(summary.grouping.by)
    sections: list[Section[Any]] = [
        phases_page.section(summary.phases),
        groups_page.section(summary.groups or [], by, order, short)
        if by
        else _kernels(summary.kernels, short, order.top or 15),
        *inside_page.sections(summary, order.top),
        Section("Slices", _SLICES, [] if _has_only_memory(summary.notes) else summary.slices or [], order.top or 15),
        marked_section("Devices", _DEVICES, summary.devices, 16, _warning_marks),
        Section("Stragglers", _STRAGGLERS, [_named(row, short) for row in summary.stragglers], 4),
        *resources_page.sections(summary, order.top),
        marked_section("Graphs", _GRAPHS, summary.graphs, 8, _warning_marks),
        _steps(summary.steps),
    ]
    lines = [] if summary.ops is None else list(operator_lines.of_log(summary.ops))
    return Page([_subject(summary, title), *headlines(summary)], sections, summary.notes, lines, short=short)


def _subject(summary: Summary, title: str) -> str:
    """Name the trace and its devices."""
    ranks = len({device.rank for device in summary.devices})
    models = Counter(device.model or device.name.rstrip("0123456789: ") or device.name for device in summary.devices)
    devices = [f"{number} × {model}" if number > 1 else model for model, number in models.items()]
    rank_count = [counted(ranks, "rank")] if ranks > 1 else []
    return f"{title}: {listing([*rank_count, *devices], 4)}" if devices else title


def _kernels(rows: list[KernelRow], short: ShortNames, terminal_rows: int) -> Section[KernelRow]:
    def marks(row: KernelRow) -> str:
        is_partial = row.bytes != row.known_bytes and not row.implausible
        flags = {"!": row.far_from_peak, "^": row.above_peak, "~": row.estimated, "+": is_partial, "?": row.implausible}
        return "".join(mark for mark, is_set in flags.items() if is_set)

    def operator(row: KernelRow) -> str:
        name = "" if row.operator in (None, row.name) else str(row.operator)
        name = clipped(name.removeprefix("aten::").replace("_scaled_dot_product_", ""), 24)
        return f"{name} +{row.operators - 1}" if row.operators > 1 else name

    def module(row: KernelRow) -> str | None:
        return counted(row.modules, "module") if row.modules > 1 else row.module

    headings: list[Heading[KernelRow]] = [
        Heading("kernel", lambda row: short(row.name), is_text=True),
        Heading("operator", operator, is_text=True),
        Heading("", marks, is_text=True),
        CALLS,
        Heading("total ms", lambda row: None if row.typical_ns is None else row.total_ns, milliseconds),
        Heading("typical ms", lambda row: row.typical_ns, milliseconds, dispensable=3),
        Heading("share", lambda row: row.share, percent),
        Heading("GB", lambda row: row.known_bytes, giga, dispensable=4),
        Heading("GB/s", lambda row: row.bytes_per_s, giga, dispensable=1),
        Heading("GFLOP/s", lambda row: row.flops_per_s, giga, dispensable=1),
        PEAK,
        Heading("kind", lambda row: row.kind, is_text=True, on_terminal=False),
        Heading("module", module, is_text=True, on_terminal=False),
        Heading("line", lambda row: row.line and row.line.rpartition("/")[2], is_text=True, on_terminal=False),
    ]
    is_masked = any(row.useful_flops != row.known_flops for row in rows)
    return marked_section("Kernels", headings, rows, terminal_rows, marks, is_masked)


def _warning_marks(row: Total | DeviceRow) -> str:
    above_peak = "^" if isinstance(row, StepRow) and row.above_peak else ""
    return f"{above_peak}?" if row.implausible else above_peak


def _named(row: StragglerRow, short: ShortNames) -> StragglerRow:
    return replace(row, doing=row.doing and short(row.doing), cause=row.cause and short(row.cause))


def _straggler_name(row: StragglerRow) -> int | str:
    return f"{row.rank} of {row.replica}" if row.replica else row.rank


def _device_title(row: DeviceRow) -> str:
    return Device(row.name, row.model or "", model_inferred=row.model_inferred).title


_WARNINGS = Heading[Any]("", _warning_marks, is_text=True)
_SLICES: list[Heading[SliceRow]] = [
    Heading("name", lambda row: row.name, is_text=True),
    CALLS,
    TOTAL_MS,
    Heading("self ms", lambda row: row.self_ns, milliseconds),
]
_DEVICES: list[Heading[DeviceRow]] = [
    RANK,
    Heading("device", _device_title, is_text=True),
    Heading("span ms", lambda row: row.span_ns, milliseconds),
    Heading("busy ms", lambda row: row.busy_ns, milliseconds),
    Heading("idle ms", lambda row: row.idle_ns, milliseconds),
    Heading("lead-in ms", lambda row: row.lead_in_ns or None, milliseconds),
    Heading("compute ms", lambda row: row.compute_ns, milliseconds),
    Heading("comm ms", lambda row: row.comm_ns, milliseconds),
    Heading("overlap ms", lambda row: row.overlap_ns, milliseconds),
    _WARNINGS,
]
_STRAGGLERS: list[Heading[StragglerRow]] = [
    Heading("rank", _straggler_name),
    Heading("last in", lambda row: row.collectives, count),
    Heading("others waited ms", lambda row: row.wait_ns, milliseconds),
    Heading("per step", lambda row: row.wait_ns_per_step, milliseconds),
    Heading("meanwhile in", lambda row: row.doing, is_text=True),
    Heading("slower than others in", lambda row: row.cause, is_text=True),
    Heading("by ms", lambda row: row.cause_ns, milliseconds),
]
_TOTALS: list[Heading[Any]] = [
    Heading("kernels", lambda row: row.kernels, count),
    Heading("kernel ms", lambda row: row.total_ns, milliseconds),
    Heading("GB", lambda row: row.bytes, giga),
    Heading("GFLOP", lambda row: row.flops, giga),
]
_GRAPHS: list[Heading[GraphRow]] = [Heading("graph", lambda row: row.name, is_text=True), CALLS, *_TOTALS, _WARNINGS]


def _has_flops(row: StepRow) -> bool:
    return (row.flops_known_share or 0) >= _FLOPS_KNOWN


def _steps(rows: list[StepRow]) -> Section[StepRow]:
    host_differs = any(row.time_ns != row.duration_ns for row in rows)
    headings: list[Heading[StepRow]] = [
        RANK,
        Heading("step", lambda row: row.step),
        Heading("ms", lambda row: row.time_ns, milliseconds),
        Heading("CPU ms", lambda row: row.duration_ns if host_differs else None, milliseconds),
        *_TOTALS,
        Heading("GFLOP/s", lambda row: row.flops_per_s if _has_flops(row) else None, giga),
        replace(PEAK, value=lambda row: row.percent_of_peak if _has_flops(row) else None),
        Heading("FLOPs known", lambda row: row.flops_known_share, percent, dispensable=1),
        _WARNINGS,
    ]
    is_masked = any(
        row.flops and row.flops_per_s and row.flops_per_s * row.time_ns / 1e9 < 0.999 * row.flops for row in rows
    )
    title = "Inferred steps" if any(row.inferred for row in rows) else "Steps"
    return marked_section(title, headings, rows, 8, _warning_marks, is_masked)


def headlines(summary: Summary, *, with_times: bool = True) -> Iterator[str]:
    """The step's time, the idle time and the straggler are left out beside an explanation, which has its own."""
    yield _work_headline(summary)
    if opaque := [graph for graph in summary.graphs if graph.total_ns and not graph.kernels]:
        replays = counted(sum(graph.calls for graph in opaque), "graph replay")
        time = sum(graph.total_ns for graph in opaque)
        yield f"Besides, {replays} took {duration(time)}, with no record of the kernels inside."
    if summary.matched_by_owner_ns:
        yield f"Of that, {duration(summary.matched_by_owner_ns)} matches the filter only by its owner."
    if summary.grouping:
        yield from groups_page.headlines(summary.groups or [], summary.grouping)
    if with_times and (span := sum(device.span_ns - device.lead_in_ns for device in summary.devices)):
        devices = summary.devices
        subject = f"{devices[0].name} is" if len(devices) == 1 else f"The {len(devices)} devices are"
        if len(devices) == 1 and devices[0].shared_by:
            subject = f"{devices[0].name}, which {len(devices[0].shared_by)} processes share, is"
        exposed = sum(device.comm_ns - device.overlap_ns for device in devices) / span
        waiting = f", and in communication alone for {percent(exposed)}" if exposed else ""
        yield f"{subject} idle for {percent(sum(device.idle_ns for device in devices) / span)} of the span{waiting}."
    yield from phases_page.headlines(summary.phases, all(device.name == CPU for device in summary.devices))
    # Steps that are batches have been described by phase.
    if with_times and summary.steps and len(summary.steps) != sum(phase.steps for phase in summary.phases):
        is_clipped = any(note.reason == Reason.CLIPPED_TO_WINDOW.code for note in summary.notes)
        yield _step_headline(summary.steps, is_clipped)
    for late in summary.stragglers[:1] if with_times else ():
        cost = f"{duration(late.wait_ns_per_step)} a step" if late.wait_ns_per_step else duration(late.wait_ns)
        sentence = f"The other ranks wait {cost} for rank {_straggler_name(late)}."
        if late.cause and late.cause_ns:
            where = late.cause if late.cause == OUTSIDE else f'in "{clipped(late.cause, 60)}"'
            sentence += f" In all, it spends {duration(late.cause_ns)} more than they do {where}."
        yield sentence
    yield from resources_page.headlines(summary)
    yield from inside_page.headlines(summary)


def _has_only_memory(notes: Sequence[NoteRow]) -> bool:
    return any(note.reason == Reason.ONLY_MEMORY.code for note in notes)


def _work_headline(summary: Summary) -> str:
    totals, is_filtered = summary.totals, summary.matched_by_owner_ns is not None
    if _has_only_memory(summary.notes) and not totals.kernels:
        return "This is a snapshot of memory, which has no kernels and no times."
    if summary.slices:
        return "No kernels or copies were recognised in this trace, so its time is given by the names of its slices."
    if not totals.kernels:
        return "No kernel matches the filter." if is_filtered else "The trace has no kernels or copies."
    amounts = [f"moved {size(totals.bytes)}"] if totals.bytes is not None else []
    amounts += [f"computed {giga(totals.flops)} GFLOP"] if totals.flops is not None else []
    known = f" Those whose sizes are known {' and '.join(amounts)}." if amounts else ""
    left_out = sum(kernel.implausible_ns for kernel in summary.kernels)
    caveat = f" That leaves out {duration(left_out)} of implausible durations." if totals.implausible else ""
    return f"{counted(totals.kernels, 'kernel run')} took {duration(totals.total_ns)}.{known}{caveat}"


def _step_headline(all_steps: Sequence[StepRow], is_clipped: bool) -> str:
    if is_clipped and all(step.cut_short for step in all_steps):
        return "The window has no whole step."
    steps = [step for step in all_steps if not step.cut_short] or all_steps
    typical = statistics.median(step.time_ns for step in steps)
    ranks = len({step.rank for step in steps})
    are_inferred = any(step.inferred for step in steps)
    over = counted(len({step.step for step in steps}), "inferred step" if are_inferred else "step")
    if ranks > 1:
        over += f" on {ranks} ranks"
    sentence = f"A typical step takes {duration(typical)}, over {over}."
    on_host = statistics.median(step.duration_ns for step in steps)
    if typical > _RUNS_AHEAD * on_host:
        sentence += f" The GPU sets that: the CPU runs ahead, and needs only {duration(on_host)}."
    if (mean := statistics.fmean(step.time_ns for step in steps)) > _UNEVEN * typical:
        sentence += f" Some take far longer, so the mean is {duration(mean)}."
    if rated := [step for step in steps if step.percent_of_peak is not None]:
        known = statistics.median(step.flops_known_share or 0 for step in rated)
        of_peak = digits(statistics.median(step.percent_of_peak or 0 for step in rated))
        if known < _FLOPS_KNOWN:
            sentence += f" Its FLOP/s are unknown, since FLOPs are known for only {percent(known)} of its kernel time."
        else:
            sentence += f" It runs at {of_peak}% of the peak FLOP/s"
            sentence += f", with FLOPs known for {percent(known)} of its kernel time."
    if len(steps) < len(all_steps) and is_clipped:
        sentence += " Steps that are not wholly in the window are left out."
    elif any(step.cut_short and step.step < steps[-1].step for step in all_steps) and len(steps) < len(all_steps):
        sentence += " Steps that the trace has only some of are left out."
    elif len(steps) < len(all_steps):
        why = "nothing marks its end" if are_inferred else "the profiler stopped during it"
        sentence += f" The last step is left out, because {why}."
    return sentence
