"""The commands for a closer look at a trace: `kprof export`, `kprof graph`, `kprof kernel` and `kprof open`."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from click import UsageError, argument, command, option

from kprof_trace.api.inputs import Filters, Inputs
from kprof_trace.cli import shared
from kprof_trace.cli.console import progress_bar, tell, tell_warnings
from kprof_trace.cli.filters import with_filters
from kprof_trace.errors import TraceError
from kprof_trace.util.choices import TableFormat
from kprof_trace.util.text import counted, printable, size


@command()
@shared.INPUTS
@option("-o", "--output", "folder", type=Path, required=True, metavar="FOLDER", help="It gets one file for each table.")
@shared.choice("--format", default=TableFormat.PARQUET, help="Parquet keeps types and nulls best.")
@option("--tables", multiple=True, metavar="LIST", help="Write only these tables: kernels,steps.")
@with_filters("steps", "ranks", "devices")
def export(inputs: Sequence[Path], filters: Filters, folder: Path, format: str, tables: Sequence[str]) -> None:
    """Write every table as Parquet or CSV, for pandas, Polars and DuckDB.

    Each IN is a trace, or a folder of traces.
    """
    if importlib.util.find_spec("pyarrow") is None:
        raise TraceError("export needs PyArrow: install kprof_trace with its export extra")
    from kprof_trace.api import exporting

    with progress_bar():
        written, notes = exporting.run(Inputs.of(inputs, filters), folder, format, shared.split(tables))
    tell_warnings(notes)
    for path, rows in written.items():
        print(printable(f"wrote {path}: {counted(rows, 'row')}, {size(path.stat().st_size)}"))


@command()
@argument("source", type=Path, metavar="IN")
@option("-o", "--output", type=Path, metavar="OUT", help="A .svg, .dot or .txt file.")
@option("--range", "range_name", metavar="NAME", help="Keep what ran in this range.")
@with_filters("steps", "ranks")
def graph(source: Path, output: Path | None, range_name: str | None, filters: Filters) -> None:
    """Draw which operator or kernel fed which. With no -o, print a text tree.

    IN is a recording with ops=True, or has graph events.
    """
    from kprof_trace.api import inspecting

    text, nodes, notes = inspecting.graph(Inputs.of([source], filters), range_name, output)
    tell_warnings(notes)
    if output:
        print(printable(f"wrote {output}: {nodes:,} nodes"))
    else:
        print(text, end="")


@command()
@argument("source", type=Path, metavar="TRACE")
@argument("name")
@option("-o", "--output", type=Path, metavar="OUT", help="Draw its IR: .svg, .dot or .txt.")
@shared.JSON
def kernel(source: Path, name: str, output: Path | None, as_json: bool) -> None:
    """Show one kernel: its calls and rates, its source, what was fused into it, and its IR.

    NAME is the kernel's name, or a part of it.
    """
    from kprof_trace.api import inspecting

    with progress_bar():
        report, drawn = inspecting.kernel(Inputs.of([source]), name, output)
    if output:
        tell(f"wrote {output}: {drawn}")
    shared.show(report, as_json)


@command()
@argument("source", type=Path, metavar="TRACE")
@option("--ui", metavar="URL", help="A self-hosted Perfetto UI.")
@option("--no-browser", is_flag=True, help="Only print the link.")
@option("--explain", is_flag=True, help="Draw the critical path, idle gaps and findings too.")
@option("--at-step", "step", type=int, metavar="N", help="Zoom to this step.")
@option("--at-finding", "finding", metavar="N", help="Explain, and zoom to the finding with this number or id.")
@with_filters("steps", "ranks")
def open(source: Path, filters: Filters, ui: str | None, no_browser: bool, **view: Any) -> None:
    """Open a trace in ui.perfetto.dev. It stays on your machine.

    TRACE may be a folder of ranks.
    """
    if view["step"] is not None and view["finding"] is not None:
        raise UsageError("--at-step and --at-finding each say where to zoom, so give only one")

    from kprof_trace.api import viewing
    from kprof_trace.report import browser_fit

    with progress_bar():
        server, timeline = viewing.run(Inputs.of([source], filters), ui, **view)
    tell_warnings(timeline.notes)
    if too_big := browser_fit.advice(timeline, server.written.slices):
        tell(too_big)
    with contextlib.closing(server), contextlib.suppress(KeyboardInterrupt):
        server.serve(not no_browser)
