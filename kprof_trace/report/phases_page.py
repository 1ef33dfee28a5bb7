"""What a summary and a comparison say about a language model's phases."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kprof_trace.analysis.compare.phases import PhaseChangeRow
from kprof_trace.analysis.summary.phases import Limit, PhaseRow
from kprof_trace.report.page import RANK, Heading, Section
from kprof_trace.util.text import count, counted, digits, duration, giga, milliseconds, percent, size

_WORTH_MENTIONING = 0.05
_NAMES = {"prefill": "Prefill", "decode": "Decoding", "mixed": "Prefill mixed with decoding"}


def section(rows: Sequence[PhaseRow]) -> Section[PhaseRow]:
    headings: list[Heading[PhaseRow]] = [
        Heading("phase", lambda row: row.phase, is_text=True),
        *([RANK] if len({row.rank for row in rows}) > 1 else []),
        Heading("steps", lambda row: row.steps, count),
        Heading("tokens", lambda row: row.tokens, count),
        Heading("ms", lambda row: row.time_ns, milliseconds),
        Heading("tokens/s", lambda row: row.tokens_per_s, digits),
        Heading("busy", lambda row: row.busy_share, percent, dispensable=2),
        Heading("read GB/s", lambda row: row.read_bytes_per_s, giga, dispensable=3),
        Heading("of bandwidth", lambda row: row.percent_of_bandwidth, _percent),
        Heading("GFLOP/s", lambda row: row.flops_per_s, giga, dispensable=3),
        Heading("of peak", lambda row: row.percent_of_peak_flops, _percent),
        Heading("limit", lambda row: row.limit, is_text=True, dispensable=1),
    ]
    return Section("Phases", headings, rows, 6)


def headlines(all_rows: Sequence[PhaseRow], is_on_cpu: bool) -> Iterator[str]:
    """Describe each phase on its slowest rank. Ranks that share a model run the same tokens, so none are added."""
    of_phases = [[row for row in all_rows if row.phase == phase] for phase in _NAMES]
    rows = [min(own, key=lambda row: row.tokens_per_s or 0) for own in of_phases if own]
    for row in rows:
        where = f" on the slowest rank, {row.rank}," if len(rows) < len(all_rows) else ""
        steps = f"{counted(row.steps, 'step')} of {'typically ' * (row.steps > 1)}{duration(row.typical_step_ns)}"
        if row.tokens_per_s is None:
            rate = f"has {steps}, whose labels do not give their tokens"
        else:
            rate = f"runs at {digits(row.tokens_per_s)} tokens a second, with {row.tokens:,} in {steps}"
        yield " ".join([f"{_NAMES[row.phase]}{where} {rate}.", *_limits(row, is_on_cpu)])
        if row.left_out_steps:
            left_out = f"{counted(row.left_out_steps, 'step')} of {duration(row.left_out_ns)} in all"
            yield f"That leaves out {left_out}, for compiling or capturing a graph, or for being cut by a filter."
    time, gap = sum(row.time_ns for row in rows), sum(row.gap_ns for row in rows)
    if gap > _WORTH_MENTIONING * (time + gap):
        yield f"Those rates leave out the time between steps: {duration(gap)}, or {percent(gap / (time + gap))} of all."


def _limits(row: PhaseRow, is_on_cpu: bool) -> Iterator[str]:
    if row.limit == Limit.HOST and is_on_cpu:
        yield f"Python limits it: operators compute for only {percent(row.busy_share or 0)} of that time."
    elif row.limit == Limit.HOST:
        yield f"The CPU limits it: the GPU is busy for only {percent(row.busy_share or 0)} of that time."
    elif row.limit == Limit.COMMUNICATION:
        yield "Communication between GPUs limits it."
    if row.busy_share is None:
        return
    if row.above_peak:
        yield "Its shapes would mean a rate above the peak: it fits in a cache, or the capture is another model's."
        return
    if row.phase == "decode" or row.limit == Limit.BANDWIDTH:
        yield _reading(row)
    if row.phase != "decode" or row.limit == Limit.COMPUTE:
        yield _computing(row)


def _reading(row: PhaseRow) -> str:
    if row.weight_bytes is None or row.read_bytes_per_s is None:
        return "Its use of memory bandwidth is unknown, since the trace lacks the shapes of some weights."
    read, rate = f"{size(row.weight_bytes / row.steps)} of weights", f"{size(row.read_bytes_per_s)}/s"
    if row.percent_of_bandwidth is not None:
        rate = f"{_percent(row.percent_of_bandwidth)} of the memory bandwidth"
    if row.cache_bytes is None:
        return f"A step reads {read} and a KV cache of unknown size, which is at least {rate}."
    cache = f" and {size(row.cache_bytes / row.steps)} of KV cache" if row.cache_bytes else ""
    return f"A step reads {read}{cache}, which is {rate}."


def _computing(row: PhaseRow) -> str:
    if row.flops_per_s is None:
        return "Its FLOP/s are unknown, since the trace lacks the shapes of some products."
    rate = f"{giga(row.flops_per_s)} GFLOP/s"
    if row.percent_of_peak_flops is not None:
        rate = f"{_percent(row.percent_of_peak_flops)} of the peak FLOP/s"
    return f"It computes at {rate}{', not counting attention' * row.omits_attention}."


def batch_sizes(rows: Sequence[PhaseChangeRow], phase: str | None) -> Iterator[str]:
    for row in (row for row in rows if row.phase == phase):
        old, new = row.before_tokens_per_step or 0, row.after_tokens_per_step or 0
        if abs(new - old) > _WORTH_MENTIONING * old:
            yield f"A step went from {digits(old)} tokens to {digits(new)}, and a larger one makes each token cheaper."


def changes(rows: Sequence[PhaseChangeRow]) -> Section[PhaseChangeRow]:
    def batches(row: PhaseChangeRow) -> str:
        sizes = (row.before_tokens_per_step, row.after_tokens_per_step)
        return "→".join(dict.fromkeys("-" if tokens is None else digits(tokens) for tokens in sizes))

    headings: list[Heading[PhaseChangeRow]] = [
        Heading("phase", lambda row: row.phase, is_text=True),
        Heading("before", lambda row: row.before_ns_per_token, duration),
        Heading("after", lambda row: row.after_ns_per_token, duration),
        Heading("change", lambda row: row.change_percent, "{:+.1f}%".format),
        Heading("noise", lambda row: row.noise_percent, "±{:.1f}%".format),
        Heading("tokens a step", batches),
        Heading("verdict", lambda row: row.verdict),
    ]
    return Section("Time for each token", headings, rows, 3, is_highlighted=lambda row: row.verdict == "slower")


def _percent(value: float) -> str:
    return f"{digits(value)}%" if value >= 0.01 else "<0.01%"
