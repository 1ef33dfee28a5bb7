"""The changes to the user's files that do what a fix did, and how they are shown."""

from __future__ import annotations

import difflib
import os
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple


class Edit(NamedTuple):
    """Puts `text` in the place of some bytes of a file. With no path, it is only the code to write."""

    text: str
    path: str = ""
    start: int = 0
    end: int = 0


class Snippet(NamedTuple):
    place: str  # such as "train.py:12", or "" if it is unknown
    code: str
    is_new: bool = False  # it goes before that line, and does not replace it


def snippets(edits: Iterable[Edit]) -> Iterator[Snippet]:
    """Yield the lines to write, with the edits that touch the same ones together."""
    for path, own in _by_path(edits).items():
        if not path:
            yield from (Snippet("", edit.text) for edit in own)
            continue
        source, name = Path(path).read_bytes(), _shown(path)
        groups: list[list[Edit]] = []
        for edit in own:
            if groups and source.count(b"\n", groups[-1][-1].end, edit.start) == 0 and not _is_line(groups[-1][-1]):
                groups[-1].append(edit)
            else:
                groups.append([edit])
        for group in groups:
            first = source.rfind(b"\n", 0, group[0].start) + 1
            last = first if _is_line(group[0]) else (source + b"\n").index(b"\n", group[-1].end)
            code = textwrap.dedent(_applied(source, group, first, last).decode(errors="replace").replace("\r", ""))
            yield Snippet(f"{name}:{len(source[:first].splitlines()) + 1}", code.rstrip(), _is_line(group[0]))


def patch(edits: Iterable[Edit]) -> bytes:
    """Return a unified diff for `patch -p0`, with the edits that have a place."""
    lines: list[bytes] = []
    for path, own in _by_path(edit for edit in edits if edit.path).items():
        source, name = Path(path).read_bytes(), os.fsencode(_shown(path))
        sides = source.splitlines(keepends=True), _applied(source, own, 0, len(source)).splitlines(keepends=True)
        lines += difflib.diff_bytes(difflib.unified_diff, *sides, name + b"\t", name + b"\t")
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _is_line(edit: Edit) -> bool:
    return edit.start == edit.end and edit.text.endswith("\n")


def _shown(path: str) -> str:
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path


def _by_path(edits: Iterable[Edit]) -> dict[str, list[Edit]]:
    grouped: dict[str, list[Edit]] = {}
    for edit in sorted(dict.fromkeys(edits), key=lambda edit: (edit.start, edit.end)):
        grouped.setdefault(edit.path, []).append(edit)
    return grouped


def _applied(source: bytes, edits: list[Edit], first: int, last: int) -> bytes:
    pieces = []
    for edit in edits:
        pieces += [source[first : edit.start], edit.text.encode()]
        first = max(first, edit.end)
    return b"".join([*pieces, source[first:last]])
