"""What commands say on stderr: errors, notes and progress."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from kprof_trace import progress
from kprof_trace.text import printable

if TYPE_CHECKING:
    from kprof_trace.model.notes import Note

_PATIENCE_SECONDS = 0.3


def tell(message: object) -> None:
    print(printable(message), file=sys.stderr)


def complain(error: object) -> None:
    tell(f"kprof: error: {error}")


def tell_notes(notes: Iterable[Note], subject: object = None) -> None:
    for note in notes:
        tell(f"{subject}: {note}" if subject else note)


@contextlib.contextmanager
def progress_bar() -> Iterator[None]:
    """Show a bar on a terminal, once the work has turned out to be long."""
    started, bar = time.monotonic(), None
    tasks: dict[str, Any] = {}

    def listen(task: str, done: int, total: int) -> None:
        nonlocal bar
        if time.monotonic() - started < _PATIENCE_SECONDS:
            return
        bar = bar or stack.enter_context(_new_bar())
        if task not in tasks:
            tasks[task] = bar.add_task(printable(task))
        bar.update(tasks[task], completed=done, total=total or None, visible=done != total)

    with contextlib.ExitStack() as stack:
        if sys.stderr.isatty():
            stack.callback(progress.listener.reset, progress.listener.set(listen))
        yield


def _new_bar() -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    return Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
