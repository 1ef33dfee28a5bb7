"""Keeps torch.compile away from our own code."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator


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
