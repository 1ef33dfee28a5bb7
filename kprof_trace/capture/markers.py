"""`annotate`, `mark`, `counter` and `step`: what a job calls, from any thread, recording or not.

This module loads with the package, so it imports next to nothing.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from kprof_trace._native import add_mark, make_range, set_decorator
from kprof_trace.capture import active
from kprof_trace.capture.process.uncompiled import nothing, when_compiled

if TYPE_CHECKING:
    from kprof_trace._native import Range

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _no_range(*args: object, **keywords: object) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()  # the one context that Dynamo can resume after another graph break


@when_compiled(_no_range)
def annotate(name: str, *, stream: Any = None, **args: Any) -> Range | _StreamRange:
    """Name a range of time, as a context manager or a decorator. Keywords become its arguments.

    With a CUDA `stream`, the range is also timed on that stream.
    """
    if stream is None:
        return make_range(name, args)
    return _StreamRange(name, args, stream)


class _StreamRange:
    def __init__(self, name: str, args: dict[str, Any], stream: Any) -> None:
        self._name, self._args, self._stream = name, args, stream
        self._on_host = make_range(name, args)
        self._endings: list[Callable[[], None] | None] = []

    def __enter__(self) -> _StreamRange:
        self._on_host.__enter__()
        session = active.session
        self._endings.append(session.begin_stream_range(self._name, self._args, self._stream) if session else None)
        return self

    def __exit__(self, *exception: object) -> None:
        if end := self._endings.pop():
            end()
        self._on_host.__exit__(*exception)

    def __call__(self, function: _Function) -> _Function:
        return cast(_Function, _decorate(self._name, {**self._args, "stream": self._stream}, function))


@when_compiled(nothing)
def mark(name: str, **args: Any) -> None:
    """Mark an instant on the calling thread."""
    if active.session is not None:
        add_mark(name, args)


@when_compiled(nothing)
def counter(name: str, value: Any) -> None:
    """Add a sample to a counter. Passing a GPU tensor waits for its value, but only while recording."""
    if (session := active.session) is not None:
        session.add_sample(name, value)


@when_compiled(nothing)
def step() -> None:
    """End the current step and begin the next."""
    if (session := active.session) is not None:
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
