"""`record()`, and the handle that it returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Self

from kprof_trace.capture.process.uncompiled import nothing, when_compiled
from kprof_trace.capture.session.options import RecordOptions, checked_sources
from kprof_trace.capture.session.session import Session, StepFinder
from kprof_trace.capture.session.sink import Handover, Sink
from kprof_trace.capture.session.source import Context
from kprof_trace.capture.session.sources import Sources
from kprof_trace.capture.session.window import Keep, Window, checked_keep, checked_window
from kprof_trace.choices import Engine, choose
from kprof_trace.errors import TraceError
from kprof_trace.model.event_types import Event
from kprof_trace.model.number_sets import Numbers
from kprof_trace.trace import StrPath, Trace


def record(
    path: StrPath | None = None,
    *,
    engine: str = "auto",
    shapes: bool | None = None,
    stacks: bool = False,
    modules: bool = False,
    memory: bool = False,
    ops: bool = False,
    threads: bool = False,
    sources: Iterable[str] | str | None = None,
    steps: Numbers | None = None,
    flush_every: int | None = None,
    keep_last: int | str | None = None,
    save_slow: float | None = None,
    mirror: str | None = None,
    live: bool = False,
    only: int | None = None,
    isolate: str | None = None,
    kernel_code: bool = False,
    all_ranks: bool = False,
    give_way: bool = False,
    enabled: bool = True,
) -> Recording:
    """Record a block of code into a trace. docs/recording.md explains the options."""
    if not enabled:
        return Recording(None, None)
    target, chosen = None if path is None else Path(path), checked_sources(sources)
    window = checked_window(steps, flush_every, checked_keep(keep_last, save_slow))
    options = RecordOptions(
        engine=choose(Engine, engine, "engine"),
        shapes=not window.keep if shapes is None else shapes,
        stacks=stacks,
        modules=modules,
        memory=memory,
        ops=ops,
        threads=threads,
        sources=chosen,
        mirror=mirror,
        live=live,
        only=only,
        isolate=isolate,
        kernel_code=kernel_code,
    )
    return Recording(target, partial(new_session, target, options, window, all_ranks=all_ranks, gives_way=give_way))


def new_session(
    path: Path | None,
    options: RecordOptions,
    window: Window,
    *,
    all_ranks: bool = False,
    handover: Handover | None = None,
    step_finder: StepFinder | None = None,
    gives_way: bool = False,
) -> Session:
    """Put a session together. `all_ranks` is a handover too, so give only one of them."""
    if all_ranks:
        from kprof_trace.capture.distributed.gathering import Gathering

        handover = Gathering()
    context = Context(options)
    sink = Sink(context, path, rolling=window.flush_every is not None, handover=handover)
    sources = _flight_sources(context, window.keep, path) if window.keep else Sources(context)
    return Session(window, sources, sink, step_finder, gives_way=gives_way or step_finder is not None)


def _flight_sources(context: Context, keep: Keep, path: Path | None) -> Sources:
    from kprof_trace.capture.flight.source import FlightSource

    options = context.options
    heavy = [name for name in ("mirror", "only", "isolate") if getattr(options, name) is not None]
    heavy += [name for name in ("live", "kernel_code", "stacks", "modules", "memory", "ops") if getattr(options, name)]
    if heavy or options.engine == Engine.KINETO:
        raise TraceError(f"keep_last and save_slow cannot be combined with {heavy[0] if heavy else 'Kineto'}")
    if keep.slow and path is None:
        raise TraceError("save_slow needs a path, to put its files beside")
    flight = FlightSource(context, keep, path)
    return Sources(context, (flight, {"torch": flight.operators}))


class Recording:
    """Use it as a context manager, or call `start` and `stop`. Each start begins a new trace."""

    def __init__(self, path: Path | None, make_session: Callable[[], Session] | None) -> None:
        self._path, self._make_session = path, make_session
        self._session: Session | None = None
        self._trace: Trace | None = None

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
        return self

    @when_compiled(nothing)
    def step(self) -> None:
        """End the current step and begin the next."""
        if self._session:
            self._session.step()

    def add(self, event: Event) -> None:
        """Add an event of the event API. A wrong one raises TraceError at once."""
        if self._session and self._session.is_running:
            if self._session.sources.events is None:
                raise TraceError("keep_last does not keep the events of the event API")
            self._session.sources.events.add(event)

    def stop(self) -> None:
        """Save the trace. A failure is reported on stderr, and never raised into the job."""
        if self._session:
            self._session.stop()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._session:
            self._session.stop(after_exception=kind not in (None, SystemExit))
