"""`kprof run`."""

from __future__ import annotations

import atexit
import importlib
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from kprof_trace.capture.process import hidden
from kprof_trace.choices import Engine
from kprof_trace.cli import shared
from kprof_trace.cli.console import complain
from kprof_trace.errors import TraceError
from kprof_trace.text import nanoseconds

if TYPE_CHECKING:
    from kprof_trace.capture.session.session import Session


def run(
    context: Context,
    target: Annotated[str, Argument(metavar="SCRIPT", help="The script, or with -m the module.")],
    arguments: Annotated[list[str] | None, Argument(metavar="ARGS...", help="Its arguments.")] = None,
    module: Annotated[bool, Option("-m", help="Run a module, as python -m does.")] = False,
    output: Annotated[str | None, Option("-o", "--output", metavar="OUT", help="By default, named after it.")] = None,
    steps: Annotated[str | None, Option(metavar="A:B", help="Record only these steps; B is excluded.")] = None,
    step_on: Annotated[str | None, Option(metavar="NAME", help="End a step after this function or range.")] = None,
    flush_every: Annotated[int | None, Option(metavar="N", help="Append to the file every N steps.")] = None,
    keep_last: Annotated[str | None, Option(metavar="N|TIME", help="Keep only the last N steps, or as in 30s.")] = None,
    save_slow: Annotated[float | None, Option(metavar="FACTOR", help="Save steps this much over the median.")] = None,
    delay: Annotated[str | None, Option(metavar="SECONDS", help="Start this long after the launch.")] = None,
    duration: Annotated[str | None, Option(metavar="SECONDS", help="Save after this long; the job goes on.")] = None,
    children: Annotated[bool, Option("--children", help="Record worker processes too, and merge them.")] = False,
    all_ranks: Annotated[bool, Option("--all-ranks", help="Measure the ranks' clocks, and merge on rank 0.")] = False,
    engine: Annotated[Engine, Option(case_sensitive=False, help="What records torch's operators.")] = Engine.AUTO,
    shapes: Annotated[bool | None, Option(help="Record operators' input shapes: on, unless --keep-last.")] = None,
    stacks: Annotated[bool, Option("--stacks", help="Record Python frames and lines.")] = False,
    modules: Annotated[bool, Option("--modules", help="Record each module's calls, by its path.")] = False,
    memory: Annotated[bool, Option("--memory", help="Record allocations.")] = False,
    ops: Annotated[bool, Option("--ops", help="Log every operator's inputs and outputs.")] = False,
    mirror: Annotated[
        str | None, Option(metavar="tinygrad", help="Run each operator again there, and compare.")
    ] = None,
    live: Annotated[bool, Option("--live", help="Print each operator as it runs.")] = False,
    only: Annotated[int | None, Option(metavar="N", help="Record and mirror only the operator of this number.")] = None,
    isolate: Annotated[
        str | None, Option(metavar="REGEX", help="Time these compiled kernels alone, at the end.")
    ] = None,
    kernel_code: Annotated[bool, Option("--kernel-code", help="Keep compiled kernels' source and IR.")] = False,
    threads: Annotated[bool, Option("--threads", help="Record operators on all threads.")] = False,
    sources: Annotated[list[str] | None, Option(metavar="LIST", help="Only these: torch,tinygrad,cuda.")] = None,
    summary: Annotated[bool, Option("--summary", help="Print the summary at the end.")] = False,
) -> None:
    """Record a script with no change to it. Options go before the script."""
    _load_everything(summary)
    from kprof_trace.capture.launch import program
    from kprof_trace.capture.launch.plan import Plan
    from kprof_trace.capture.session.options import RecordOptions, checked_sources
    from kprof_trace.capture.session.window import checked_keep, checked_window

    timed = delay is not None or duration is not None
    keep = checked_keep(keep_last, save_slow)
    if timed and (steps or keep):
        raise TraceError(
            f"choose the window either by {'--steps' if steps else '--keep-last'} or by --delay and --duration"
        )
    if keep and children:
        raise TraceError("--keep-last cannot be combined with --children: put kprof run inside the launcher")
    if all_ranks and children:
        raise TraceError("--children merges the processes of one host, and cannot be combined with --all-ranks")
    start = program.prepare(target, module, arguments or [])
    path = shared.in_folder(output, Path(f"{target if module else Path(target).resolve().stem}.pftrace"))
    shared.check_output(path, [Path(target)])
    options = RecordOptions(
        engine=engine,
        shapes=not keep if shapes is None else shapes,
        stacks=stacks,
        modules=modules,
        memory=memory,
        ops=ops,
        mirror=mirror and mirror.lower(),
        live=live,
        only=only,
        isolate=isolate,
        kernel_code=kernel_code,
        threads=threads or timed,  # a timer's thread can start and stop only a profiler of all threads
        sources=checked_sources(shared.split(sources)),
    )
    window = checked_window(steps, flush_every, keep)
    if timed:
        opens_at = time.monotonic() + _seconds(delay or "0", "--delay")
        closes_at = opens_at + _seconds(duration, "--duration") if duration else None
        window = replace(window, opens_at=opens_at, closes_at=closes_at)
    plan = Plan(options=options, window=window, step_on=step_on, all_ranks=all_ranks)

    sessions: list[Session] = []
    if summary:
        atexit.register(_print_summary, sessions, os.getpid())  # first, so that it runs after the trace is saved
    if children:
        from kprof_trace.capture.launch.children import start_as_parent

        sessions.append(start_as_parent(path, plan))
    else:
        sessions.append(plan.start(path))
    # The program runs once the command line parser has returned, so that it cannot catch the program's exits.
    context.obj.append(start)


def _load_everything(with_summary: bool) -> None:
    """Once the program runs, a module of its own could be found in place of one that we need."""
    modules = ["capture.launch.plan", "formats.pftrace.writer", "formats.chrome.reader", "formats.kineto.dialect"]
    with hidden.signals_blocked():  # NumPy starts threads
        for module in modules + ["report.terminal", "report.base", "report.summary_page"] * with_summary:
            importlib.import_module(f"kprof_trace.{module}")


def _seconds(text: str, option: str) -> float:
    seconds = nanoseconds(text, option, "s") / 1e9
    if not 0 <= seconds < 10**9:
        raise TraceError(f"{option}: {text} is out of range")
    return seconds


def _print_summary(sessions: list[Session], pid: int) -> None:
    from kprof_trace.trace import Trace, summarize

    try:
        if os.getpid() == pid and sessions and sessions[0].is_finished:
            sink = sessions[0].sink
            if not (sink.handover.merges_ranks and sink.rank.number):  # rank 0 speaks for all
                print(summarize(Trace(sink.timeline(), title=str(sink.path))), flush=True)
    except (TraceError, OSError, ValueError) as error:  # the program may have closed its output
        complain(error)
