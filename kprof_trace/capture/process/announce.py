"""What a recording says on stderr."""

from __future__ import annotations

import contextlib
import sys

from kprof_trace.capture.process import handlers
from kprof_trace.text import printable


def say(message: str) -> None:
    show(f"kprof_trace: {message}")


def show(line: str) -> None:
    with handlers.deferred(), contextlib.suppress(Exception):  # a closed or full stderr must not break the job
        sys.stderr.write(f"{printable(line)}\n")
        sys.stderr.flush()
