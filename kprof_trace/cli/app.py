"""The list of commands."""

from __future__ import annotations

from typing import Annotated

import typer

from kprof_trace.cli.compare import compare
from kprof_trace.cli.convert import convert
from kprof_trace.cli.merge import merge
from kprof_trace.cli.open import open_trace
from kprof_trace.cli.reports import graph, summary
from kprof_trace.cli.run import run

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command(context_settings={"allow_interspersed_args": False})(run)
for command in (convert, merge, summary, compare, graph):
    app.command()(command)
app.command("open")(open_trace)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"kprof_trace {version('kprof_trace')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Exact Perfetto timelines and kernel reports for ML jobs."""
