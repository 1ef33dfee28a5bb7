"""The job died: of an error, a signal or an exit status, or with no warning."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kprof_trace.analysis.explain import out_of_memory
from kprof_trace.analysis.explain.candidates import Candidate, Evidence, short
from kprof_trace.analysis.explain.graph.last_moment import Ending
from kprof_trace.analysis.explain.graph.survey import Survey
from kprof_trace.analysis.explain.locations import SourceLocation
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text, Topic
from kprof_trace.knowledge.allocators import is_out_of_memory, without_figures
from kprof_trace.model.fields import Ended
from kprof_trace.model.machine import Gauge
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.number_sets import format_runs
from kprof_trace.model.reasons import Reason
from kprof_trace.util.text import abridged, clipped, listing, size

_REPORTED_LATE = re.compile(r"(CUDA|HIP) error: |device-side assert")
_SENT = {
    "SIGINT": "If that was your Ctrl-C, nothing is wrong.",
    "SIGTERM": "Find what sent it: a scheduler at a time limit or a preemption, or a launcher after a rank failed.",
    "SIGHUP": "Its terminal was closed. Run it under nohup or tmux.",
}
_NEAR_LIMIT = 0.8
_TOGETHER_NS = 600_000_000  # the time of a kill is known only to half a second
_FRAMES_SHOWN = 4


@dataclass
class Death(Evidence):
    ending: Ending = field(kw_only=True)
    memory: tuple[float | None, float | None] = (None, None)  # the last resident size, and its limit
    last_sampled: str | None = None  # the line of its main thread, which may have moved on since
    later_ranks: tuple[int, ...] = ()
    left_ranks: tuple[int, ...] = ()  # that ended well, but never finished the step in which this one died
    is_of_all: bool = False  # every rank ended in the same way, at about one time


class DiedRule(Rule[Death]):
    id = kind = "died"
    topic = Topic.EVENT

    def detect_in_job(self, context: Context, observations: Sequence[None]) -> Iterator[Candidate[Death]]:
        """The first rank to die takes the others with it. A rank that is killed is last seen a little too soon."""
        dead = [
            (survey.last_moment.time, index, ending)
            for index, survey in context.surveys.items()
            if survey.last_moment and (ending := _ending(context, index, survey))
        ]
        if dead:
            (time, index, ending), *later = sorted(dead, key=lambda one: one[:2])
            cpu, location = context.surveys[index].machine.cpu, SourceLocation(ending.range, ending.line)
            threads = moment.threads if (moment := context.surveys[index].last_moment) else []
            seen = Death(count=1, location=location, ending=ending, later_ranks=tuple(one[2].rank for one in later))
            alike = [one for one in dead if one[0] - time < _TOGETHER_NS and one[2].message == ending.message]
            seen.is_of_all = len(alike) == len(context.surveys)
            seen.memory = cpu.last(Gauge.RESIDENT), cpu.last(Gauge.MEMORY_LIMIT)
            seen.last_sampled = next((one.line for one in threads if one.is_main), None)
            seen.left_ranks = tuple(_left_early(context, ending))
            yield Candidate(seen, ranks=[ending.rank])

    def describe(self, found: Finding[Death], context: Context) -> Text:
        seen, ending = found.evidence, found.evidence.ending
        who = f"Rank {ending.rank}" if context.rank_count > 1 and not seen.is_of_all else "The job"
        places = ending.step is not None and f" in step {ending.step}", ending.range and f' in "{short(ending.range)}"'
        where = ",".join(place for place in places if place)
        verb, cause, advice = _words(ending)
        # The error of a DataLoader's worker, or of a spawned rank, holds a whole traceback.
        lines = [line for line in without_figures(ending.message).splitlines() if line.strip()]
        lines = [line for line in lines if not line.startswith((" ", "Traceback", "Original Traceback"))] or lines
        sentences = [f"{abridged(' '.join(lines), 500).rstrip('.')}."]
        if ending.how != Ended.EXCEPTION:
            sentences = [f"It was {ending.message}." if ending.how == Ended.KILLED else f"It ended with {sentences[0]}"]
        if len(ending.stack) > 1:
            sentences.append(f"Its stack, from the inside: {listing(ending.stack, _FRAMES_SHOWN, '; ')}.")
        if ending.how == Ended.KILLED:
            sentences += _before_kill(seen, context)
        if seen.later_ranks and seen.is_of_all:
            sentences.append(f"That is of rank {ending.rank}. All ranks ended alike.")
        elif seen.later_ranks:
            sentences.append(f"Rank {listing(format_runs(seen.later_ranks), 6)} ended after it.")
        if seen.left_ranks:
            left = listing(format_runs(seen.left_ranks), 6)
            sentences.append(f"Rank {left} had ended with no error, before the end of that step.")
            advice = "If it waited for that rank, give every rank the same number of batches. " + advice
        if is_out_of_memory(ending.message):
            more, advice = out_of_memory.words(context, ending.rank, ending.message)
            sentences[1:1] = more
        caveat = "The line is that of its last sample." if ending.how == Ended.KILLED and ending.line else None
        return Text(f"{who} {verb}{where}{cause}", " ".join(sentences), advice, caveat=caveat)

    def details(self, evidence: Death) -> dict[str, Any]:
        return {"ending": evidence.ending}


def _ending(context: Context, index: int, survey: Survey) -> Ending | None:
    last, step = survey.last_moment, None if survey.last_step is None else survey.last_step.number + 1
    if last and last.death:  # a buffer lacks the steps that were flushed before
        return replace(last.death, step=step) if last.death.step is None else last.death
    if last is None or last.runs_on or not Diagnostics(context.notes).count(Reason.JOB_DIED):
        return None
    # The traces that were recovered before deaths were marked have only that note.
    return Ending(Ended.KILLED.value, step, None, None, "killed", context.job.ranks[index].number or 0, [])


def _left_early(context: Context, ending: Ending) -> Iterator[int]:
    for index, survey in context.surveys.items():
        if ending.step and not survey.ends_suddenly and survey.last_step and survey.last_step.number + 1 == ending.step:
            yield context.job.ranks[index].number or 0


def _words(ending: Ending) -> tuple[str, str, str]:
    """Return the verb and the cause for the title, and the advice."""
    first = ending.message.partition("\n")[0]
    if ending.how == Ended.KILLED:
        advice = (
            "The kernel's out-of-memory killer and schedulers do that, and so does a signal such as SIGUSR1 that the "
            "job has no handler for. Look in dmesg, and in the scheduler's log."
        )
        return "was killed", "", advice
    if ending.how == Ended.EXIT:
        return (
            "exited",
            f", with {first.partition(':')[0].removeprefix('exit ')}",
            "Read its own output, or that line, for the reason.",
        )
    if ending.how == Ended.SIGNAL and first in _SENT:
        return "was stopped", f", by {first}", _SENT[first]
    if ending.how == Ended.SIGNAL:
        return "crashed", f", with {first}", "Native code failed there. Read its stderr, or run it under gdb."
    cause = f", of {clipped(first.partition(':')[0].rpartition('.')[2], 60)}"
    if is_out_of_memory(ending.message):
        return "ran out of memory", "", ""
    if _REPORTED_LATE.search(ending.message):
        return (
            "died",
            cause,
            "A GPU reports an earlier kernel's error late. Run with CUDA_LAUNCH_BLOCKING=1 for its line.",
        )
    return "died", cause, "Mend that error first."


def _before_kill(seen: Death, context: Context) -> Iterator[str]:
    if seen.last_sampled and not seen.ending.line:
        yield f"Its last sample was at {seen.last_sampled}, but it went on a little from there."
    resident, limit = seen.memory
    if resident:
        of_limit = f" of its limit of {size(limit)}" if limit else ""
        verdict = ", so it most likely ran out of memory" if limit and resident >= _NEAR_LIMIT * limit else ""
        yield f"It last had {size(resident)} resident{of_limit}{verdict}."
    for note in context.notes:
        if note.reason == Reason.INTERRUPTED.code and len(context.surveys) == 1:
            yield f"It had received {note.detail}."
