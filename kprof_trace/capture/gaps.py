"""Keeps the times in which the job's own profiler had the GPU's records, until the journal takes them."""

from __future__ import annotations

from kprof_trace._native import raw_clock_ns


class Gaps:
    def __init__(self) -> None:
        self._ended: list[tuple[int, int]] = []
        self._since: int | None = None

    def begin(self) -> None:
        self._since = self._since or raw_clock_ns()

    def end(self) -> None:
        since, self._since = self._since, None
        if since:
            self._ended.append((since, raw_clock_ns()))

    def take(self, since: int, until: int) -> list[tuple[int, int]]:
        """Return those of a part, clipped to it. One that is still open goes on in the next."""
        found, self._ended = [*self._ended, (self._since or until, until)], []
        return [(max(start, since), end) for start, end in found if end > max(start, since)]
