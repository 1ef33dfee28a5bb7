"""The `kprof` command. Commands import what they need when they run, so that starting is quick."""

from __future__ import annotations

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable

from kprof_trace import _native
from kprof_trace.errors import TraceError
from kprof_trace.util import parallel


def main() -> None:
    """Turn the failures that we expect into a message and an exit status."""
    command = sys.argv[1] if len(sys.argv) > 1 else None
    if command != "run":
        _tune_process(starts_jobs=command in ("tune", "bench"))
    from kprof_trace.cli import app, console

    programs: list[Callable[[], None]] = []
    try:
        with console.guarded_streams():
            app.kprof(prog_name="kprof", obj=programs)
    except TraceError as error:
        with console.guarded_streams():
            console.complain(error)
        sys.exit(2)
    except SystemExit:
        if not programs:
            raise
    programs[0]()


def _tune_process(starts_jobs: bool) -> None:
    """Tune the process for a short command. `run` skips this, because the user's program would notice."""
    # We multiply no matrices, and OpenBLAS's idle threads would cost more than a small conversion.
    if not starts_jobs:  # which would inherit this
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Nearly all our objects are modules, so looking for garbage among them, often or at exit, is wasted.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    _native.keep_freed_memory()
    parallel.may_fork = True
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))  # so that temporary files are removed
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # a terminal may have no µ
