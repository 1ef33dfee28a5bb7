"""What `summary` and `compare` both ask about a language model's batches."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from kprof_trace.model.columns import Ids, Times, spread
from kprof_trace.model.part import Part


class Phase(IntEnum):
    PREFILL = 0
    DECODE = 1
    MIXED = 2  # its kernels cannot be split between the two


def phases(part: Part) -> Ids:
    found = part.batches
    return np.select([found.decode_tokens == 0, found.prefill_tokens == 0], [Phase.PREFILL, Phase.DECODE], Phase.MIXED)


def gaps(part: Part) -> Times:
    """Return the time from the end of all earlier batches to the start of each, which for the first is 0."""
    start = part.events.start[part.batches.row] + part.batches.delay
    order = np.argsort(start, kind="stable")
    ended = np.maximum.accumulate((start + part.batches.time)[order])
    return spread(order, np.maximum(start[order] - np.append(start[order][:1], ended[:-1]), 0), len(start))
