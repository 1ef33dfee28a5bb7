"""Compares what two runs computed, step by step."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

Values = Sequence[Sequence[float]]  # for each step, its losses or a sample of its outputs


def error(original: Values, other: Values) -> float | None:
    """Return the largest difference in a step, over the original's usual size, or None if there is nothing to compare.

    A loss may pass through zero, so no step is measured against its own size.
    """
    differences, sizes = [], []
    for old, new in ((np.array(old), np.array(new)) for old, new in zip(original, other, strict=False)):
        if len(old) != len(new) or (np.isfinite(old) != np.isfinite(new)).any():
            return math.inf
        old, new = old[np.isfinite(old)], new[np.isfinite(new)]
        if len(old):
            differences.append(math.hypot(*(new - old)))
            sizes.append(math.hypot(*old))
    if not any(sizes):
        return math.inf if any(differences) else None
    return max(differences) / float(np.mean(sizes))
