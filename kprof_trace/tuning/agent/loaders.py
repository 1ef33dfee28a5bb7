"""Counts the batches that the DataLoaders' workers have made ahead."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from kprof_trace.capture.process.patches import Patches
from kprof_trace.tuning.protocol import Prefetch


class Loaders:
    def __init__(self) -> None:
        self._iterators = weakref.WeakSet[Any]()

    def watch_torch(self) -> None:
        from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

        def start(original: Callable[..., None], *arguments: Any) -> None:
            original(*arguments)
            self._iterators.add(original.__self__)  # type: ignore[attr-defined]

        Patches().wrap(_MultiProcessingDataLoaderIter, "__init__", start)

    @property
    def workers(self) -> int:
        return max((one._num_workers for one in self._iterators), default=0)

    def prefetch(self) -> Prefetch:
        """A batch is ready once it is in the queue, or has been taken from there before its turn."""
        running = [one for one in self._iterators if not one._shutdown]
        early = sum(len(task) == 2 for one in running for task in one._task_info.values())
        most = sum(one._num_workers * one._prefetch_factor for one in running)
        return Prefetch(most, early + sum(one._data_queue.qsize() for one in running))
