"""The flags that cut a trace, as one value."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from kprof_trace.cli.shared import split
from kprof_trace.errors import TraceError
from kprof_trace.text import nanoseconds

if TYPE_CHECKING:
    from kprof_trace.model.timeline import Timeline

Steps = Annotated[list[str] | None, Option("--steps", metavar="A:B", help="Keep these steps; B is excluded.")]
Window = Annotated[
    str | None, Option("--window", metavar="A:B", help="Keep this time, counted from the first event: 10ms:1.5s.")
]
Ranks = Annotated[list[str] | None, Option("--ranks", "--rank", metavar="LIST", help="Keep these ranks: 0,4:8.")]
Devices = Annotated[
    list[str] | None, Option("--devices", "--device", metavar="LIST", help="Keep these devices, by number or name.")
]
Categories = Annotated[
    list[str] | None, Option("--categories", "--category", metavar="LIST", help="Keep these categories: kernel,cpu_op.")
]
MinDuration = Annotated[str | None, Option("--min-duration", metavar="TIME", help="Drop shorter slices: 5us.")]
DropArgs = Annotated[bool, Option("--drop-args", help="Drop the events' arguments.")]
ShortNames = Annotated[bool, Option("--short-names", help="Shorten kernel names; the full one stays as an argument.")]
PackStreams = Annotated[bool, Option("--pack-streams", help="Pack sparse streams into a few lanes.")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cuts:
    steps: Steps = None
    window: Window = None
    ranks: Ranks = None
    devices: Devices = None
    categories: Categories = None
    min_duration: MinDuration = None
    drop_args: DropArgs = False
    short_names: ShortNames = False
    pack_streams: PackStreams = False

    def apply(self, timeline: Timeline) -> Timeline:
        if not any(vars(self).values()):
            return timeline
        from kprof_trace.trace import Trace, as_one

        cut = Trace(timeline).select(
            steps=self.steps or None,
            window_ns=_window(self.window, timeline) if self.window else None,
            ranks=self.ranks or None,
            devices=split(self.devices),
            categories=split(self.categories),
            min_duration_ns=nanoseconds(self.min_duration, "--min-duration") if self.min_duration else None,
            drop_args=self.drop_args,
            short_names=self.short_names,
            pack_streams=self.pack_streams,
        )
        return as_one(cut)


def with_all_cuts(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each field of `Cuts`, and hand it their values as its keyword `cuts`."""
    flags = inspect.signature(Cuts).parameters
    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "cuts"]

    @functools.wraps(command)
    def with_flags(**values: Any) -> None:
        cuts = Cuts(**{name: values.pop(name) for name in flags})
        command(**values, cuts=cuts)

    # typer reads a command's flags from these two.
    with_flags.__signature__ = inspect.Signature([*own, *flags.values()])  # type: ignore[attr-defined]
    hints = typing.get_type_hints(command, include_extras=True) | typing.get_type_hints(Cuts, include_extras=True)
    with_flags.__annotations__ = hints
    return with_flags


def _window(text: str, timeline: Timeline) -> tuple[int | None, int | None]:
    if text.count(":") != 1:
        raise TraceError(f"--window: {text!r} is not a range, such as 10ms:25ms")
    origin = timeline.start()
    first, last = (origin + nanoseconds(time, "--window") if time else None for time in text.split(":"))
    return first, last
