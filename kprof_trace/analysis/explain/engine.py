"""Decides which candidates to report: it simulates each fix, and applies the rules' thresholds and precedence."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kprof_trace.analysis import stalls
from kprof_trace.analysis.compare import series
from kprof_trace.analysis.explain import savings
from kprof_trace.analysis.explain.candidates import Candidate, naming
from kprof_trace.analysis.explain.graph.assembly import JobGraph
from kprof_trace.analysis.explain.graph.part_graph import Change
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Topic
from kprof_trace.model.number_sets import format_runs
from kprof_trace.model.reasons import Reason
from kprof_trace.util.text import listing

_NAMED_RANK_SHARE = 0.25  # a finding names the ranks that have this share of the most affected rank's time
_ABSENT = 0.02  # of its worst step, below which a finding counts as absent from a step
_MAX_STEPS_LISTED = 3


@dataclass(frozen=True)
class FindingRow:
    id: str
    kind: str
    title: str
    evidence: str
    evidence_ns: int  # the time that it covers
    advice: str
    code: str | None  # the line to write
    fix: str | None
    saving_ns: int | None  # of the run
    saving_ns_per_step: int | None  # in the long run
    assumes: str | None  # what the simulation took the fix to do
    ranks: list[int]
    range: str | None
    line: str | None
    module: str | None
    caveat: str | None
    manual: str  # its entry in the manual


def run(rules: Sequence[Rule[Any]], context: Context) -> list[Finding[Any]]:
    """Return the findings to report, by topic and then by saving."""
    rules = (
        [rule for rule in rules if rule.topic is Topic.EVENT and rule.kind == "memory"]
        if context.has_only_memory
        else rules
    )
    detected = (found for rule in rules if rule.applies(context) for found in _detect(rule, context))
    worthwhile = [found for found in detected if _simulate(found, context)]
    worthwhile.sort(key=lambda found: (found.topic.value, -(found.saving_ns or 0), -found.evidence.time_ns))
    findings = [found for found in worthwhile if not _is_symptom(found, worthwhile, context)]
    for found in findings:
        found.period = _period(context.job, found.evidence.by_step)
    for found in list(findings):
        if found in findings and (cause := found.rule.find_cause(found, findings)):
            found.cause, found.period, found.evidence.location = cause, cause.period, cause.evidence.place
            findings.remove(cause)
    reported: list[Finding[Any]] = []
    for found in findings:
        if not any(_are_one_problem(found, larger) for larger in reported):
            reported.append(found)
    for found in list(reported):
        earlier = [at for at, other in enumerate(reported) if found.rule.listed_after(found, other)]
        if earlier and earlier[-1] > reported.index(found):
            reported.remove(found)
            reported.insert(earlier[-1], found)
    return reported


def _detect(rule: Rule[Any], context: Context) -> Iterator[Finding[Any]]:
    job, by_subject = context.job, defaultdict(list)
    for index, subgraph in enumerate(job.subgraphs):
        for candidate in subgraph.candidates[rule.id]:
            by_subject[candidate.subject].append((index, candidate))
    for subject, parts in by_subject.items():
        yield _merge(rule, job, subject, parts)
    for candidate in rule.detect_in_job(context, [subgraph.observations[rule.id] for subgraph in job.subgraphs]):
        yield Finding(**vars(candidate), rule=rule, is_summed=False)


def _merge(rule: Rule[Any], job: JobGraph, subject: str, parts: list[tuple[int, Candidate[Any]]]) -> Finding[Any]:
    """Merge candidates, each with its subgraph's index. The change covers every rank, the evidence only those named."""
    times = Counter[int]()
    for index, part in parts:
        times[job.subgraphs[index].rank] += part.evidence.time_ns
    least = _NAMED_RANK_SHARE * max(times.values())
    ranks = {rank for rank, time in times.items() if time >= least}
    seen = [part.evidence for index, part in parts if job.subgraphs[index].rank in ranks]
    changes = [(index, part.change) for index, part in parts if part.change is not None]
    change = job.change(changes) if changes else None
    return Finding(seen[0].total(seen), change, subject, sorted(ranks), rule=rule, is_summed=True)


def _simulate(found: Finding[Any], context: Context) -> bool:
    """Fill in a finding's saving, and return whether it is worth reporting.

    A simulation takes time in proportion to the whole graph, so it is skipped where an upper bound settles the matter.
    Few of a rule's candidates get past that, however many there are, since each needs its share of the critical path.
    """
    if found.change is None:
        return True
    job, threshold = context.job, found.rule.threshold(found, context)
    needed = 1 if found.rule.report_anyway(found, context) else threshold
    if job.max_saving(found.change) < needed:
        return False
    total, per_step = savings.of_change(context, found.change, found.evidence.by_step)
    found.is_minor = total < threshold
    if found.rule.knows_saving(found) and not context.lacks_gpu:  # that GPU may have been busy meanwhile
        found.saving_ns, found.saving_ns_per_step = total, per_step
        scale = found.rule.most_saved(found, context) * context.length_ns / max(total, 1)
        if scale < 1:
            found.change = Change.rounded(found.change.edge, scale * found.change.by, found.change.interval)
            found.saving_ns = round(scale * total) or None
            found.saving_ns_per_step = round(scale * (per_step or 0)) or None
    return total >= needed


def combined_saving(found: Sequence[Finding[Any]], context: Context) -> savings.Saving | None:
    """Return the saving of all the fixes whose own saving is known, if there are any."""
    known = [one for one in found if one.change is not None and one.saving_ns is not None]
    if not known:
        return None
    by_step = sum((one.evidence.by_step for one in known), Counter[int]())
    if not all(one.evidence.by_step for one in known):
        by_step.clear()
    change = Change.together([one.change for one in known if one.change is not None], context.job.edges.min_ns)
    total, per_step = savings.of_change(context, change, by_step)
    # What a fix only hides behind other work still takes its time once that work is shorter.
    if hidden_ns := max(one.evidence.hidden_ns / len(one.ranks) for one in known):
        room = max(1 - hidden_ns / context.length_ns, 0)
        total = min(total, round(room * context.length_ns))
        per_step = per_step and min(per_step, round(room * (context.job.baseline.step_ns or 0)))
    steady = [one.saving_ns_per_step for one in known if one.saving_ns_per_step is not None]
    if per_step is not None and len(steady) < len(known):  # what happens once must not come back as a mean
        per_step = min(per_step, sum(steady))
    # Rare stalls are told from steady costs for each finding alone, so the whole could come out below its largest part.
    largest = max(one.saving_ns or 0 for one in known)
    return savings.Saving(max(total, largest), max(per_step or 0, *steady) if steady else None)


def _supersedes(found: Finding[Any], other: Finding[Any]) -> bool:
    is_listed = other.rule.id in found.rule.supersedes or other.topic in found.rule.supersedes
    return is_listed and found.rule.can_cause(other)


def _are_one_problem(found: Finding[Any], other: Finding[Any]) -> bool:
    return _supersedes(found, other) and _supersedes(other, found) and found.subject == other.subject


def _is_symptom(found: Finding[Any], others: list[Finding[Any]], context: Context) -> bool:
    """Whether other findings supersede this one, and their fixes leave it too little to save."""
    causes = [one for one in others if _supersedes(one, found) and not _supersedes(found, one) and not one.is_minor]
    fixes = [cause.change for cause in causes if cause.change is not None]
    if not causes or len(fixes) < len(causes) or found.change is None:
        return bool(causes)
    fixed, also_this = (context.job.simulate(Change.together(changes)) for changes in (fixes, [*fixes, found.change]))
    return fixed.span_ns - also_this.span_ns < found.rule.threshold(found, context)


def _period(job: JobGraph, by_step: Counter[int]) -> int | None:
    """Return the number of steps between a finding's worst stalls, if they are regular."""
    numbers = job.step_numbers.tolist()
    if not numbers:
        return None
    times = np.array([by_step[number] for number in numbers], float)
    worst = np.flatnonzero(times > max(times.max() / 2, stalls.threshold(times.tolist())))
    gaps = set(np.diff(worst).tolist())
    if len(worst) == 2 and (np.median(times) > _ABSENT * times.max() or times.sum() > 2 * times[worst].sum()):
        return None  # it is in every step, and any two slow steps are some number apart
    if len(gaps) == 1 and 1 not in gaps:
        gap = int(gaps.pop())
        return gap if worst[0] <= gap and len(times) - worst[-1] <= gap else None  # it must hold all through
    return series.period_of(times) if len(worst) > 2 else None


def row_of(found: Finding[Any], context: Context) -> FindingRow:
    """Add what every finding says to its rule's own words: the ranks, the steps, and whether events were lost."""
    rule, steps = found.rule, sorted(found.evidence.by_step)
    with naming(context.short_names):
        title, evidence, advice, assumes, caveat, code = rule.describe(found, context)
    if found.is_summed:
        is_everywhere = len(found.ranks) == context.rank_count
        if not is_everywhere:
            title += f", on rank {listing(format_runs(found.ranks), 4)}"
        if len(found.ranks) > 1:
            evidence += " That is over all ranks." if is_everywhere else " That is over those ranks."
    if found.period:
        title += f", every {found.period} steps"
    elif rule.lists_steps and 0 < len(steps) <= _MAX_STEPS_LISTED:
        evidence += f" It is in step {listing(steps)}."
    dropped = [reason for reason in context.losses if reason != Reason.RANK_MISSING.code]
    if context.losses and rule.topic is Topic.SPEED:
        lacks = f"The profiler dropped events ({listing(dropped, 3)})" if dropped else "Some ranks have no trace here"
        caveat = f"{lacks}, so this may be wrong. {caveat or ''}".rstrip()
    return FindingRow(
        id=rule.id,
        manual=f"docs/findings.md#{rule.id}",
        kind=rule.kind,
        title=title,
        evidence=evidence,
        evidence_ns=found.evidence.covered_ns,
        advice=advice,
        code=code,
        fix=rule.fix_of(found, context),
        saving_ns=found.saving_ns,
        saving_ns_per_step=found.saving_ns_per_step,
        assumes=assumes,
        ranks=found.ranks,
        **found.evidence.place._asdict(),
        caveat=caveat,
    )
