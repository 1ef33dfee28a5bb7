"""Keeps the garbage collector away from the objects that were made before the loop."""

from __future__ import annotations

import gc

from kprof_trace.tuning.agent.source import SetUp
from kprof_trace.tuning.fixes.fix import Fix


class GcFreeze(Fix):
    id = "gc-freeze"
    title = "Hide long-lived objects from the garbage collector"

    def before_loop(self, set_up: SetUp) -> None:
        gc.freeze()
        self.edits.append(set_up.adding("gc.freeze()", needs="gc"))
