"""Replaces attributes of other libraries for a while."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._made.append((owner, name, vars(owner)[name], value))
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a function or method with `wrapper(original, *args, **keywords)`."""
        stored = vars(owner)[name]
        original = stored.__func__ if isinstance(stored, classmethod | staticmethod) else stored

        @functools.wraps(original)
        def patched(*args: Any, **keywords: Any) -> Any:
            # Someone may have imported or wrapped this meanwhile, so it can outlive `undo`.
            return wrapper(original, *args, **keywords) if self._made else original(*args, **keywords)

        self.set(owner, name, patched if stored is original else type(stored)(patched))

    def undo(self) -> None:
        """Put everything back, except where someone else has replaced our replacement."""
        while self._made:
            owner, name, original, value = self._made.pop()
            if vars(owner).get(name) is value:
                setattr(owner, name, original)
