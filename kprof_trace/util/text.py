"""Formats numbers and users' text for people, and parses times."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from kprof_trace.errors import TraceError

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
DETAIL_SEPARATOR = ", "  # in a short name, before each detail that tells its kernel from a like one
_UNITS = {"ns": 1, "us": 10**3, "μs": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}


def printable(text: object) -> str:
    """Escape control characters, so that a name cannot drive the terminal."""
    text = str(text)
    return text if text.isprintable() else _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def valid_unicode(text: str) -> str:
    """Escape lone surrogates, which UTF-8 cannot encode."""
    return text.encode(errors="backslashreplace").decode()


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def abridged(text: str, width: int) -> str:
    """Cut the middle out of a name, because names tend to differ at their ends. A kernel's details go last of all."""
    if len(text) <= width or width < 3:
        return clipped(text, width)
    details = len(text) - len(text.partition(DETAIL_SEPARATOR)[0])
    tail = width - width * 3 // 5 - 1
    if tail < details < width * 2 // 3:
        tail = details
    return f"{text[: width - tail - 1]}…{text[len(text) - tail :]}"


def abridged_apart(texts: Iterable[str], width: int) -> dict[str, str]:
    """Abridge the names in a column. Those that would look the same show where they differ instead."""
    cut = {text: abridged(text, width) for text in texts}
    head = width // 4
    room = width - head - 1
    for _ in range(3):  # the piece that tells a name from some others may be the same in the rest
        alike = defaultdict(list)
        for text, shown in cut.items():
            alike[shown].append(text)
        for group in alike.values():
            if len(group) > 1:
                differs = sum(1 for _ in takewhile(lambda letters: len(set(letters)) == 1, zip(*group, strict=False)))
                for text in group:
                    start = min(differs - room // 3, len(text) - room)
                    piece = f"{text[:head]}…{text[start:]}" if start > head else text
                    cut[text] = clipped(piece, width)
    return cut


def digits(value: float) -> str:
    """Format a number with three significant digits, or with all those before the point if there are more."""
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}" if abs(value) >= 1e-3 or not value else f"{value:.0e}"


def milliseconds(nanoseconds: float) -> str:
    return digits(nanoseconds / 1e6)


def giga(value: float) -> str:
    return digits(value / 1e9)


def percent(share: float) -> str:
    return f"{100 * share:.1f}%"


count = "{:,}".format


def duration(nanoseconds: float) -> str:
    for unit, scale in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        if abs(nanoseconds) >= scale:
            return f"{digits(nanoseconds / scale)} {unit}"
    return f"{nanoseconds:.0f} ns"


def nanoseconds(text: str, option: str, default_unit: str | None = None) -> int:
    from decimal import Decimal

    folded = text.casefold()  # which also makes the micro sign a Greek mu
    match = re.fullmatch(rf"\s*([-+]?(?:\d{{1,20}}\.?\d*|\.\d+))\s*({'|'.join(_UNITS)})?\s*", folded)
    unit = match and (match[2] or default_unit or (None if Decimal(match[1]) else "ns"))
    if not match or not unit:
        raise TraceError(f"{option}: {text!r} is not a time with a unit, such as 250us, 10ms or 1.5s")
    return round(Decimal(match[1]) * _UNITS[unit])


def size(byte_count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(byte_count) >= scale:
            return f"{digits(byte_count / scale)} {unit}"
    return f"{byte_count:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith(('ch', 'ss')) else 's'}"


def listing(items: Iterable[object], limit: int = 8, separator: str = ", ") -> str:
    texts = [clipped(str(item), 80) for item in items]
    more = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return separator.join(texts[:limit]) + more if texts else "none"


def name_listing(names: Sequence[str], limit: int) -> str:
    """List kernels' short names, with semicolons if they have commas of their own."""
    separator = "; " if any(DETAIL_SEPARATOR in name for name in names) else ", "
    return listing((abridged(name, 80) for name in names), limit, separator)


def natural_order(text: str) -> list[tuple[int, str]]:
    """Return a sort key that puts "GPU 2" before "GPU 10"."""
    pieces = re.split(r"([0-9]{1,30})", text)
    return [(int(piece), "") if index % 2 else (0, piece) for index, piece in enumerate(pieces)]


def compile_filter(pattern: str | None) -> re.Pattern[str]:
    try:
        return re.compile(pattern or "")
    except re.error as error:
        raise TraceError(f"the filter {pattern!r} is no regular expression: {error}") from None
