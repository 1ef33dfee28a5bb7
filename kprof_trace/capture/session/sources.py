"""Runs the sources of one recording, so that none can break the job or another source."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from kprof_trace.capture.process.imports import ImportWatcher
from kprof_trace.capture.session.options import RUNTIMES
from kprof_trace.capture.session.source import Context, Source
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason

_Result = TypeVar("_Result")


class Sources:
    """Each named source joins when its runtime is imported, at the stage that the others have reached."""

    def __init__(self, context: Context, own: dict[str, Source]) -> None:
        self._context = context
        self._running = dict(own)
        self._imports = ImportWatcher()
        self._started = self._watching = False
        self._lock = threading.RLock()

    def get(self, name: str) -> Source | None:
        return self._running.get(name)

    def warm_up(self) -> None:
        with self._lock:
            if not self._watching:
                self._watching = True
                for name in self._context.options.sources:
                    self._imports.when_imported(RUNTIMES[name], partial(self._join, name))
            self._each(lambda source: source.warm_up())

    def start(self) -> None:
        with self._lock:
            self.warm_up()
            self._started = True
            self._each(lambda source: source.start(), reverse=True)

    def can_stop(self) -> bool:
        return all(self._each(lambda source: source.can_stop()))

    def stop(self, last: bool) -> None:
        with self._lock:
            self._started = False
            self._each(lambda source: source.stop(last))

    def read(self) -> list[Part]:
        return self._each(lambda source: source.read())

    def close(self, forked: bool = False) -> None:
        self._watching = True
        self._imports.close()
        self._each(lambda source: source.abandon() if forked else source.close())
        self._running.clear()

    def _join(self, name: str) -> None:
        with self._lock:
            try:
                module = importlib.import_module(f"kprof_trace.capture.{name}.source")
                self._running[name] = module.create(self._context)
            except Exception as error:
                self._note(name, error)
            self._try(name, lambda source: source.warm_up())
            if self._started:
                self._context.clock.sample()
                self._try(name, lambda source: source.start())

    def _each(self, action: Callable[[Source], _Result], reverse: bool = False) -> list[_Result]:
        names = list(self._running)
        return [result for name in (names[::-1] if reverse else names) for result in self._try(name, action)]

    def _try(self, name: str, action: Callable[[Source], _Result]) -> list[_Result]:
        source = self._running.get(name)
        try:
            return [] if source is None else [action(source)]
        except Exception as error:
            self._note(name, error)
            try:
                self._running.pop(name).close()
            except Exception as second:
                self._note(name, second)
            return []

    def _note(self, name: str, error: Exception) -> None:
        self._context.ledger.add(Reason.SOURCE_FAILED, detail=f"{name}: {type(error).__name__}: {error}")
