"""Loads batches in worker processes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from kprof_trace.tuning.fixes.loaders import LoaderFix
from kprof_trace.tuning.protocol import Facts

_USUAL, _SPARE = 4, 1.25
_MOST_BEYOND_CORES = 8  # workers that wait for storage need no core


class LoaderWorkers(LoaderFix):
    id = "loader-workers"
    title = "Load batches in worker processes"
    does_nothing = (
        "no DataLoader has fewer workers than that, but for those of iterable datasets, which each worker would repeat"
    )
    takes_number = True
    changes_random_stream = True

    @classmethod
    def choose_number(cls, job: Facts, share: float | None) -> int | None:
        """Together the workers must make a batch in the time that the rest of a step takes."""
        if share is None:
            return _USUAL
        needed = math.ceil(_SPARE * max(job.loader_workers, 1) / max(1 - share, 0.01) - (not job.loader_workers))
        return min(max(needed, 2), max(job.cores, _MOST_BEYOND_CORES))

    @classmethod
    def reachable_share(cls, job: Facts, share: float, number: int | None) -> float:
        """The finding takes every batch to be ready, and too few workers cannot do that."""
        return min(share, max(1 - (job.loader_workers or share) / (number or _USUAL), 0))

    def changes(self, given: Mapping[str, Any]) -> dict[str, object]:
        from torch.utils.data import IterableDataset

        workers = self.number or _USUAL
        if isinstance(given.get("dataset"), IterableDataset) or given.get("num_workers", 0) >= workers:
            return {}
        # Persistent workers would keep their first copy of the dataset, and so miss a `set_epoch`.
        return {"num_workers": workers}
