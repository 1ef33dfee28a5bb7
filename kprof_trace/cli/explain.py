"""`kprof explain`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from kprof_trace.cli import shared
from kprof_trace.cli.console import progress_bar, tell
from kprof_trace.cli.cuts import Cuts, Ranks, Steps
from kprof_trace.cli.reports import Bandwidth, Communication, Html, Teraflops, show, write_html
from kprof_trace.errors import TraceError


def explain(
    inputs: shared.Inputs,
    what_if: Annotated[
        list[str] | None,
        Option(metavar="REGEX=FACTOR", help="Predict the job with these times multiplied, as in gemm=0.5."),
    ] = None,
    out: Annotated[
        str | None, Option("-o", "--output", metavar="OUT", help="Write the trace with the answers on it.")
    ] = None,
    as_json: shared.Json = False,
    html: Html = None,
    comm: Communication = None,
    peak_gb_per_s: Bandwidth = None,
    peak_tflops: Teraflops = None,
    steps: Steps = None,
    ranks: Ranks = None,
    scheduler: shared.Scheduler = None,
) -> None:
    """Say why the job is slow, and what fixing it would gain."""
    from kprof_trace import explaining, trace
    from kprof_trace.analysis.explain.piece import ExplainOptions
    from kprof_trace.formats import folders, registry
    from kprof_trace.passes.enrich.collectives import users_patterns

    options = ExplainOptions(
        scalings=explaining.checked_scalings(map(_pattern_and_factor, what_if or ())),
        peaks=trace.checked_peaks(peak_gb_per_s and peak_gb_per_s * 1e9, peak_tflops and peak_tflops * 1e12),
        communication=users_patterns(comm or ()),
    )
    output = shared.in_folder(out, Path("explained.pftrace")) if out else None
    shared.check_outputs(output, html, folders.expand_folders(inputs))
    if output:
        registry.encoder_for(output)
    with shared.cluster(scheduler) as executor, progress_bar():
        timeline = Cuts(steps=steps, ranks=ranks).apply(trace.as_one(inputs, executor))
        explained = explaining.Explained(timeline, trace.title_of(inputs), options, executor)
        if output:
            tell(shared.save(explained.drawn(), output, executor))
        if html:
            from kprof_trace import reporting

            job = reporting.Job(timeline, trace.title_of(inputs), options.peaks, comm or ())
            write_html(html, job.page(explained.report, job.summarize()))
    show(explained.report, as_json)


def _pattern_and_factor(text: str) -> tuple[str, str]:
    pattern, _, factor = text.rpartition("=")
    if not pattern.strip():
        raise TraceError(f"--what-if: {text!r} is not a pattern and a factor, such as gemm=0.5")
    return pattern.strip(), factor
