"""How much a writer wrote."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kprof_trace.model import machine
from kprof_trace.model.notes import Note, missed_work
from kprof_trace.model.part import Part
from kprof_trace.model.tracks import RATE_UNIT
from kprof_trace.util.text import counted, printable, size


@dataclass
class Written:
    slices: int = 0  # instants too
    samples: int = 0  # excluding the rates that we derive, and the machine's state
    size: int = 0

    def count(self, part: Part) -> None:
        self.slices += len(part.events)
        is_derived = part.map_tracks(lambda track: track.unit == RATE_UNIT or machine.is_gauge(track), bool)
        self.samples += len(part.samples) - int(is_derived[part.samples.track].sum())

    def describe(self, path: Path | None, notes: Sequence[Note]) -> str:
        serious = [note.reason for note in notes if note.severity in ("loss", "warning")]
        noted = counted(len(notes), "note") + (f" ({', '.join(serious)})" if serious else "")
        events = counted(self.slices + self.samples, "event")
        figures = f"{events}, {size(self.size)}, {noted}" if path else f"{events}, {noted}"
        if missed := missed_work(notes):
            subject = f"wrote {path}, but" if path else "recorded next to nothing:"
            return printable(f"{subject} {missed.message}. {missed.advice} It has {figures}")
        return printable(f"wrote {path}: {figures}" if path else f"recorded {figures}")
