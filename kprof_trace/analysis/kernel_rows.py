"""The summary's table of kernels."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kprof_trace.analysis.work import COMPUTE, KIND_NAMES, Work, exact_sum
from kprof_trace.model.columns import Column, groups
from kprof_trace.model.timeline import Device

KEYS = (
    *("name", "kind", "calls", "total_ns", "typical_ns", "share", "bytes", "flops", "bytes_per_s", "flops_per_s"),
    *("percent_of_peak", "far_from_peak", "estimated", "implausible", "known_bytes", "known_flops"),
)
_LONG_SHARE, _FAR_PERCENT = 0.05, 30


@dataclass
class _Amount:
    """Bytes or FLOPs, over the calls for which they are known."""

    total: int = 0
    time: int = 0
    calls: int = 0
    ideal_time: float | None = 0.0  # at the devices' peaks

    def add(self, amounts: Column, durations: Column, peak: float | None) -> None:
        known = amounts >= 0
        if known.any():
            total = exact_sum(amounts[known])
            self.total, self.time = self.total + total, self.time + exact_sum(durations[known])
            self.calls += int(known.sum())
            self.ideal_time = self.ideal_time + total / peak * 1e9 if peak and self.ideal_time is not None else None

    @property
    def rate(self) -> float | None:
        return self.total / self.time * 1e9 if self.time else None

    @property
    def percent(self) -> float | None:
        return 100 * self.ideal_time / self.time if self.time and self.ideal_time is not None else None


@dataclass
class _Kernel:
    kind: int = COMPUTE
    durations: list[Column] = field(default_factory=list)
    bytes: _Amount = field(default_factory=_Amount)
    flops: _Amount = field(default_factory=_Amount)
    shared: int = 0
    estimated: bool = False
    implausible: bool = False


class KernelRows:
    def __init__(self) -> None:
        self._kernels: dict[str, _Kernel] = defaultdict(_Kernel)

    def add(self, names: Column, text: Any, work: Work, device: Device) -> None:
        """`names` are ids that `text` spells."""
        for name, members in groups(names):
            kernel, calls = self._kernels[text(name)], work.take(members)
            kernel.kind = max(kernel.kind, int(calls.kind.max()))
            kernel.durations.append(calls.duration)
            kernel.bytes.add(calls.bytes, kernel.durations[-1], device.peak_bytes_per_s)
            kernel.flops.add(calls.flops, kernel.durations[-1], device.peak_flops)
            kernel.shared += int(calls.shared.sum())
            kernel.estimated |= bool(calls.estimated.any())
            kernel.implausible |= bool(calls.implausible.any())

    def rows(self, all_work_ns: int) -> list[dict[str, Any]]:
        rows = [_row(name, kernel, all_work_ns) for name, kernel in self._kernels.items()]
        return sorted(rows, key=lambda row: (-row["total_ns"], row["name"]))


def _row(name: str, kernel: _Kernel, all_work_ns: int) -> dict[str, Any]:
    durations = np.concatenate(kernel.durations)
    total = exact_sum(durations)
    share = total / all_work_ns if all_work_ns else None
    amounts = {"bytes": kernel.bytes, "flops": kernel.flops}
    # A kernel is as near its limit as it is to the nearer one. Without the FLOP limit, a GEMM cannot be judged.
    percents = [amount.percent for amount in amounts.values() if amount.total]
    percent = None if not percents or percents[-1] is None else max(filter(None, percents), default=None)
    judged = percent is not None and None not in percents and kernel.kind == COMPUTE
    row = {
        "name": name,
        "kind": KIND_NAMES[kernel.kind],
        "calls": len(durations),
        "total_ns": total,
        "typical_ns": round(float(np.median(durations))),
        "share": share,
        "percent_of_peak": percent,
        "far_from_peak": judged and (share or 0) >= _LONG_SHARE and (percent or 0) < _FAR_PERCENT,
        "estimated": kernel.estimated and bool(kernel.bytes.calls or kernel.flops.calls),
        "implausible": kernel.implausible,
    }
    for key, amount in amounts.items():
        # With some calls unknown there is no total, but the known ones still give a rate.
        row[f"known_{key}"] = amount.total if amount.calls else None
        row[key] = row[f"known_{key}"] if amount.calls + kernel.shared >= len(durations) else None
        row[f"{key}_per_s"] = amount.rate
    return {key: row[key] for key in KEYS}
