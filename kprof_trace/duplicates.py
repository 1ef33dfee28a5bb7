"""Counts a run once where a merged file lies beside the files of its own ranks, as `all_ranks=True` leaves them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kprof_trace import loading
from kprof_trace.formats.pftrace import reader
from kprof_trace.model.clocks import ClockFit
from kprof_trace.model.columns import Times
from kprof_trace.model.reasons import Reason
from kprof_trace.model.timeline import Rank, Timeline

_SAMPLED_EVENTS = 1000
_ROUNDING_NS = 2


def each_once(inputs: Sequence[Path | Timeline]) -> list[Path | Timeline]:
    """Leave out the rank files that a merged one holds.

    If that was cut, and they are all here, leave it out instead.
    """
    files = [given for given in inputs if isinstance(given, Path) and given.is_file()]
    merged = {path: loading.read(path) for path in files if len(files) > 1 and reader.is_merged(path)}
    if not merged:
        return list(inputs)
    samples = {path: [_sample(rank) for rank in timeline.ranks] for path, timeline in merged.items()}
    sources: dict[Path, list[Path]] = {path: [] for path in merged}
    for path in (path for path in files if path not in merged):
        own = loading.read(path).ranks[0]
        times = _times(own)
        for whole, timeline in merged.items():
            candidates = zip(timeline.ranks, samples[whole], strict=True)
            if any(
                own.number in (None, rank.number) and _holds(times, rank, sample - timeline.shift_ns)
                for rank, sample in candidates
            ):
                sources[whole].append(path)
    left_out: set[Path] = set()
    for whole, timeline in merged.items():
        was_cut = any(note.reason == Reason.CUT_BY_SELECTION.name.lower() for note in timeline.notes)
        is_repeat = bool(sources[whole]) and left_out.issuperset(sources[whole])  # of another merged file
        is_inferior = was_cut and len(sources[whole]) >= len(timeline.ranks)
        left_out.update([whole] if is_repeat or is_inferior else sources[whole])
    return [given for given in inputs if not (isinstance(given, Path) and given in left_out)]


def _times(rank: Rank) -> Times:
    found = (times for part in rank.load() for times in (part.events.start, part.events.end))
    return np.sort(np.concatenate([np.zeros(0, np.int64), *found]))


def _sample(rank: Rank) -> Times:
    times = _times(rank)
    return times[:: len(times) // _SAMPLED_EVENTS + 1].copy()


def _holds(times: Times, merged: Rank, sample: Times) -> bool:
    """Whether a file's times, moved as the merge moved that rank, include those that the rank has."""
    if not len(times) or not len(sample):
        return False
    moved = (merged.alignment.fit if merged.alignment else ClockFit())(times)
    first, stop = np.searchsorted(moved, sample - _ROUNDING_NS), np.searchsorted(moved, sample + _ROUNDING_NS, "right")
    return bool((first < stop).all())
