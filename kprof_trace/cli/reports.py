"""`kprof summary` and `kprof graph`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kprof_trace.choices import By
from kprof_trace.cli import shared
from kprof_trace.cli.console import progress_bar, tell, tell_notes
from kprof_trace.cli.cuts import Cuts, Devices, Ranks, Steps
from kprof_trace.errors import TraceError
from kprof_trace.text import printable

if TYPE_CHECKING:
    from kprof_trace.analysis.dataflow import Node
    from kprof_trace.report.base import Report

Filter = Annotated[str | None, Option("--filter", metavar="REGEX", help="Count only the names or owners that match.")]
Html = Annotated[Path | None, Option("--html", metavar="OUT", help="Also write the report as one offline page.")]
Communication = Annotated[
    list[str] | None, Option("--comm", metavar="REGEX", help="Count these kernels as communication too.")
]
Bandwidth = Annotated[float | None, Option("--peak-gb-per-s", metavar="GB/S", help="In place of a known model's peak.")]
Teraflops = Annotated[
    float | None, Option("--peak-tflops", metavar="TFLOP/S", help="Likewise, at the precision in use.")
]
GroupBy = Annotated[By | None, Option("--by", case_sensitive=False, help="Group the work by its owner.")]
Top = Annotated[int | None, Option("--top", metavar="N", min=1, help="Keep this many rows of each table.")]
Sort = Annotated[str | None, Option("--sort", metavar="COLUMN", help="Such as calls or name. The largest come first.")]


def summary(
    inputs: shared.Inputs,
    by: GroupBy = None,
    pattern: Filter = None,
    top: Top = None,
    sort: Sort = None,
    as_json: shared.Json = False,
    html: Html = None,
    ops: Annotated[bool, Option("--ops", help="List every operator, with the kernels that it launched.")] = False,
    comm: Communication = None,
    peak_gb_per_s: Bandwidth = None,
    peak_tflops: Teraflops = None,
    steps: Steps = None,
    ranks: Ranks = None,
    devices: Devices = None,
) -> None:
    """Say where the time went: by kernel or owner, device, collective, step and rank."""
    from kprof_trace import trace
    from kprof_trace.formats import folders

    if html:
        shared.check_output(html, folders.expand_folders(inputs))
    peaks = peak_gb_per_s and peak_gb_per_s * 1e9, peak_tflops and peak_tflops * 1e12
    with progress_bar():
        whole, title = trace.as_one(inputs), trace.title_of(inputs)
        timeline = Cuts(steps=steps, ranks=ranks, devices=devices).apply(whole)
        report = trace.summarize(
            trace.Trace(timeline, title=title),
            by=by,
            top=top,
            sort=sort,
            filter=pattern,
            ops=ops,
            comm=comm or (),
            peak_bytes_per_s=peaks[0],
            peak_flops=peaks[1],
        )
        if html:
            from kprof_trace import reporting

            # Without some of its devices, a job's waits would have no cause.
            explained = Cuts(steps=steps, ranks=ranks).apply(whole) if devices else timeline
            job = reporting.Job(timeline, title, trace.checked_peaks(*peaks), comm or (), pattern)
            write_html(html, job.page(job.explain(explained), report))
    show(report, as_json)


def write_html(path: Path, page: str) -> None:
    from kprof_trace.formats.output_file import write_atomically

    write_atomically(path, [page.encode()])
    tell(f"wrote {path}")


def show(report: Report, as_json: bool) -> None:
    from kprof_trace.report import base

    print(base.as_json(report) if as_json else report)


def drawing_for(output: Path | None, source: Path) -> Callable[[list[Node]], str]:
    from kprof_trace.report import dataflow

    if output is None:
        return dataflow.tree
    formats = {".svg": dataflow.svg, ".dot": dataflow.dot, ".gv": dataflow.dot, ".txt": dataflow.tree}
    if output.suffix not in formats:
        raise TraceError(f"{output}: cannot tell the format from the suffix: use .svg, .dot or .txt")
    shared.check_output(output, [source])
    return formats[output.suffix]


def graph(
    source: Annotated[Path, Argument(metavar="IN", help="A recording with ops=True, or graph events.", readable=False)],
    output: Annotated[Path | None, Option("-o", "--output", metavar="OUT", help="A .svg, .dot or .txt file.")] = None,
    steps: Steps = None,
    range_name: Annotated[str | None, Option("--range", metavar="NAME", help="Keep what ran in this range.")] = None,
    ranks: Ranks = None,
) -> None:
    """Draw which operator or kernel fed which. With no -o, print a text tree."""
    from kprof_trace import trace
    from kprof_trace.analysis import dataflow
    from kprof_trace.formats.output_file import write_atomically

    draw = drawing_for(output, source)
    timeline = trace.as_one([source])
    try:
        nodes = dataflow.build(Cuts(steps=steps, ranks=ranks).apply(timeline), range_name)
        text = draw(nodes)
    except TraceError as error:
        raise TraceError(f"{source}: {error}") from None
    tell_notes(note for note in timeline.notes if note.severity != "info")
    if output is None:
        print(text, end="")
    else:
        write_atomically(output, [text.encode()])
        print(printable(f"wrote {output}: {len(nodes):,} nodes"))
