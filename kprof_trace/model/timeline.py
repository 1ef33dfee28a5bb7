"""A whole trace: ranks, their devices and clocks, and parts that load on demand."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kprof_trace.model.columns import Column
from kprof_trace.model.notes import Ledger, Note
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason

# Loads a part. It can be pickled, so that another process or machine can do the loading.
PartSource = Callable[[], Part]


@dataclass(frozen=True)
class ClockFit:
    """A line from one clock to another. Only the small drift term passes through a float."""

    offset_ns: int = 0
    drift: float = 0.0
    origin_ns: int = 0
    error_ns: int | None = None
    samples: int = 0
    reference: str = ""

    def __call__(self, times: Column) -> Column:
        if not self.drift:
            return times + self.offset_ns
        return np.asarray(times + self.offset_ns + np.rint((times - self.origin_ns) * self.drift).astype(np.int64))

    def offset_at(self, time: int) -> int:
        return self.offset_ns + round((time - self.origin_ns) * self.drift)

    def then(self, other: ClockFit) -> ClockFit:
        """Return the fit that applies this one and then the other."""
        offset = self.offset_ns + other.offset_at(self.origin_ns + self.offset_ns)
        errors = [fit.error_ns for fit in (self, other) if fit.error_ns is not None]
        drift = self.drift + other.drift + self.drift * other.drift
        return replace(self, offset_ns=offset, drift=drift, error_ns=sum(errors) if errors else None)

    def inverse(self) -> ClockFit:
        origin = self.origin_ns + self.offset_ns
        return replace(self, offset_ns=-self.offset_ns, drift=-self.drift / (1 + self.drift), origin_ns=origin)


@dataclass(frozen=True)
class Device:
    name: str
    model: str = ""
    properties: str = ""  # a JSON object
    peak_bytes_per_s: float | None = None
    peak_flops: float | None = None
    fit: ClockFit | None = None

    @property
    def title(self) -> str:
        return f"{self.name} · {self.model}" if self.model else self.name


@dataclass(frozen=True)
class Alignment:
    method: str
    fit: ClockFit


@dataclass(frozen=True)
class Rank:
    """One process of a job. `proto/kprof_trace.proto` explains the fields."""

    number: int | None = None
    world_size: int | None = None
    host: str = ""
    label: str = ""
    producer: str = ""
    devices: tuple[Device, ...] = ()
    metadata: str = ""
    measured: ClockFit | None = None
    alignment: Alignment | None = None
    parts: tuple[PartSource, ...] = ()

    @property
    def title(self) -> str:
        number = "" if self.number is None else f"Rank {self.number}"
        return " · ".join(filter(None, [self.label, number]))

    def device(self, name: str) -> Device:
        return next((device for device in self.devices if device.name == name), Device(name))

    def load(self) -> Iterator[Part]:
        return (source() for source in self.parts)

    def mapped(self, change: Callable[[Part], Part]) -> Rank:
        """Return this rank with a change that is made to each part as it loads."""
        return replace(self, parts=tuple(partial(_changed, source, change) for source in self.parts))

    def retimed(self, fit: ClockFit) -> Rank:
        return self.mapped(partial(Part.retimed, convert=fit)) if fit.offset_ns or fit.drift else self


@dataclass(frozen=True)
class Timeline:
    ranks: tuple[Rank, ...]
    clock: str = "local"
    shift_ns: int = 0
    layout: str = "ranks"
    notes: tuple[Note, ...] = ()

    def load(self) -> Iterator[tuple[Rank, Part]]:
        return ((rank, part) for rank in self.ranks for part in rank.load())

    def start(self) -> int:
        """Return the earliest time. This loads every part."""
        return min((span[0] for _, part in self.load() if (span := part.span())), default=0)

    def without_negative_times(self, start: int) -> Timeline:
        """Given the earliest time, move everything once if that is negative."""
        if start >= 0:
            return self
        ledger = Ledger(self.notes)
        ledger.add(Reason.TIMES_SHIFTED, detail=f"moved by {-start} ns")
        ranks = tuple(rank.retimed(ClockFit(-start)) for rank in self.ranks)
        return replace(self, ranks=ranks, shift_ns=self.shift_ns - start, notes=ledger.freeze())


def held(part: Part) -> PartSource:
    """Return a source for a part that stays in memory."""
    return partial(_same, part)


def single_part(rank: Rank, part: Part, clock: str, ledger: Ledger) -> Timeline:
    timeline = Timeline((replace(rank, parts=(held(part),)),), clock, notes=ledger.freeze())
    return timeline.without_negative_times((part.span() or (0, 0))[0])


def _same(part: Part) -> Part:
    return part


def _changed(source: PartSource, change: Callable[[Part], Part]) -> Part:
    return change(source())
