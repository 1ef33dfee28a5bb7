"""Compares what our collector and Kineto record of one job on this machine's GPU. If they agree, `auto` uses ours."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kprof_trace.api.trace import Trace, load
from kprof_trace.capture.collectors.cupti import trust
from kprof_trace.doctor.checks import CLOCK_SLACK_NS, REPORT_IT, Check, Details, Status, rows_of
from kprof_trace.doctor.jobs import ENGINES, kineto_path
from kprof_trace.model.reasons import Reason
from kprof_trace.util.text import duration, listing

_TIME_TOLERANCE = 0.25  # of the summed time of the kernels, which are a few microseconds each


def checks(path: Path, details: Details) -> Iterator[Check]:
    ours, kinetos = load(path), load(kineto_path(path))
    if unusable := [note.detail for note in ours.notes if note.reason == Reason.CUPTI_UNUSABLE.code]:
        yield Check(ENGINES, "agreement", Status.SKIPPED, unusable[0], "Kineto records the GPU, at a higher cost.")
        return
    differences = list(differences_between(ours, kinetos))
    try:
        trust.record(do_agree=not differences)
        result = "from now on engine='auto' uses our collector, with this driver and this torch"
    except OSError as error:
        result = f"the cache cannot be written ({error.strerror}), so engine='auto' still uses Kineto"
    if differences:
        yield Check(ENGINES, "agreement", Status.FAILED, "; ".join(differences), f"'auto' uses Kineto. {REPORT_IT}")
    else:
        yield Check(ENGINES, "agreement", Status.OK, result=result)
    plain, native, kineto = (details["launch_ns"][engine] for engine in ("none", "native", "kineto"))
    added = f"our engine adds {duration(max(native - plain, 0))}, and Kineto {duration(max(kineto - plain, 0))}"
    yield Check(ENGINES, "cost", Status.OK, result=f"an operator with one launch takes {duration(plain)}; {added}")


def differences_between(ours: Trace, kinetos: Trace) -> Iterator[str]:
    new = (note for note in ours.notes if note.reason not in {other.reason for other in kinetos.notes})
    if serious := [note.message for note in new if note.severity in ("loss", "warning")]:
        yield f"our recording has a note: {serious[0]}"
    found, wanted = _contents(ours), _contents(kinetos)
    for noun in wanted:
        if not wanted[noun]:
            yield f"Kineto recorded no {noun}"
        elif odd := (found[noun] - wanted[noun]) + (wanted[noun] - found[noun]):
            yield f"their {noun} differ, in {listing(sorted({key[0][:60] for key in odd}), 2)}"
    kernels, theirs = (rows_of(trace, "kernels") for trace in (ours, kinetos))
    own_ns, their_ns = (sum(row["duration_ns"] for row in rows) for rows in (kernels, theirs))
    if abs(own_ns - their_ns) > _TIME_TOLERANCE * their_ns:
        yield f"the kernels take {duration(own_ns)} by ours, and {duration(their_ns)} by Kineto"
    (work,) = rows_of(ours, "ranges", name="work", kind="range")
    error = max((max(work["start_ns"] - row["start_ns"], row["end_ns"] - work["end_ns"]) for row in kernels), default=0)
    if error > CLOCK_SLACK_NS:
        yield f"our GPU times are {duration(error)} off the CPU's clock"


def _contents(trace: Trace) -> dict[str, Counter[tuple[Any, ...]]]:
    """Only what happens in the range counts, since Kineto also records the wait with which a recording ends."""
    (work,) = rows_of(trace, "ranges", name="work", kind="range")
    waits = (row for row in rows_of(trace, "events", kind="wait") if row["start_ns"] < work["end_ns"])
    return {
        "kernels": Counter(
            (row["name"], row["operator"], str(row["args"].get("grid"))) for row in rows_of(trace, "kernels")
        ),
        "copies": Counter((row["name"], row["bytes"]) for row in rows_of(trace, "copies")),
        "waits": Counter((row["name"], row["args"].get("stream")) for row in waits),
        "operators": Counter((row["name"],) for row in rows_of(trace, "operators")),
    }
