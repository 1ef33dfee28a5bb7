"""What is said of a job that hangs in a collective."""

from __future__ import annotations

from collections.abc import Iterable

from kprof_trace.analysis.explain.hangs import Hang, RankInHang
from kprof_trace.model.number_sets import spell_runs
from kprof_trace.report.findings import Finding
from kprof_trace.text import duration, listing

_ABSENT_SHOWN = 4


def finding(hang: Hang) -> Finding:
    which = hang.collective + (f" number {hang.number} of group {hang.group}" if hang.number is not None else "")
    absent = [one.rank for one in hang.absent]
    if absent:
        cause, advice = f"{_ranks(absent)} never arrived", "Find why that rank took another path, or what it waits for."
    elif hang.unseen:
        cause, advice = "every rank that was given is in it", f"Dump {_ranks(hang.unseen)} too."
    else:
        cause, advice = "every rank is in it", "Check that all give it the same group and sizes, and check the network."
    evidence = [f"{_ranks(hang.waiting).capitalize()} came to it up to {duration(hang.waited_ns)} before the end."]
    evidence += map(_whereabouts, hang.absent[:_ABSENT_SHOWN])
    caveats = [f"There is no trace of the end of {_ranks(hang.unseen)}."] * bool(hang.unseen)
    if absent and hang.group is None and len(absent) + len(hang.waiting) > 2:
        caveats.append("The trace does not name the collective's group, so a rank that is not in it may be no member.")
    return Finding(
        kind="hang",
        title=f"The job hangs in {which}: {cause}",
        evidence=" ".join(evidence),
        advice=advice,
        saving_ns=hang.waited_ns,
        saving_ns_per_step=None,
        assumes="nothing hung",
        ranks=absent or hang.waiting,
        range=None,
        line=None,
        module=None,
        caveat=" ".join(caveats) or None,
    )


def _whereabouts(one: RankInHang) -> str:
    if one.collective:
        return f"Rank {one.rank} is in {one.collective} instead."
    return f"Rank {one.rank} is in {one.doing or 'no operator or range'}."


def _ranks(numbers: Iterable[int]) -> str:
    listed = list(numbers)
    return f"rank{'s' * (len(listed) > 1)} {listing(spell_runs(listed), 6)}"
