"""`kprof doctor`."""

from __future__ import annotations

import dataclasses
import json
import sys

from click import command

from kprof_trace.cli import shared
from kprof_trace.util.text import printable


@command()
@shared.JSON
def doctor(as_json: bool) -> None:
    """Check that recording works here, on each runtime and device."""
    from kprof_trace.doctor.examination import examine

    found = examine()
    if as_json:
        print(json.dumps(dataclasses.asdict(found), indent=2))
    else:
        print(printable(", ".join(f"{name} {version}" for name, version in found.versions.items() if version)))
        for check in found.checks:
            print(f"{check.status.upper() if check.status == 'failed' else check.status:<8} {check.job}: {check.name}")
            result = check.result and f"{check.result[0].upper()}{check.result[1:]}."
            for line in filter(None, (result, check.cause and f"Cause: {check.cause}.", check.remedy)):
                print(f"{'':<8}   {printable(line)}")
        print("All that could be checked works." if found.passed else "Recording will not work fully here.")
    if not found.passed:
        sys.exit(1)
