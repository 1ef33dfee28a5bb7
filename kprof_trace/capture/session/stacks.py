"""Draws where each thread is, for a job that is being stopped."""

from __future__ import annotations

import sys
import threading
import traceback
from pathlib import Path

from kprof_trace._native import raw_clock_ns
from kprof_trace.capture.session.source import Context
from kprof_trace.model.builder import PartBuilder
from kprof_trace.model.kinds import CATEGORY, DERIVED, Kind
from kprof_trace.model.part import Part
from kprof_trace.model.tracks import Role, Track, thread_title

_PACKAGE = str(Path(__file__).parents[2])
_SHOWN_SHARE = 50  # a stack is a moment, but is drawn over this fraction of the part so that it can be seen


def snapshot(context: Context, cause: str, since: int) -> Part:
    """Return a part in raw clock time. `since` is when the part began."""
    builder, frames, now = PartBuilder(), sys._current_frames(), raw_clock_ns()
    values = {DERIVED: f"the stack at {cause}, drawn with a length so that it can be seen"}
    for thread in threading.enumerate():
        if thread.ident in frames and not thread.name.startswith("kprof_trace"):
            tid = context.name_thread(thread)
            track = Track("", f"{thread_title(tid, context.thread_names[tid])} · stack at {cause}", Role.THREAD)
            for frame, line in reversed(list(traceback.walk_stack(frames[thread.ident]))):
                if not frame.f_code.co_filename.startswith(_PACKAGE):
                    name = f"{frame.f_code.co_filename}({line}): {frame.f_code.co_qualname}"
                    builder.add(track, CATEGORY[Kind.PYTHON], name, now - (now - since) // _SHOWN_SHARE, now, values)
    return builder.build(context.ledger)
