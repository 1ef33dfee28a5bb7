"""The samples of Python stacks, as points on the host's threads."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from kprof_trace.model import intervals
from kprof_trace.model.columns import NO_ROWS, Ids, Mask, Rows, groups
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Trait
from kprof_trace.model.tracks import Role

if TYPE_CHECKING:
    from kprof_trace.analysis.explain.graph.host import HostThreads, Spans

# A thread that stays on one line is sampled less often, so a long stay counts as one sample in this time.
_PERIOD_NS = 50_000_000
_MOST_IN_A_RUN = 10_000
_COMMON_SHARE, _MOSTLY = 0.3, 0.75


class Sampled(Counter[tuple[str, bool]]):
    """How many samples were on each line, and whether the thread was asleep there."""

    def lines(self) -> list[tuple[str, float]]:
        """Return the lines with their shares, the commonest first."""
        found = Counter[str]()
        for (line, _), count in self.items():
            found[line] += count
        return [(line, count / found.total()) for line, count in found.most_common()]

    @property
    def line(self) -> str | None:
        """One sample may have fallen on any line."""
        least = max(_COMMON_SHARE, 1.5 / max(self.total(), 1))
        return next((line for line, share in self.lines()[:1] if share >= least), None)

    @property
    def asleep_share(self) -> float:
        return sum(count for (_, is_asleep), count in self.items() if is_asleep) / max(self.total(), 1)

    @property
    def is_asleep(self) -> bool:
        return self.asleep_share > _MOSTLY


class PythonSamples:
    def __init__(self, host: HostThreads) -> None:
        self._part = part = host.part
        events = part.events
        rows = np.flatnonzero(events.have(Trait.ASIDE)) if part.pool.find(Field.SAMPLES) >= 0 else NO_ROWS
        rows = rows[part.field(Field.SAMPLES, rows).present & (events.end[rows] >= host.begin)]
        start, length = events.start[rows], events.end[rows] - events.start[rows]
        count = np.clip(np.maximum(part.field(Field.SAMPLES, rows).integers(), length // _PERIOD_NS), 1, _MOST_IN_A_RUN)
        run = np.repeat(np.arange(len(rows)), count)
        place = np.arange(len(run)) - (np.cumsum(count) - count)[run]
        time = start[run] + place * (length // np.maximum(count - 1, 1))[run]
        is_inside = (host.begin <= time) & (time <= host.end)
        rows, time = rows[run[is_inside]], time[is_inside]
        self._point = host.point(self._threads(host, rows), time)
        self._line: Ids = events.name[rows]
        self._is_asleep: Mask = part.field(Field.ASLEEP, rows).values > 0

    def within(self, spans: Spans) -> Sampled:
        found = Sampled()
        if len(self._point):
            is_inside = intervals.covers(*spans, self._point)
            for key, own in groups(2 * self._line[is_inside].astype(np.int64) + self._is_asleep[is_inside]):
                found[self._part.pool.text(key // 2), bool(key % 2)] = len(own)
        return found

    def are_asleep(self, spans: Spans, group: Ids) -> Mask:
        """Mark the spans in which their thread was mostly asleep. One with no sample goes by those of its group."""
        votes = np.zeros(len(group), np.int64)
        for sign, points in ((1, self._point[self._is_asleep]), (-1, self._point[~self._is_asleep])):
            votes += sign * np.diff(np.searchsorted(np.sort(points), spans), axis=0)[0]
        return np.asarray(np.where(votes != 0, votes, np.bincount(group, np.sign(votes))[group]) > 0)

    @staticmethod
    def _threads(host: HostThreads, rows: Rows) -> Ids:
        """A sampled thread that has no events is the main one, or its samples would not have been kept."""
        with_events = [track.thread for track in host.part.tracks if track.role == Role.THREAD]
        has_events = host.part.map_tracks(lambda track: track.thread in with_events, bool)
        return np.where(has_events[host.part.events.track[rows]], host.thread[rows], host.main)
