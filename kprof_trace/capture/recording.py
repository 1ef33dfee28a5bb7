"""`record()`, and the handle that it returns."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import ParamSpec, Self

from kprof_trace.api.trace import StrPath, Trace
from kprof_trace.capture import active
from kprof_trace.capture.collectors.events import EventCollector
from kprof_trace.capture.launch import ranks
from kprof_trace.capture.options import RecordOptions
from kprof_trace.capture.process.uncompiled import nothing, when_compiled
from kprof_trace.capture.session.session import Session
from kprof_trace.capture.sessions import new_session
from kprof_trace.errors import TraceError
from kprof_trace.model.event_types import Event

_Parameters = ParamSpec("_Parameters")


@dataclass
class _Arguments(RecordOptions):
    """The arguments of `record`: the options, and those that only a call has."""

    path: StrPath | None = None
    give_way: bool = field(default=False, kw_only=True)
    enabled: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        if self.enabled:
            super().__post_init__()
            self.path = None if self.path is None else os.fspath(self.path)  # spawned ranks get a pickled copy


def _recorder_taking(arguments: Callable[_Parameters, _Arguments]) -> Callable[_Parameters, Recording]:
    """Make `record`, so that type checkers, `help` and completion all see the dataclass's fields as its parameters."""

    def record(*positional: _Parameters.args, **keywords: _Parameters.kwargs) -> Recording:
        """Record a block of code into a trace. docs/recording.md explains the options."""
        try:
            signature.bind(*positional, **keywords)
        except TypeError as error:  # the dataclass's own error would name the dataclass
            raise TypeError(f"record(): {error}") from None
        given = arguments(*positional, **keywords)
        if not given.enabled or active.on_step:
            return Recording(None, None)
        path = None if given.path is None else Path(given.path)
        return Recording(path, lambda: new_session(path, given, ranks.follow(given), yields=given.give_way))

    signature = inspect.signature(arguments).replace(return_annotation="Recording")
    vars(record)["__signature__"], record.__qualname__ = signature, "record"
    return record


record = _recorder_taking(_Arguments)


class Recording:
    """Use it as a context manager, or call `start` and `stop`. Each start begins a new trace."""

    def __init__(self, path: Path | None, make_session: Callable[[], Session] | None) -> None:
        self._path, self._make_session = path, make_session
        self._session: Session | None = None
        self._trace: Trace | None = None
        self._events: EventCollector | None = None

    @property
    def path(self) -> Path | None:
        """The file that this process writes. In a distributed job it has the rank in its name."""
        return self._session.sink.path if self._session else self._path

    @property
    def trace(self) -> Trace | None:
        """What was recorded, once the recording is over. None before that, and with `enabled=False`."""
        if self._trace is None and self._session and self._session.is_finished:
            self._session.await_save()
            self._trace = Trace(self._session.sink.timeline(), title=self.path.name if self.path else "The recording")
        return self._trace

    @property
    def steps(self) -> int:
        """How many steps have ended."""
        return self._session.steps if self._session else 0

    def start(self) -> Self:
        if self._make_session is not None:
            session = self._make_session()
            session.start()
            self._session, self._trace = session, None
            self._events = session.collectors.context.collectors.get(EventCollector)
        return self

    @when_compiled(nothing)
    def step(self) -> None:
        """End the current step and begin the next."""
        if self._session:
            self._session.step()
        elif active.on_step:
            active.on_step()

    def add(self, event: Event) -> None:
        """Add an event of the event API. A wrong one raises TraceError at once."""
        if self._session and self._session.is_running:
            if self._events is None:
                raise TraceError("keep_last does not keep the events of the event API")
            self._events.add(event)

    def stop(self) -> None:
        """Save the trace. A failure is reported on stderr, and never raised into the job."""
        if self._session:
            self._session.stop()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        if self._session:
            self._session.deaths.note_error(error)
            self._session.stop(after_exception=kind not in (None, SystemExit))
