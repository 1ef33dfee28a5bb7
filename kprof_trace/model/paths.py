"""Paths in a tree of modules or ranges, each encoded as one string."""

from __future__ import annotations

import re

_SEPARATOR = "\x1f"
MAX_DEPTH = 64  # what lies deeper counts as part of its ancestor at this depth

Path = tuple[str, ...]


def below(parent: str, name: str) -> str:
    name = name.replace(_SEPARATOR, " ") or "(unnamed)"
    return f"{parent}{_SEPARATOR}{name}" if parent else name


def joined(outer: str, inner: str) -> str:
    return _SEPARATOR.join(filter(None, (outer, inner)))


def relative(path: str, ancestor: str) -> str:
    """Return what lies below an ancestor on a path."""
    return "" if path == ancestor else path.removeprefix(ancestor + _SEPARATOR)


def split(path: str) -> Path:
    return tuple(path.split(_SEPARATOR)) if path else ()


def last(path: str) -> str:
    return path.rpartition(_SEPARATOR)[2]


def parent(path: str) -> str:
    return path.rpartition(_SEPARATOR)[0]


def with_ancestors(path: str) -> list[str]:
    """Return the path, followed by each of its ancestors."""
    found = []
    while path:
        found.append(path)
        path = parent(path)
    return found


def display(path: str) -> str:
    return path.replace(_SEPARATOR, " / ")


def matches(pattern: re.Pattern[str], path: str) -> bool:
    """Return whether any name on the path matches the pattern."""
    return any(map(pattern.search, path.split(_SEPARATOR)))
