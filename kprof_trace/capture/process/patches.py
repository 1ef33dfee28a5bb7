"""Replaces attributes of other libraries for a while."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import wrapt

# Replacements that were undone while a later one lay over them, each with what it replaced. They go with that one.
_covered: dict[int, tuple[Any, Any]] = {}


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._made.append((owner, name, vars(owner)[name], value))
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a function with `wrapper(original, *args, **keywords)`. A method comes bound to its object."""

        def call(original: Any, _instance: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            # Someone may have imported or wrapped the replacement meanwhile, so it can outlive `undo`.
            return wrapper(original, *args, **keywords) if self._made else original(*args, **keywords)

        self.set(owner, name, wrapt.FunctionWrapper(vars(owner)[name], call))

    def undo(self) -> None:
        """Put everything back, except where someone else has replaced our replacement."""
        while self._made:
            owner, name, original, value = self._made.pop()
            if vars(owner).get(name) is value:
                while id(original) in _covered:
                    original = _covered.pop(id(original))[1]
                setattr(owner, name, original)
            else:
                _covered[id(value)] = value, original
