"""The commands that print a report: `kprof summary`, `kprof explain` and `kprof compare`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from click import IntRange, argument, command, option

from kprof_trace.api.inputs import Filters, Inputs, title_of
from kprof_trace.cli import shared
from kprof_trace.cli.console import progress_bar, tell
from kprof_trace.cli.filters import with_filters
from kprof_trace.errors import TraceError
from kprof_trace.util.choices import By, Metric

_FILTER = option("--filter", metavar="REGEX", help="Count only the names or owners that match.")
_HTML = option("--html", type=Path, metavar="OUT", help="Also write the report as one offline page.")
_GROUP_BY = option("--by", type=shared.one_of(By), help="Group the work by its owner.")
_TOP = option("--top", type=IntRange(1), metavar="N", help="Keep this many rows of each table.")
_SORT = option("--sort", metavar="COLUMN", help="Such as calls or name. The largest come first.")


def _with_hints(command: shared.Command) -> shared.Command:
    """Give a command the flags for communication and peaks, and pass their values as its keyword `hints`."""

    @option("--comm", multiple=True, metavar="REGEX", help="Count these kernels as communication too.")
    @option("--peak-gb-per-s", type=float, metavar="GB/S", help="In place of a known model's peak.")
    @option("--peak-tflops", type=float, metavar="TFLOP/S", help="Likewise, at the precision in use.")
    @functools.wraps(command)
    def with_flags(comm: Sequence[str], peak_gb_per_s: float | None, peak_tflops: float | None, **values: Any) -> None:
        from kprof_trace.api.hints import checked_hints

        hints = checked_hints(comm, peak_gb_per_s and peak_gb_per_s * 1e9, peak_tflops and peak_tflops * 1e12)
        command(**values, hints=hints)

    return with_flags


@command()
@shared.INPUTS
@_GROUP_BY
@_FILTER
@_TOP
@_SORT
@shared.JSON
@_HTML
@option("--ops", is_flag=True, help="List every operator, with the kernels that it launched.")
@_with_hints
@with_filters("steps", "window", "ranks", "devices", clip=True)
def summary(
    inputs: Sequence[Path], filters: Filters, as_json: bool, html: Path | None, hints: Any, **options: Any
) -> None:
    """Say where the time went: by kernel or owner, device, collective, step and rank.

    Each IN is a trace, or a folder of traces.
    """
    from kprof_trace.api import outputs, summarizing

    outputs.check(inputs, html=html)
    with progress_bar():
        request = summarizing.Request.of(**options)
        if html:
            from kprof_trace.api import reporting

            report, page = reporting.with_summary(Inputs.of(inputs, filters), hints, request)
            _write_html(html, page)
        else:
            report = summarizing.run(Inputs.of(inputs, filters), hints, request)
    shared.show(report, as_json)


@command()
@shared.INPUTS
@option(
    "--what-if",
    multiple=True,
    metavar="REGEX=FACTOR",
    help="Predict the job with these times multiplied, as in gemm=0.5.",
)
@option("--details", is_flag=True, help="Print the tables, and every finding in full.")
@option("-o", "--output", "out", metavar="OUT", help="Write the trace with the answers on it.")
@shared.JSON
@_HTML
@_with_hints
@with_filters("steps", "window", "ranks", clip=True)
@shared.SCHEDULER
def explain(
    inputs: Sequence[Path],
    filters: Filters,
    what_if: Sequence[str],
    out: str | None,
    as_json: bool,
    html: Path | None,
    scheduler: str | None,
    **options: Any,
) -> None:
    """Say why the job is slow, and what fixing it would gain.

    Each IN is a trace, or a folder of traces. Of several runs, each is explained by itself.
    """
    from kprof_trace.api import explaining, outputs

    factors = list(map(_pattern_and_factor, what_if))
    output = shared.in_folder(out, Path("explained.pftrace")) if out else None
    outputs.check(inputs, output, html)
    with shared.cluster(scheduler) as executor, progress_bar():
        if html:
            from kprof_trace.api import reporting

            explained, page = reporting.with_explanation(
                Inputs.of(inputs, filters, executor), what_if=factors, **options
            )
        else:
            explained = explaining.run(Inputs.of(inputs, filters, executor), what_if=factors, **options)
        if explained.of_all_runs and (output or html):
            tell(f"these are several runs, so only the last is written: {explained.title}")
        if output:
            tell(shared.save(explained.drawn(), output, executor))
        if html:
            _write_html(html, page)
    shared.show(explained.of_all_runs or explained.report, as_json)


def _pattern_and_factor(text: str) -> tuple[str, str]:
    pattern, _, factor = text.rpartition("=")
    if not pattern.strip():
        raise TraceError(f"--what-if: {text!r} is not a pattern and a factor, such as gemm=0.5")
    return pattern.strip(), factor


@command()
@argument("before", type=Path)
@argument("after", type=Path, required=False)
@option("-o", "--output", "out", metavar="BOTH", help="Put both on one timeline.")
@option("--fail-above", metavar="PERCENT", help="Exit 1 unless the slowdown is shown to be within this.")
@option("--strict/--no-strict", default=None, help="Whether an inconclusive gate exits 1, as it does by default.")
@option("--metric", type=shared.one_of(Metric), help="What the gate measures.")
@_GROUP_BY
@_FILTER
@_TOP
@_SORT
@option("--ranks", metavar="A,B", help="Compare rank A of BEFORE with rank B of AFTER.")
@option("--devices", metavar="A,B", help="Compare device A with device B.")
@option("--step", type=IntRange(0), metavar="N", help="Compare step N of one trace with its other steps.")
@with_filters("steps")
@shared.JSON
@option("--markdown", "as_markdown", is_flag=True, help="Print the result for a pull request.")
@_HTML
def compare(
    before: Path,
    after: Path | None,
    filters: Filters,
    out: str | None,
    fail_above: str | None,
    strict: bool | None,
    metric: str | None,
    ranks: str | None,
    devices: str | None,
    step: int | None,
    as_json: bool,
    as_markdown: bool,
    html: Path | None,
    **options: Any,
) -> None:
    """Say what changed between two runs, and whether it is more than noise.

    Each is a trace, or a folder of repeated runs. With --ranks or --devices, AFTER defaults to BEFORE.
    """
    from kprof_trace.api import comparing, outputs
    from kprof_trace.report import base, markdown

    if after is None and not (ranks or devices or step is not None):
        raise TraceError("give two traces, or one with --step N, --ranks A,B or --devices A,B")
    if step is not None and (after or ranks or devices):
        raise TraceError("--step compares within one trace, so give no second trace, --ranks or --devices")
    if as_json and as_markdown:
        raise TraceError("give --json or --markdown, not both: each is printed in place of the table")
    if strict is not None and fail_above is None:
        raise TraceError(f"--{'strict' if strict else 'no-strict'} needs a gate: give --fail-above too")
    if devices and after in (None, before):
        metric = metric or Metric.DEVICE  # two devices of one trace share its steps
    threshold = None if fail_above is None else shared.percentage(fail_above)
    paths, sides = [before, after or before], []
    for path, rank, device in zip(paths, _pair(ranks, "--ranks"), _pair(devices, "--devices"), strict=True):
        title = ", ".join(filter(None, [title_of([path]), rank and f"rank {rank}", device]))
        sides.append(Inputs([path], title, replace(filters, ranks=rank, devices=device)))
    output = shared.in_folder(out, Path("both.pftrace")) if out else None
    outputs.check(paths, output, html)
    with progress_bar():
        sides = sides if step is None else list(comparing.around_step(sides[0], step))
        compared = comparing.run(*sides, metric=metric, fail_above=threshold, strict=strict is not False, **options)
        if output:
            tell(shared.save(compared.side_by_side(), output))
    if html:
        from kprof_trace.report import document

        _write_html(html, document.of_comparison(compared.report))
    if as_markdown:
        print(markdown.render(base.page_of(compared.report)))
    else:
        shared.show(compared.report, as_json)
    if not compared.passed:
        sys.exit(1)


def _pair(text: str | None, option: str) -> Sequence[str | None]:
    if text is None:
        return None, None
    pair = [item.strip() for item in text.split(",")]
    if len(pair) != 2 or not all(pair):
        raise TraceError(f"{option}: {text!r} is not a pair, such as 0,1")
    return pair


def _write_html(path: Path, page: str) -> None:
    from kprof_trace.api import outputs

    outputs.write_text(path, page)
    tell(f"wrote {path}")
