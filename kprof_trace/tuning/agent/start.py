"""Starts the agent in a new Python process."""

from __future__ import annotations

import json
import os

from kprof_trace.tuning.agent import raw_writers, trackers
from kprof_trace.tuning.protocol import VARIABLE, Plan


def start_in_new_interpreter() -> None:
    """A command that is timed whole gets only what contains it, so this imports no more than it must."""
    plan = Plan(*json.loads(os.environ[VARIABLE]))
    if plan.is_trial:
        trackers.silence()
        raw_writers.redirect()
    if plan.address:
        from kprof_trace.tuning.agent.turns import Turns

        Turns(plan, plan.address)
    elif plan.fixes:
        from kprof_trace.tuning.agent.fixing import Fixing

        Fixing(plan.fixes)
