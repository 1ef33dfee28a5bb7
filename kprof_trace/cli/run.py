"""`kprof run`."""

from __future__ import annotations

import atexit
import dataclasses
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from click import argument, command, option, pass_obj

from kprof_trace.capture.options import Flag, RunOptions
from kprof_trace.capture.process import hidden
from kprof_trace.cli import shared
from kprof_trace.errors import TraceError

if TYPE_CHECKING:
    from kprof_trace.capture.session.session import Session

_Command = Callable[..., None]


def _flag_of(name: str, default: Any, flag: Flag) -> Callable[[_Command], _Command]:
    switch = "--" + name.replace("_", "-")
    if issubclass(flag.type, StrEnum):
        return shared.choice(switch, default=flag.type(default), help=flag.help)
    if flag.metavar is None:
        both = f"{switch}/--no-{switch[2:]}" if default is not False else switch
        return option(both, is_flag=True, default=default, help=flag.help)
    if flag.type is list:
        return option(switch, multiple=True, callback=_split, metavar=flag.metavar, help=flag.help)
    return option(switch, type=flag.type, metavar=flag.metavar, help=flag.help)


def _split(context: object, parameter: object, lists: Sequence[str]) -> list[str] | None:
    return shared.split(lists)


def _with_recording_flags(function: _Command) -> _Command:
    for field in reversed(dataclasses.fields(RunOptions)):
        if field.init:
            function = _flag_of(field.name, field.default, field.metadata["flag"])(function)
    return function


@command(context_settings={"allow_interspersed_args": False})  # what follows a script is the script's
@argument("target", metavar="SCRIPT")
@argument("arguments", nargs=-1, metavar="[ARGS]...")
@option("-m", "module", is_flag=True, help="Run a module, as python -m does.")
@option("-o", "--output", metavar="OUT", help="By default, named after it.")
@_with_recording_flags
@option("--fix", "fixes", multiple=True, metavar="ID,...", help="Apply these fixes of kprof tune.")
@option("--summary", is_flag=True, help="Print the summary at the end.")
@pass_obj
def run(
    programs: list[Callable[[], None]],
    /,
    target: str,
    arguments: Sequence[str],
    module: bool,
    output: str | None,
    summary: bool,
    fixes: Sequence[str],
    **flags: Any,
) -> None:
    """Record a script with no change to it. Options go before the script.

    With -m, SCRIPT is a module.
    """
    _load_everything(summary)
    from kprof_trace.api import outputs
    from kprof_trace.capture.launch import plan, program, ranks
    from kprof_trace.model.timeline import Origin

    options = RunOptions(**flags)
    start = program.prepare(target, module, list(arguments))
    path = shared.in_folder(output, Path(f"{target if module else Path(target).resolve().stem}.pftrace"))
    outputs.check_file(path, [Path(target)], Origin.RECORDING)

    if fixes:
        from kprof_trace.tuning import fixes as registry
        from kprof_trace.tuning.agent.fixing import start_here

        start_here(registry.parse(shared.split(fixes) or (), "--fix"))
    sessions: list[Session] = []
    if summary:
        atexit.register(_print_summary, sessions, os.getpid())  # first, so that it runs after the trace is saved
    if options.children:
        from kprof_trace.capture.launch.children import start_as_parent

        sessions.append(start_as_parent(path, options))
    else:
        sessions.append(plan.start(path, options, ranks.follow(options)))
    # The program runs once the command line parser has returned, so that it cannot catch the program's exits.
    programs.append(partial(_run_program, start, sessions[0], asks_for_help=bool({"-h", "--help"} & {*arguments})))


def _run_program(start: Callable[[], None], session: Session, *, asks_for_help: bool) -> None:
    """A run that ends before its first step, with an error or its help, must not cost the last good trace."""
    try:
        start()
    except BaseException as error:
        session.deaths.note_error(error)
        has_failed = not (isinstance(error, SystemExit) and error.code in (None, 0))
        if not session.steps and (has_failed or asks_for_help):
            session.sink.note_false_start(is_harmless=asks_for_help)
        raise


def _load_everything(with_summary: bool) -> None:
    """Once the program runs, a module of its own could be found in place of one that we need."""
    modules = [
        "capture.launch.ranks",
        "capture.flight.recovery",
        "capture.flight.outside",
        "formats.pftrace.writer",
        "formats.chrome.reader",
        "formats.kineto.dialect",
    ]
    if with_summary:
        modules += ["report.terminal", "report.base", "report.summary_page"]
    with hidden.signals_blocked():  # NumPy starts threads
        for module in modules:
            importlib.import_module(f"kprof_trace.{module}")


def _print_summary(sessions: list[Session], pid: int) -> None:
    from kprof_trace.api.trace import Trace, summarize
    from kprof_trace.capture.process import announce

    try:
        if os.getpid() == pid and sessions and sessions[0].is_finished:
            sink = sessions[0].sink
            if not (sink.finalizer.merges_ranks and sink.rank.number):  # rank 0 speaks for all
                announce.write(sys.stdout, str(summarize(Trace(sink.timeline(), title=str(sink.path)))))
    except (TraceError, OSError, ValueError, AttributeError) as error:  # the program may have closed its output
        announce.show(f"kprof: error: {error}")
