"""What a recording read of its machine, over a whole rank."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from kprof_trace.model import recorder_spans
from kprof_trace.model.columns import Column, Times, groups
from kprof_trace.model.machine import SHOWN_IF_ANY, THROTTLES, Gauge, gauge_of
from kprof_trace.model.part import Part
from kprof_trace.model.tables import Samples

THROTTLED_PERCENT = 20  # of a quota's periods, above which the quota is used up


@dataclass(frozen=True)
class Readings:
    """The gauges of the CPU, or of one GPU. They are read together, and each value holds until the next reading."""

    time: Times = field(default_factory=lambda: np.zeros(0, np.int64))
    values: dict[Gauge, Column] = field(default_factory=dict)

    @classmethod
    def of(cls, samples: dict[Gauge, list[Samples]]) -> Readings:
        joined = {gauge: Samples.concat(own) for gauge, own in samples.items()}
        time, values = np.unique(np.concatenate([own.time for own in joined.values()])), {}
        for gauge, own in joined.items():
            order = np.argsort(own.time, kind="stable")
            latest = order[np.maximum(np.searchsorted(own.time[order], time, "right") - 1, 0)]
            values[gauge] = own.value[latest] * ((own.time[latest] == time) | (gauge not in SHOWN_IF_ANY))
        return cls(time, values)

    def mean(self, gauge: Gauge, start: int, end: int) -> float | None:
        """Return None if it was not read in that time."""
        start, end = np.clip([start, end], self.time[0], self.time[-1]) if len(self.time) else (0, 0)
        if end <= start or (gauge not in self.values and gauge not in SHOWN_IF_ANY):
            return None
        return float(self.integral(gauge, np.array([start]), np.array([end]))[0] / (end - start))

    def median(self, gauge: Gauge, start: int, end: int) -> float:
        """Of the readings in that time, or else the nearest one. It is 0 for a gauge that was never read."""
        if gauge not in self.values:
            return 0
        first, last = np.searchsorted(self.time, [start, end])
        return float(np.median(self.values[gauge][first if last > first else max(first - 1, 0) : max(last, 1)]))

    def integral(self, gauge: Gauge, start: Times, end: Times) -> Column:
        if gauge not in self.values:
            return np.zeros(len(start))
        time = self.time - self.time[0]
        total = np.append(0, np.cumsum(self.values[gauge][:-1] * np.diff(time)))
        return np.asarray(np.interp(end - self.time[0], time, total) - np.interp(start - self.time[0], time, total))

    def last(self, gauge: Gauge) -> float | None:
        return float(self.values[gauge][-1]) if gauge in self.values else None

    def free_cores(self, start: int, end: int) -> float | None:
        """Return how many of its cores the job could use besides."""
        idle, quota, throttled = (self.mean(gauge, start, end) for gauge in (Gauge.IDLE, Gauge.QUOTA, Gauge.THROTTLED))
        if idle is None or quota is None:
            return idle
        return 0 if (throttled or 0) > THROTTLED_PERCENT else min(idle, max(quota - self.own_cores(start, end), 0))

    def own_cores(self, start: int, end: int) -> float:
        return sum(self.mean(gauge, start, end) or 0 for gauge in (Gauge.USED, Gauge.CHILDREN))

    def throttle(self, start: int, end: int) -> tuple[Gauge, float]:
        """Return the reason that held a GPU's clock down for longest, and for what share of that time."""
        return max(((gauge, self.mean(gauge, start, end) or 0) for gauge in THROTTLES), key=lambda found: found[1])


@dataclass(frozen=True)
class Machine:
    cpu: Readings
    gpus: dict[str, Readings]

    @classmethod
    def of(cls, found: Iterable[tuple[str, Gauge, Samples]]) -> Machine:
        samples: dict[str, dict[Gauge, list[Samples]]] = defaultdict(lambda: defaultdict(list))
        for device, gauge, own in found:
            samples[device][gauge].append(own)
        readings = {device: Readings.of(own) for device, own in samples.items()}
        return cls(readings.pop("", Readings()), readings)


def readings_in(part: Part) -> list[tuple[str, Gauge, Samples]]:
    """Return the samples of each gauge, after its GPU's name if it has one.

    Readings of the CPU that count the recording's own converting are left out.
    """
    gauges = part.map_tracks(gauge_of)
    samples = part.samples.take(gauges.astype(bool)[part.samples.track])
    of_cpu = np.array([bool(gauge) and not gauge.is_of_gpu for gauge in gauges], bool)[samples.track]
    times = np.unique(samples.time[of_cpu])
    is_disturbed = recorder_spans.time_converting(part, times[:-1], times[1:]) > 0
    disturbed = times[np.flatnonzero(np.append(is_disturbed, is_disturbed[-1:]))]  # the last sample repeats a reading
    samples = samples.take(~(of_cpu & np.isin(samples.time, disturbed)))
    return [
        (part.tracks[track].group * gauges[track].is_of_gpu, gauges[track], samples.take(rows))
        for track, rows in groups(samples.track)
    ]
