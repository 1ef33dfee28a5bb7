"""Keeps torch.compile away from our own code, without importing torch."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def when_compiled(stand_in: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Make torch.compile trace a stand-in for a function. Dynamo looks for this attribute."""

    def attach(function: _Function) -> _Function:
        function._torchdynamo_inline = stand_in  # type: ignore[attr-defined]
        return function

    return attach


def nothing(*args: object, **keywords: object) -> None:
    pass


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """A flush or a signal can come while a compiled function runs, and Dynamo would then compile our NumPy code."""
    hook = getattr(sys.modules.get("torch._dynamo.eval_frame"), "set_eval_frame", None)
    previous = hook(None) if hook else None
    try:
        yield
    finally:
        if hook:
            hook(previous)
