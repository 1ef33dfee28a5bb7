"""`kprof open`."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kprof_trace.cli.console import progress_bar, tell, tell_notes
from kprof_trace.cli.cuts import Cuts, Ranks, Steps


def open_trace(
    source: Annotated[Path, Argument(metavar="TRACE", help="A trace, or a folder of ranks.", readable=False)],
    ui: Annotated[str | None, Option(metavar="URL", help="A self-hosted Perfetto UI.")] = None,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the link.")] = False,
    explain: Annotated[bool, Option("--explain", help="Draw the critical path, idle gaps and findings too.")] = False,
    steps: Steps = None,
    ranks: Ranks = None,
) -> None:
    """Open a trace in ui.perfetto.dev. It stays on your machine."""
    from kprof_trace import trace, viewer
    from kprof_trace.formats import folders
    from kprof_trace.report.browser_fit import advice

    with progress_bar():
        timeline = Cuts(steps=steps, ranks=ranks).apply(trace.as_one(source))
        if explain:
            from kprof_trace import explaining
            from kprof_trace.analysis.explain.piece import ExplainOptions

            timeline = explaining.Explained(timeline, source.name, ExplainOptions()).drawn()
        server = viewer.TraceServer(timeline, folders.converted_name(source.resolve()).name, ui or viewer.PUBLIC_UI)
    tell_notes(note for note in timeline.notes if note.severity != "info")
    if too_big := advice(timeline, server.written.slices):
        tell(too_big)
    with contextlib.closing(server), contextlib.suppress(KeyboardInterrupt):
        server.serve(not no_browser)
