"""`annotate`, `mark`, `counter` and `step`: what a job calls, from any thread, recording or not.

While torch makes a graph of the job's code, they leave no trace in that graph. This module loads with the
package, so it imports next to nothing.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from kprof_trace._native import add_mark, make_range, set_decorator
from kprof_trace.capture import active
from kprof_trace.capture.process import worker_log
from kprof_trace.capture.process.tracing import is_tracing
from kprof_trace.capture.process.uncompiled import nothing, when_compiled

if TYPE_CHECKING:
    from kprof_trace._native import Range

_Function = TypeVar("_Function", bound=Callable[..., Any])
_REQUIRED: Any = object()


def _no_range(*args: object, **keywords: object) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()  # the one context that Dynamo can resume after another graph break


@when_compiled(_no_range)
def annotate(name: str = _REQUIRED, /, *, stream: Any = None, **args: Any) -> Range | _RangeWithEnding:
    """Name a range of time, as a context manager or a decorator. Keywords become its arguments.

    With a CUDA `stream`, the range is also timed on that stream.
    """
    if name is _REQUIRED:
        name = _name_among(args)
    if active.session is None:
        if stream is None and not (worker_log.is_child and worker_log.identity() is not None):
            return make_range(name, args)
    elif stream is None and not (args and is_tracing()):  # only reading an argument could touch a graph
        return make_range(name, args)
    return _RangeWithEnding(name, args, stream)


def _name_among(args: dict[str, Any]) -> Any:
    """The name may be given by keyword. Given by position, it leaves that keyword free for an argument."""
    if "name" not in args:
        raise TypeError("a name is needed, as the first argument")
    return args.pop("name")


class _RangeWithEnding:
    """A range that is also timed on a stream, sent to the process that this one works for, or only traced."""

    def __init__(self, name: str, args: dict[str, Any], stream: Any) -> None:
        self._name, self._args, self._stream = name, args, stream
        self._on_host = make_range(name, args)
        self._entries: list[tuple[bool, Callable[[], None] | None]] = []  # whether each is timed, and its ending

    def __enter__(self) -> _RangeWithEnding:
        is_timed, end = not is_tracing(), None
        if is_timed:
            self._on_host.__enter__()
            if (session := active.session) is None:
                end = worker_log.begin_range(self._name, self._args) if worker_log.is_child else None
            elif self._stream is not None:
                end = session.collectors.begin_stream_range(self._name, self._args, self._stream)
        self._entries.append((is_timed, end))
        return self

    def __exit__(self, *exception: object) -> None:
        is_timed, end = self._entries.pop()
        if end:
            end()
        if is_timed:
            self._on_host.__exit__(*exception)

    def __call__(self, function: _Function) -> _Function:
        return cast(_Function, _decorate(self._name, {**self._args, "stream": self._stream}, function))


@when_compiled(nothing)
def mark(name: str = _REQUIRED, /, **args: Any) -> None:
    """Mark an instant on the calling thread."""
    if name is _REQUIRED:
        name = _name_among(args)
    if active.session is not None:
        if not is_tracing():
            add_mark(name, args)
    elif worker_log.is_child and not is_tracing():
        worker_log.write("mark", name, None, args)


@when_compiled(nothing)
def counter(name: str, value: Any) -> None:
    """Add a sample to a counter. Passing a GPU tensor waits for its value, but only while recording."""
    if (session := active.session) is not None:
        if _is_real(value):
            session.collectors.add_sample(name, value)
    elif worker_log.is_child and _is_real(value):
        worker_log.write("counter", name, None, {"value": value})


def _is_real(value: object) -> bool:
    """A fake tensor stays fake outside its mode."""
    return not is_tracing() and type(value).__name__ != "FakeTensor"


@when_compiled(nothing)
def step() -> None:
    """End the current step and begin the next."""
    if active.on_step is not None:
        if not is_tracing():
            active.on_step()
    elif (session := active.session) is not None and not is_tracing():
        session.step()


def _decorate(name: Any, args: dict[str, Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that its run is a range. A coroutine's or generator's run is not its creation."""
    import inspect

    if isinstance(function, classmethod | staticmethod):
        return type(function)(_decorate(name, args, function.__func__))

    def call(*positional: Any, **keywords: Any) -> Any:
        with annotate(name, **args):
            return function(*positional, **keywords)

    def generate(*positional: Any, **keywords: Any) -> Any:
        with annotate(name, **args):
            return (yield from function(*positional, **keywords))

    async def run(*positional: Any, **keywords: Any) -> Any:
        with annotate(name, **args):
            return await function(*positional, **keywords)

    async def stream(*positional: Any, **keywords: Any) -> Any:
        with annotate(name, **args):
            async with contextlib.aclosing(function(*positional, **keywords)) as items:
                advance = items.asend(None)
                while True:
                    try:
                        item = await advance
                    except StopAsyncIteration:
                        return
                    try:
                        advance = items.asend((yield item))
                    except Exception as error:
                        advance = items.athrow(error)

    tests = (inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction)
    wrapper = next(
        (wrapper for test, wrapper in zip(tests, (run, stream, generate), strict=True) if test(function)), call
    )
    functools.update_wrapper(wrapper, function)
    vars(wrapper).pop("_torchdynamo_inline", None)
    return wrapper


def _call_decorator(name: Any, args: dict[str, Any], function: Any) -> Any:
    if callable(name):  # a bare @annotate took the function for the name
        raise TypeError(f'annotate needs a name: write @annotate("{getattr(name, "__name__", "name")}")')
    return _decorate(name, args, function)


set_decorator(_call_decorator)
