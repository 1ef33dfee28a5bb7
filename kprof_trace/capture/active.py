"""The one session that is running, if any. Markers send to it, and know nothing else of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol


class Collectors(Protocol):
    def add_sample(self, name: object, value: Any) -> None: ...

    def begin_stream_range(self, name: object, args: dict[str, Any], stream: object) -> Callable[[], None] | None:
        """Return the function that ends the range, or None if it cannot be timed."""


class Listener(Protocol):
    @property
    def collectors(self) -> Collectors: ...

    def step(self) -> None: ...

    def yield_to_another(self) -> None:
        """Stop for another session, or raise RecordingError."""

    def abandon(self) -> None:
        """Release everything in a forked child."""


session: Listener | None = None
# In a trial of `kprof tune` or `kprof bench`, this hears of the job's steps, and the job's own recordings are off.
on_step: Callable[[], None] | None = None
