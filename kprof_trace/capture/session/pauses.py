"""The stretches in which we held the job, to mirror, print or copy. They are cut out of its timeline."""

from __future__ import annotations

from array import array
from collections.abc import Callable

import numpy as np

from kprof_trace.model import intervals
from kprof_trace.model.columns import Times


class Pauses:
    def __init__(self) -> None:
        self._bounds = array("q")

    def add(self, start: int, end: int) -> None:
        """Take times of the raw clock."""
        self._bounds.extend((start, end))

    @property
    def total_ns(self) -> int:
        return intervals.union_length(*np.array(self._bounds).reshape(-1, 2).T.copy()) if self._bounds else 0

    def remover(self, from_raw: Callable[[Times], Times]) -> Callable[[Times], Times] | None:
        """Return the function that gives what a Unix time would have been without the pauses so far."""
        if not self._bounds:
            return None
        start, end = intervals.joined(*from_raw(np.array(self._bounds)).reshape(-1, 2).T.copy())
        before = np.append(0, np.cumsum(end - start))

        def without_pauses(times: Times) -> Times:
            begun = np.searchsorted(start, times, "right")
            still_to_come = np.where(begun > 0, np.maximum(end[begun - 1] - times, 0), 0)
            return np.asarray(times - before[begun] + still_to_come)

        return without_pauses
