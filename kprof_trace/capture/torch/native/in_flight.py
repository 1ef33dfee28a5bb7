"""Sends torch's operators to the flight recorder's ring.

Scopes that torch opens only for a profiler stay closed, since they cost each compiled kernel's launch some Python.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from kprof_trace.capture.process.announce import say
from kprof_trace.capture.process.patches import Patches
from kprof_trace.capture.session.source import Context, Source
from kprof_trace.capture.torch import accelerators, engines
from kprof_trace.capture.torch.native.log import Channel, Log
from kprof_trace.model.reasons import Reason


class OperatorsInFlight(Source):
    def __init__(self, context: Context, ring: int, on_news: Callable[..., None]) -> None:
        """`on_news` is called when the process may have learnt its rank, has a new note, or starts an accelerator."""
        super().__init__(context)
        self._on_news, self._patches = on_news, Patches()
        self._log: Log | None = None
        if isinstance(found := engines.recorder(context.options), str):
            context.ledger.add(Reason.NO_NATIVE_RECORDER, detail=found)
            say(f"keep_last will keep no operators, because {found}")
        else:
            self._log = Log(found, Channel.FLIGHT, shapes=context.options.shapes, ring=ring)
        with contextlib.suppress(KeyError):  # a job may hang before its first step
            self._patches.wrap(sys.modules["torch.distributed.distributed_c10d"], "_update_default_pg", self._on_group)
        accelerators.watch_for_start()
        accelerators.listeners.append(self._on_device_start)
        on_news(offloads=accelerators.in_use() is not None)

    def close(self) -> None:
        self._patches.undo()
        with contextlib.suppress(ValueError):
            accelerators.listeners.remove(self._on_device_start)
        if log := self._log:
            self._log = None
            log.stop()

    def _on_device_start(self, device: str) -> None:
        with contextlib.suppress(Exception):
            self._on_news(offloads=True)

    def _on_group(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        with contextlib.suppress(Exception):
            self._on_news()
        return result
