"""The registry of fixes. Each is one module with a subclass of `fix.Fix`, and one line here."""

from __future__ import annotations

from collections.abc import Iterable
from pkgutil import resolve_name

from kprof_trace.errors import TraceError
from kprof_trace.tuning.fixes.fix import Fix
from kprof_trace.tuning.protocol import Settings

# They are applied in this order, and those that no finding asks for are tried in it.
_CLASSES = (
    "anomaly_off:AnomalyOff",
    "async_launch:AsyncLaunch",
    "no_empty_cache:NoEmptyCache",
    "loader_workers:LoaderWorkers",
    "pin_memory:PinMemory",
    "fused_optimizer:FusedOptimizer",
    "gc_freeze:GcFreeze",
    "sdpa:Sdpa",
    "threads:Threads",
    "malloc:Malloc",
    "channels_last:ChannelsLast",
    "cudnn_benchmark:CudnnBenchmark",
    "tf32:Tf32",
    "autocast:Autocast",
    "cuda_graphs:CudaGraphs",
    "compile:Compile",
)
FIXES: dict[str, type[Fix]] = {kind.id: kind for kind in (resolve_name(f"{__name__}.{name}") for name in _CLASSES)}


def parse(items: Iterable[str], option: str) -> Settings:
    """Read ids such as "compile" and "loader-workers=4"."""
    settings: Settings = {}
    for item in filter(None, items):
        name, has_number, number = (piece.strip() for piece in item.lower().replace("_", "-").partition("="))
        if name not in FIXES:
            raise TraceError(f"{option}: there is no fix {item!r}; the fixes are {', '.join(FIXES)}")
        if has_number and not FIXES[name].takes_number:
            raise TraceError(f"{option}: {name} takes no number")
        if has_number and not (number.isdecimal() and 0 < int(number) <= 1024):
            raise TraceError(f"{option}: {item!r} needs a number from 1 to 1,024, as in {name}=4")
        settings[name] = int(number) if has_number else None
    if not settings:
        raise TraceError(f"{option}: no fix is named; the fixes are {', '.join(FIXES)}")
    return settings
