"""The list of commands."""

from __future__ import annotations

import importlib
from typing import Annotated

import typer

# Each command, and its module and function.
COMMANDS = {
    "run": ("run", "run"),
    "convert": ("convert", "convert"),
    "merge": ("merge", "merge"),
    "summary": ("reports", "summary"),
    "explain": ("explain", "explain"),
    "compare": ("compare", "compare"),
    "export": ("export", "export"),
    "graph": ("reports", "graph"),
    "kernel": ("kernel", "kernel"),
    "open": ("open", "open_trace"),
    "dump": ("flight", "dump"),
    "recover": ("flight", "recover"),
    "doctor": ("doctor", "doctor"),
}


def build(wanted: str | None = None) -> typer.Typer:
    """If a command is wanted, only that one is loaded: typer takes its time over each flag of each command."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_options)
    for name in [wanted] if wanted in COMMANDS else COMMANDS:
        module, function = COMMANDS[name]
        settings = {"allow_interspersed_args": name != "run"}  # what follows a script is the script's
        app.command(name, context_settings=settings)(
            getattr(importlib.import_module(f"{__package__}.{module}"), function)
        )
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"kprof_trace {version('kprof_trace')}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Exact Perfetto timelines and kernel reports for ML jobs."""
