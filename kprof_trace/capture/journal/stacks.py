"""Turns samples of Python stacks into events.

This comes after the other decoders, since it keeps only the samples during which no operator was computing.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kprof_trace import _native
from kprof_trace._native import Pool, Tag
from kprof_trace.capture.journal.calls import Calls
from kprof_trace.knowledge import frames, operators
from kprof_trace.model import intervals
from kprof_trace.model.args import Arg
from kprof_trace.model.columns import Mask, Rows, Times, distinct, groups, run_ends, run_starts
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import SAMPLE_CATEGORY, Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.model.tables import Events
from kprof_trace.model.tracks import Role, Track, TrackList

_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "")
_LAUNCHER = os.path.join(_PACKAGE, "capture", "launch", "program.py")
_INSTALLED = re.compile(r".*/(site|dist)-packages/")
_LONGEST_GAP_NS = 10**9  # between two samples of one run
_SLOW_READ_NS = 500_000


class Stack(NamedTuple):
    frames: list[str]  # the innermost first, and without the recorder's own
    own: str  # the innermost in a file that is not installed
    user: str  # the innermost that is neither Python's nor a runtime's
    is_recording: bool  # the thread was at work for the recorder

    @classmethod
    def parse(cls, text: str, libraries: re.Pattern[str]) -> Stack:
        found = text.partition(f"\n{_LAUNCHER}(")[0].split("\n") if text else []
        users = [frame for frame in found if not libraries.match(frame.rpartition("): ")[0].rpartition("(")[0])]
        inner = found[: found.index(users[0])] if users else found
        ours = [at for at, frame in enumerate(inner) if frame.startswith(_PACKAGE)]
        kept = [frame for frame in found[ours[-1] if ours else 0 :] if not frame.startswith(_PACKAGE)]
        own = next((frame for frame in users if not _INSTALLED.match(frame)), "")
        return cls(kept, own, users[0] if users else kept[0] if kept else "", bool(ours))

    def line(self, drivers: set[str]) -> str:
        """Prefer the user's own line, unless it is one such as `trainer.train()`, under which operators run too."""
        return _short(self.own if self.own and self.own not in drivers else self.user)

    @property
    def text(self) -> str:
        return "\n".join(map(_short, self.frames))


class LastStack(NamedTuple):
    thread: int
    stack: Stack
    since: int  # the first of the samples that have had it
    seen_at: int
    flags: int


@dataclass(frozen=True)
class Stacks:
    samples: Calls  # by thread, and then by time
    pool: Pool
    track_of: Callable[[int, str], Track]

    @classmethod
    def of(
        cls, calls: Calls, pool: Pool, track_of: Callable[[int, str], Track], convert: Callable[[Times], Times]
    ) -> Stacks:
        samples = calls.take(calls.are(Tag.STACK))
        samples = replace(samples, start=convert(samples.start))
        return cls(samples.take(np.lexsort((samples.start, samples.thread))), pool, track_of)

    def beside(self, part: Part) -> tuple[Part, set[str]]:
        """Return the samples to show with this part, and the user's lines under which operators ran."""
        in_operator, stretch = self._among_operators(part)
        drivers = {self._parsed[text].own for text in distinct(self.samples.name[in_operator])}
        working = [track.thread for track in part.tracks if track.thread is not None]
        is_shown = np.isin(self.samples.thread, working) | (self.samples.stream & _native.MAIN_THREAD > 0)
        return self._runs(is_shown & ~in_operator, stretch, drivers), drivers

    def last_stacks(self) -> list[LastStack]:
        """Return the last stack of each thread that still has one, with the main thread first."""
        samples, found = self.samples, []
        for thread, own in groups(samples.thread):
            last = self._parsed[int(samples.name[own[-1]])]
            alike = [text for text in distinct(samples.name[own]) if self._parsed[text].frames == last.frames]
            first = own[np.flatnonzero(np.append(True, ~np.isin(samples.name[own], alike)))[-1]]
            # Its state in our own signal handler says nothing of the job.
            of_job = (row for row in own[::-1] if not self._parsed[int(samples.name[row])].is_recording)
            flags = samples.stream[next(of_job, own[-1])]
            found.append(LastStack(thread, last, int(samples.start[first]), int(samples.start[own[-1]]), int(flags)))
        return sorted((one for one in found if one.stack.frames), key=lambda one: not one.flags & _native.MAIN_THREAD)

    @cached_property
    def _parsed(self) -> dict[int, Stack]:
        libraries = frames.libraries_here()
        return {text: Stack.parse(self.pool.text(text), libraries) for text in distinct(self.samples.name)}

    def _among_operators(self, part: Part) -> tuple[Mask, Rows]:
        """Mark the samples in an operator that is not just waiting for a GPU, and count the calls before each."""
        events, samples = part.events, self.samples
        in_operator, stretch = np.zeros(len(samples), bool), np.zeros(len(samples), np.int64)
        rows, step_ends = part.rows(Kind.OPERATOR), np.array([step.end for step in part.steps], np.int64)
        thread = part.map_tracks(lambda track: track.thread or 0, np.int64)[events.track[rows]]
        is_computing = part.map_names(rows, lambda name: operators.is_aten(name) or operators.is_generated(name), bool)
        is_wait = part.map_names(rows, operators.may_wait_for_gpu, bool) & part.uses_accelerator
        for tid, own in groups(samples.thread):
            is_own, times = thread == tid, samples.start[own]
            computing, waits = rows[is_own & is_computing], rows[is_own & is_wait]
            waits = waits[events.end[waits] - events.start[waits] >= _SLOW_READ_NS]
            in_operator[own] = intervals.covers(events.start[computing], events.end[computing], times)
            in_operator[own] &= ~intervals.covers(events.start[waits], events.end[waits], times)
            calls = on_thread(part, Kind.OPERATOR | Kind.RANGE, tid)
            stretch[own] = np.searchsorted(np.sort(np.append(events.start[calls], step_ends)), times)
        return in_operator, stretch

    def _runs(self, is_kept: Mask, stretch: Rows, drivers: set[str]) -> Part:
        """Join the samples that follow each other on one line, with no call and no step between them."""
        part, tracks, samples = Part(), TrackList(), self.samples
        stacks = {text: self._parsed[text] for text in distinct(samples.name[is_kept])}
        line, whole = np.zeros((2, int(samples.name.max(initial=0)) + 1), np.uint32)
        for text, stack in stacks.items():
            if not stack.is_recording:
                line[text], whole[text] = part.pool.intern(stack.line(drivers)), part.pool.intern(stack.text)
        name, is_asleep = line[samples.name] * is_kept, samples.stream & _native.ASLEEP > 0
        pauses = np.cumsum(np.diff(samples.start, prepend=samples.start[:1]) > _LONGEST_GAP_NS)
        key = samples.thread, name, is_asleep, stretch, pauses
        first, last = (np.flatnonzero(bound(*key) & (name > 0)) for bound in (run_starts, run_ends))
        events = Events.of(
            samples.start[first],
            samples.start[last],
            name[first],
            part.pool.intern(SAMPLE_CATEGORY),
            [tracks.number(self.track(thread)) for thread in samples.thread[first].tolist()],
            instant=first == last,
            traits=Trait.ASIDE,
        )
        values = {
            Field.SAMPLES.value: Arg.of(last - first + 1),
            Field.ASLEEP.value: Arg.of(is_asleep[first]),
            Field.PYTHON_STACK.value: Arg.of_text(whole[samples.name[(first + last) // 2]]),
        }
        return replace(part, tracks=tracks.freeze(), events=events).with_args(np.arange(len(first)), values)

    def track(self, thread: int) -> Track:
        return self.track_of(thread, " · Python samples")._replace(role=Role.ASYNC)


def on_thread(part: Part, kinds: Kind, thread: int | None) -> Rows:
    """With None, any thread will do."""
    rows = part.rows(kinds)
    is_own = part.map_tracks(lambda track: track.role == Role.THREAD and thread in (None, track.thread), bool)
    return rows.compress(is_own[part.events.track[rows]])


def _short(frame: str) -> str:
    return frames.short_path(_INSTALLED.sub("", frame))
