"""Says when a trace is too big for a browser tab, and which cut would fit."""

from __future__ import annotations

from collections import Counter

import numpy as np

from kprof_trace.model.columns import distinct
from kprof_trace.model.launches import step_indices
from kprof_trace.model.timeline import Timeline

# Perfetto takes about 0.6 GB for a million slices with their arguments, and a tab has about 2 GB.
MAX_SLICES = 3_000_000
_BYTES_PER_SLICE = 600
_THRESHOLDS = {
    f"{number}{unit}": number * scale
    for unit, scale in (("us", 10**3), ("ms", 10**6))
    for number in (1, 2, 5, 10, 20, 50, 100, 200, 500)
}


def advice(timeline: Timeline, slices: int, limit: int = MAX_SLICES) -> str | None:
    """`slices` is how many the timeline has. Only one that is too big is loaded again."""
    if slices <= limit:
        return None
    by_step: Counter[int] = Counter()
    by_rank: Counter[int] = Counter()
    longer = np.zeros(len(_THRESHOLDS) + 1, np.int64)
    starts = []
    for rank, part in timeline.load():
        events = part.events
        by_rank[rank.number or 0] += len(events)
        classes = np.searchsorted(list(_THRESHOLDS.values()), events.end - events.start, "right")
        longer += np.bincount(classes, minlength=len(longer))
        owners = step_indices(part.steps, events.start) + 1 if part.steps else np.zeros(0, int)
        sizes = np.bincount(owners)
        by_step.update({part.steps[index - 1].number: int(sizes[index]) for index in distinct(owners) if index})
        starts.append(np.sort(events.start[::1000]))

    cuts = [
        f"--{name} {span}" for name, sizes in (("steps", by_step), ("ranks", by_rank)) if (span := _first(sizes, limit))
    ]
    remaining = longer[::-1].cumsum()[::-1][1:]
    cuts += [f"--min-duration {name}" for name, left in zip(_THRESHOLDS, remaining, strict=True) if 0 < left <= limit][
        :1
    ]
    if not cuts:
        sample = np.sort(np.concatenate(starts))
        cuts.append(f"--window :{max(int(sample[min(limit // 1100, len(sample) - 1)] - sample[0]), 1)}ns")
    return (
        f"{slices:,} slices need about {slices * _BYTES_PER_SLICE / 1e9:.1f} GB in Perfetto, which is too big for a "
        f"browser tab. To get a file that fits, run kprof convert with {' or '.join(cuts)}"
    )


def _first(sizes: Counter[int], limit: int) -> str | None:
    """Return the longest range of the lowest numbers that fits, with room to spare for a miscount."""
    numbers = sorted(sizes)
    count = int(np.searchsorted(np.cumsum([sizes[number] for number in numbers]), 0.95 * limit, "right"))
    return f"{numbers[0]}:{numbers[count - 1] + 1}" if count else None
