"""Lets a script print its own steady step time, by which `benchmarks.tuning` checks what `kprof tune` claims."""

import atexit
import os
import time

_ENDS: list[float] = []
_WARM_UP_STEPS = 6


def tick() -> None:
    _ENDS.append(time.perf_counter())


@atexit.register
def _report() -> None:
    if len(_ENDS) > _WARM_UP_STEPS and os.environ.get("RANK", "0") == "0":
        print(f"\nstep_seconds {(_ENDS[-1] - _ENDS[_WARM_UP_STEPS - 1]) / (len(_ENDS) - _WARM_UP_STEPS)}")
