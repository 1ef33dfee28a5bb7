"""`kprof schema`."""

from __future__ import annotations

import json

from click import Choice, argument, command

from kprof_trace.report.schema import RESULTS, of_command


@command()
@argument("name", type=Choice(list(RESULTS)), metavar="COMMAND")
def schema(name: str) -> None:
    """Print the JSON Schema of a command's --json."""
    print(json.dumps(of_command(name), indent=2))
