"""The journal of an ordinary recording. It keeps all that is written, until a flush or the end drains it."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from kprof_trace import _native
from kprof_trace._native import Chunks, Pool, Slot, Tag
from kprof_trace.capture.context import Context, Stop
from kprof_trace.capture.journal import decoders, gpu
from kprof_trace.capture.journal.base import Drained, Journal
from kprof_trace.capture.journal.calls import Calls, read_calls
from kprof_trace.capture.journal.ending import Ending
from kprof_trace.formats.kineto import semantics
from kprof_trace.model import args, intervals
from kprof_trace.model.kinds import Trait
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason

_MOST_OPEN, _MOST_OPEN_BYTES = 40, 600  # so that they fit in a buffer's metadata


class HeapJournal(Journal):
    """Writers go on through a flush, so other threads lose nothing and open ranges stay whole."""

    slot = Slot.HEAP

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pool, self._still_open = Pool(), Calls.of()  # the next part begins with these
        self._cut_at = 0  # when a part last ended in the middle of a step
        self._interruptions: list[int] = []  # their times
        self._marked = np.zeros(0, np.uint64)  # the ids of the ranges that were saved as left open

    def open(self) -> None:
        _native.open_heap(self.slot)

    def mark_interruption(self) -> None:
        self._interruptions.append(_native.raw_clock_ns())

    def count_events(self) -> int:
        return _native.count_records(self.slot) // 2

    def drain(self, why: Stop, stopped_at: int) -> Callable[[], Drained]:
        chunks, lost = _native.drain_heap(self.slot)
        self._context.diagnostics.add(Reason.OPERATORS_LOST, lost)
        return partial(self._convert, chunks, why, stopped_at)

    def note_saved(self, until: int) -> None:
        """The backup may now reuse the room of earlier records, so its metadata takes over the ranges that are open."""
        if buffer := self._context.buffer:
            pool, calls = self._pool, self._still_open
            ranges = calls.take(np.flatnonzero(calls.are(Tag.ANNOTATION))[:_MOST_OPEN])
            names = map(pool.text, ranges.name.tolist())
            values = (args.to_json(args.unpack(pool, handle)) for handle in ranges.args.tolist())
            described = zip(
                ranges.id.tolist(), ranges.start.tolist(), ranges.thread.tolist(), names, values, strict=True
            )
            small = tuple(entry for entry in described if len(json.dumps(entry)) < _MOST_OPEN_BYTES)
            buffer.update(exports=(), open_ranges=small)
            buffer.header.needed_since = until

    def close(self) -> None:
        _native.close_heap(self.slot)
        super().close()

    def _convert(self, chunks: Chunks, why: Stop, stopped_at: int) -> Drained:
        pool, still_open = self._pool, self._still_open
        self._pool, self._still_open = Pool(), Calls.of()
        calls, torn = read_calls(pool, chunks, still_open=still_open)
        self._context.diagnostics.add(Reason.TORN_RECORD, torn)
        calls = calls.without_steps_before(self._steps_since)
        if why.is_last:
            calls = gpu.without_calls_after(calls, stopped_at)
        if calls.is_open.any():  # other threads may have gone on while the collectors stopped
            calls = calls.ending_at(int(calls.end.max(where=~calls.are(Tag.GC), initial=stopped_at)))
        # A job that a signal stopped may never run again. An open operator is then saved for good, with the kernels
        # that it has launched. An open range is saved provisionally, so that it is whole if the job lives on.
        stays_open = calls.is_open & (not why.is_last) & (calls.are(Tag.ANNOTATION) | (not why.may_be_last))
        cut_at = _quiet_moment(calls, pool, stopped_at) if why.is_mid_step else stopped_at
        stays = stays_open | (calls.end >= cut_at) if why.is_mid_step else stays_open
        kept = calls.take(stays)
        name, handles = self._pool.adopt_texts(pool, kept.name), self._pool.adopt_args(pool, kept.args)
        self._still_open = replace(kept, name=name, args=handles)

        calls = self._with_marks(pool, calls, why)
        stays_open = stays & (calls.start < cut_at) if why.is_mid_step else stays_open
        open_events = decoders.join(list(self._decode(pool, calls.take(stays_open), Diagnostics()).values()))
        parts = self._decode(pool, calls.where(~stays), self._context.diagnostics)
        if why.is_mid_step:
            calls, self._cut_at = calls.take(calls.is_sampled & ~stays), cut_at
        sampled = Ending.of(calls, pool, self._context.track_of, self._context.clock.from_raw)
        return Drained(parts, open_events, open_events if why.may_be_last else Part(), sampled.added_to)

    def _with_marks(self, pool: Pool, calls: Calls, why: Stop) -> Calls:
        """A range that was open at a signal stays marked, though the exception that followed may have ended it."""
        is_left_open = calls.is_open & why.may_be_last
        ranges = np.flatnonzero(calls.are(Tag.ANNOTATION) & (bool(self._interruptions) or len(self._marked) > 0))
        ended, signals = ranges[~calls.is_open[ranges]], np.array(self._interruptions, np.int64)
        is_left_open[ended] = np.searchsorted(signals, calls.start[ended]) < np.searchsorted(signals, calls.end[ended])
        marked_before = ranges[np.isin(calls.id[ranges], self._marked)]
        is_left_open[marked_before] = False
        new = np.flatnonzero(is_left_open)
        calls.note_left_open(pool, new, self._context.diagnostics)
        self._marked = np.append(self._marked, calls.id[new[calls.tag[new] == Tag.ANNOTATION]])
        return calls.with_left_open_mark(pool, np.append(new, marked_before))

    def _decode(self, pool: Pool, calls: Calls, diagnostics: Diagnostics) -> dict[str, Part]:
        parts = decoders.decode(calls, decoders.Setting(pool, self._context.track_of, diagnostics))
        if (own := parts.get(decoders.HOST)) and own.steps and own.steps[0].start < self._cut_at:
            # Some of its events are in an earlier part, where they have no step.
            parts[decoders.HOST] = replace(own, steps=(own.steps[0]._replace(cut_short=True), *own.steps[1:]))
        return {runtime: part.retimed(self._context.clock.from_raw) for runtime, part in parts.items()}


def _compiles(name: str) -> bool:
    return Trait.COMPILING in semantics.traits_of(name)


def _quiet_moment(calls: Calls, pool: Pool, now: int) -> int:
    """Return the latest time, up to now, at which no call was running but those that began in the part's first half.

    A part that ends there keeps operators and modules whole, with all that is inside them.
    A compilation stays whole however long it is, since the operators inside it would otherwise pass for real ones.
    """
    is_recent, running = np.arange(len(calls)) >= len(calls) // 2, np.flatnonzero(calls.end >= now)
    is_recent[running] |= Part(pool).map_texts(calls.name[running], _compiles, bool)
    recent = calls.take(is_recent)
    recent = recent.where(recent.are(Tag.OPERATOR, Tag.TORCH_RANGE, Tag.ANNOTATION))
    start, end = intervals.joined(recent.start, np.where(recent.is_open, now, recent.end) + 1)
    return int(start[(start <= now) & (now < end)].min(initial=now))
