"""What the trace of each known job must show."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from kprof_trace.api.trace import Trace
from kprof_trace.doctor.jobs import REPLAYS, RUN, SIZE
from kprof_trace.util.text import duration

Details = Mapping[str, Any]
CLOCK_SLACK_NS = 200_000
REPORT_IT = "Report this as a bug, with the output of kprof doctor --json."
_FIX_CUPTI = (
    "Run without nsys, ncu or DCGM profiling, since CUPTI serves one tool at a time. "
    "Check that the driver is as new as torch's build needs, and that this user may profile the GPU."
)
_FIX_CLOCKS = "Check that nothing sets the system clock, and that the driver is up to date. Durations still hold."


class Status(StrEnum):
    OK = "ok"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Check:
    job: str
    name: str
    status: Status
    cause: str | None = None
    remedy: str | None = None
    result: str | None = None  # what it found, if that is more than a yes


class Inspection:
    def __init__(self, job: str, trace: Trace, details: Details) -> None:
        self._job, self._trace, self._details = job, trace, details

    def checks(self) -> Iterator[Check]:
        by_job = {
            "host": self._host,
            "tinygrad": self._tinygrad,
            "torch cpu": self._torch_on_cpu,
            "recorder": self._recorder,
        }
        return by_job.get(self._job, self._script if self._job.startswith(RUN) else self._torch_on_device)()

    def _host(self) -> Iterator[Check]:
        ranges = self._rows("ranges", name="work")
        yield self._check("ranges and steps", len(ranges) == len(self._rows("steps")) == 1, "they are missing")
        yield self._clocks(ranges, [{"start_ns": self._details["began"], "end_ns": self._details["ended"]}])

    def _torch_on_cpu(self) -> Iterator[Check]:
        products = self._rows("kernels", name="aten::mm")
        yield self._check("kernels", len(products) == 1, f"{len(products)} matrix products of 1 were recorded")
        if products:
            yield self._check("shapes", products[0]["flops"] == 2 * SIZE**3, "the product's FLOPs are wrong")
            yield self._check("copies", bool(self._rows("operators", name="aten::copy_")), "the copy is missing")
            yield self._clocks(products, self._rows("ranges", name="product"))

    def _script(self) -> Iterator[Check]:
        is_on_cpu = self._job == f"{RUN}cpu"
        kernels = [row for row in self._rows("kernels") if (row["device"] == "CPU") == is_on_cpu]
        yield self._check("kernels", bool(kernels), "none was recorded", REPORT_IT if is_on_cpu else _FIX_CUPTI)
        if kernels:
            is_joined = any(row["operator"] == "aten::mm" for row in kernels)
            yield self._check("operators", is_joined, "the product's kernel is not joined to its operator")
        has_events = self._details["own_events"] > 0
        yield self._check("the job's own profiler", has_events, "it recorded nothing on the device")

    def _recorder(self) -> Iterator[Check]:
        yield Check(self._job, "build", Status.OK)
        products = len(self._rows("operators", name="aten::mm"))
        yield self._check("flight recorder", products == 1, f"{products} matrix products of 1 were kept")

    def _torch_on_device(self) -> Iterator[Check]:
        kernels = self._rows("kernels", kind="kernel")
        yield self._check("kernels", bool(kernels), "the device gave no records", _FIX_CUPTI)
        if not kernels:
            return
        sizes = [copy["bytes"] for copy in self._rows("copies", kind="copy")]
        yield self._check("copies", 4 * SIZE**2 in sizes, f"no copy of {4 * SIZE**2:,} bytes was recorded", _FIX_CUPTI)
        products = [kernel for kernel in kernels if kernel["operator"] == "aten::mm"]
        targets = {arrow["target_start_ns"] for arrow in self._rows("arrows")}
        is_joined = bool(products) and all(kernel["start_ns"] in targets for kernel in products)
        yield self._check("arrows", is_joined, "the product's kernel is not joined to its launch", _FIX_CLOCKS)
        if self._job.startswith("torch cuda"):
            replays = len(self._rows("graphs"))
            remedy = "Kernels in graphs need a driver for CUDA 12 or later."
            yield self._check("graph replay", replays == REPLAYS, f"{replays} of {REPLAYS} were recorded", remedy)
        yield self._clocks(kernels, self._rows("ranges", name="work", kind="range"))
        if self._details.get("has_stream"):
            ranges = self._rows("ranges", name="product")
            if timed := [row for row in ranges if "stream · " in row["track"] or "CUDA" in row["track"]]:
                yield self._clocks(products, timed, "stream clock")
            else:
                remedy = "Install kprof_trace with its cuda extra."
                yield Check(self._job, "stream clock", Status.SKIPPED, "the range could not be timed", remedy)

    def _tinygrad(self) -> Iterator[Check]:
        kernels = self._rows("kernels")
        if not kernels and self._details["backend"] in ("CPU", "PYTHON", "CUDA", "CL"):
            cause = f"its {self._details['backend']} back end gives no kernel times"
            yield Check(self._job, "kernels", Status.SKIPPED, cause, "On a CPU set HCQ2=1, and on NVIDIA DEV=NV.")
            return
        yield self._check("kernels", bool(kernels), "none was recorded", "tinygrad 0.14 is known to work.")
        if kernels:
            yield self._check("arrows", bool(self._rows("arrows")), "no kernel is joined to its launch")
            yield self._clocks(kernels, self._rows("ranges", name="work", kind="range"))

    def _clocks(self, inner: list[Details], outer: list[Details], name: str = "clocks") -> Check:
        """Check that two clocks agree: `inner` is known to have run inside `outer`, and each has its own clock."""
        if not inner or not outer:
            return Check(self._job, name, Status.SKIPPED, "there is nothing to compare")
        error = max(max(outer[0]["start_ns"] - row["start_ns"], row["end_ns"] - outer[0]["end_ns"], 0) for row in inner)
        return self._check(name, error <= CLOCK_SLACK_NS, f"they disagree by {duration(error)}", _FIX_CLOCKS)

    def _check(self, name: str, holds: bool, cause: str, remedy: str = REPORT_IT) -> Check:
        if holds:
            return Check(self._job, name, Status.OK)
        notes = [note.message for note in self._trace.notes if note.severity in ("loss", "warning")]
        return Check(self._job, name, Status.FAILED, "; ".join([cause, *notes]), remedy)

    def _rows(self, table: str, **wanted: str) -> list[Details]:
        return rows_of(self._trace, table, **wanted)


def rows_of(trace: Trace, table: str, **wanted: str) -> list[Details]:
    columns = trace.table(table)
    rows = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    return [row for row in rows if all(row[key] == value for key, value in wanted.items())]
