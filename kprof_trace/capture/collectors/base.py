"""What a collector is. To add one, subclass `Collector` in a module of its own, and list it in `registry.py`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from enum import StrEnum
from typing import ClassVar, Protocol

from kprof_trace.capture.context import Context, Stop
from kprof_trace.capture.journal.base import Journal
from kprof_trace.capture.journal.decoders import join
from kprof_trace.capture.options import RecordOptions
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.tables import Step

Converter = Callable[[Part], Part]


class Data(StrEnum):
    """What a collector may provide that depends on an option, or that another collector could provide too."""

    OPERATORS = "operators"
    OPERATOR_VALUES = "operators' values"
    DEVICE_WORK = "device work"
    CUPTI_RECORDS = "GPU work"
    ALLOCATIONS = "allocations"
    FRAMES = "Python frames"
    LINES = "lines"
    MODULES = "modules"
    SAMPLES = "samples"
    STEP_TIMES = "steps' times on a GPU"


class Lookout(Protocol):
    """Watches, from a recording's start, for what happens outside its window but explains events inside."""

    def step_aside(self) -> None:
        """The collectors are about to warm up or start."""

    def close(self) -> None: ...


class Collector:
    """A session calls `warm_up` and `start`. For each part it calls `stop` and `drain`, and `resume` if more follow.

    Any of them may raise. The failure is then noted, the collector is closed, and the job and the others go on.
    """

    provides: ClassVar[tuple[str, ...]]  # members of `Data`, or words of its own. The first names it in notes
    writes_to_journal: ClassVar = False  # and keeps nothing elsewhere, so that it can run under `keep_last`
    if_unavailable: ClassVar = Reason.SOURCE_FAILED

    @classmethod
    def unavailable(cls, options: RecordOptions) -> str | None:
        """Say why it cannot run here. Raise RecordingError if the options cannot do without it."""
        return None

    @classmethod
    def check(cls, options: RecordOptions, tasks: Collection[str]) -> None:
        """Raise TraceError if the recording must not begin. `tasks` is what it would be chosen to provide."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def warm_up(self) -> None:
        """Do what is slow about starting or resuming."""

    def start(self, journal: Journal) -> None:
        """Begin to collect. This is called once."""
        self.resume()

    def resume(self) -> None:
        """Begin another part."""

    def on_step(self, step: Step) -> None:
        """A step has ended. Its times are on the raw clock, as the journal's are."""

    def on_pause(self) -> None:
        """The recording has blocked the job between two steps. Only those that define `on_step` hear of it."""

    def can_stop(self) -> bool:
        """Whether `stop` would work on this thread, at this moment."""
        return True

    def would_harm_by_stopping(self) -> bool:
        """Whether the job is in the middle of something that waiting for its devices would spoil."""
        return False

    def can_be_cut(self, *, between_steps: bool) -> bool:
        """Whether a flush that nobody asked for is harmless. Unless it is between steps, the job runs on meanwhile."""
        return True

    def count_events(self) -> int:
        """Estimate, at no cost, how many events it has outside the journal."""
        return 0

    def mark_interruption(self, cause: str) -> None:
        """Note where the job is, as when a signal comes. This must be quick, and may run beside a conversion."""

    def stop(self, why: Stop) -> None:
        """End a part. All collectors stop before any is drained, so that none records another's draining.

        One that writes to the journal runs on through a flush, and closes at the last stop.
        """
        if self.writes_to_journal and why.is_last:
            self.close()

    def read(self) -> Part:
        """Return the part's events that are not in the journal, in Unix time."""
        return Part()

    def drain(self) -> Converter:
        """Override this in place of `read` to put slow work off, or to edit other collectors' events.

        The function returned may run on another thread, after `resume`. It is given the runtime's events so far: those
        from the journal, and from the collectors that are listed after this one. It returns them with its own changes.
        """
        own = self.read()
        return lambda events: join([events, own])

    def has_much_to_convert(self) -> bool:
        """After `drain`: whether what it put off is better done beside the job than while the job waits."""
        return False

    def close(self) -> None:
        """Put back everything that was changed. This may be called twice, or without `start`."""

    def abandon(self) -> None:
        """Called instead of all the rest in a forked child, which must leave its parent's devices alone."""
        self.close()
