"""Applies fixes to the job in this process."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from typing import Any

from kprof_trace.capture.process.announce import say
from kprof_trace.capture.process.imports import ImportWatcher
from kprof_trace.tuning import fixes
from kprof_trace.tuning.agent.models import Model, Models
from kprof_trace.tuning.agent.source import SetUp
from kprof_trace.tuning.edits import Edit
from kprof_trace.tuning.protocol import Plan, Settings


class Fixing:
    def __init__(
        self,
        settings: Settings,
        on_begin: Callable[[], None] = lambda: None,
        on_return: Callable[[Model, Any], None] = lambda *_: None,
    ) -> None:
        # The registry's order holds, so that a model is compiled after its other fixes.
        self._fixes = [kind(settings[name]) for name, kind in fixes.FIXES.items() if name in settings]
        self.models = Models(self._on_model, on_return)
        self._on_begin, self._has_begun = on_begin, False
        for fix in self._fixes:
            fix.at_start()
        ImportWatcher().when_imported("torch", self._on_torch)

    @property
    def edits(self) -> dict[str, list[Edit]]:
        return {fix.id: list(dict.fromkeys(fix.edits)) for fix in self._fixes if fix.edits}

    def begin(self, set_up: SetUp | None = None) -> None:
        """The job's loop has begun: it calls its first model, or, if it has none, ends a step."""
        if not self._has_begun:
            self._has_begun = True
            self._on_begin()
            for fix in self._fixes:
                fix.before_loop(set_up := set_up or SetUp())

    def _on_torch(self) -> None:
        self.models.watch()
        for fix in self._fixes:
            fix.on_torch()

    def _on_model(self, model: Model) -> None:
        self.begin(model.set_up)
        for fix in self._fixes:
            fix.on_model(model)


def start_here(settings: Settings) -> None:
    """Apply fixes to the job in this process, and in those that it starts."""
    os.environ.update(Plan(settings).variables(os.environ))
    atexit.register(_tell_of_idle_fixes, Fixing(settings), settings, os.getpid())


def _tell_of_idle_fixes(fixing: Fixing, settings: Settings, pid: int) -> None:
    """A launcher calls no model, and cannot know what the fixes did in its ranks."""
    if os.getpid() == pid and fixing.models.found:
        for name in settings.keys() - fixing.edits.keys():
            say(f"the fix {name} had no effect: {fixes.FIXES[name].does_nothing}")
