"""The list of commands."""

from __future__ import annotations

import difflib
import importlib
import sys
from typing import Any

import click

# Each module, and the commands in it, in the order of `kprof --help`.
_MODULES = {
    "tuning": ["tune", "bench"],
    "run": ["run"],
    "files": ["convert", "merge"],
    "reports": ["summary", "explain", "compare"],
    "inspect": ["export", "graph", "kernel", "open"],
    "flight": ["dump", "recover"],
    "doctor": ["doctor"],
    "schema": ["schema"],
}
COMMANDS = {name: f"{__package__}.{module}" for module, names in _MODULES.items() for name in names}


class _Commands(click.Group):
    """Imports only the module of the command that is wanted."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            similar = difflib.get_close_matches(cmd_name, COMMANDS, 1)
            ctx.fail(f"No such command {cmd_name!r}." + "".join(f" Did you mean {name!r}?" for name in similar))
        command: click.Command = getattr(importlib.import_module(COMMANDS[cmd_name]), cmd_name)
        command.short_help = (command.help or "").partition("\n")[0]  # or click would truncate it
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(130)  # click would exit 1, which means that a gate failed


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="kprof_trace", message="kprof_trace %(version)s", help="Show the version.")
def kprof() -> None:
    """Finds out why an ML job is slow, and writes exact Perfetto timelines."""
