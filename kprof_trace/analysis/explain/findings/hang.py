"""The job hangs: its ranks wait for one that never arrived, or a process has stopped making progress."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kprof_trace.analysis.explain import waiting_ranks
from kprof_trace.analysis.explain.candidates import Candidate, Evidence
from kprof_trace.analysis.explain.graph.last_moment import ThreadStack
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.graph.survey import Survey
from kprof_trace.analysis.explain.locations import SourceLocation
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text, Topic
from kprof_trace.analysis.explain.waiting_ranks import MIN_NS, MIN_TIMES, RankInHang, Situation, Wait
from kprof_trace.knowledge import frames
from kprof_trace.knowledge.kernel_names import ShortNames
from kprof_trace.model.fields import Ended, Field
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.machine import Gauge
from kprof_trace.model.number_sets import format_runs
from kprof_trace.model.part import Part
from kprof_trace.util.text import duration, listing

_MIN_WITHOUT_STEPS_NS = 5 * 10**9
_LONGEST_STEP_TIMES = 2
_BUSY_PERCENT, _IDLE_CORES = 50, 0.1
_GPU_LAG_NS = 10**9  # NVML's utilization is a mean over up to a second
_ABSENT_SHOWN, _THREADS_SHOWN = 4, 4
_UNKNOWN_GROUP = "The trace does not name the collective's group, so a rank that is not in it may be no member."
_DUMP_AGAIN = "If it is meant to take this long, or waits for requests, nothing hangs. Dump it again later to be sure."


@dataclass(frozen=True)
class Hang(Wait):
    """With no `collective`, the `waiting` ranks have made no progress for `waited_ns`."""

    unseen: list[int]  # ranks of the job that have no trace here
    step: int | None
    is_gpu_working: bool | None  # on any waiting rank, if NVML said
    threads: list[ThreadStack]


class _Observed(NamedTuple):
    situation: Situation
    last_progress: int  # when a thread that drives the job last began or ended a call
    last_operator: int  # the same without ranges, which a heartbeat on another thread may go on making
    awaits_requests: bool
    unfinished: tuple[str, str] | None  # the first work that the GPU has not finished, and its operator


@dataclass
class Stuck(Evidence):
    hang: Hang = field(kw_only=True)
    # Of the first waiting rank, if there is no collective.
    doing: str = ""
    step_ns: int | None = None  # for which its last step has run
    usual_ns: int = 0
    cores: float | None = None  # that it uses meanwhile
    communicates: bool = False
    runs_on: bool = False
    unfinished: tuple[str, str] | None = None


class HangRule(Rule[Stuck]):
    id = kind = "hang"
    topic = Topic.EVENT
    supersedes = (Topic.SPEED, Topic.MACHINE)

    def observe(self, graph: PartGraph) -> _Observed:
        host, part = graph.host, graph.host.part
        rows = host.of_kinds(Kind.OPERATOR | Kind.RANGE)
        is_open = part.events.have(Trait.LEFT_OPEN, rows)
        times = np.where(is_open, part.events.start[rows], part.events.end[rows])
        awaits_requests = part.events.have(Trait.AWAITS_REQUESTS, rows[is_open]).any()
        situation = waiting_ranks.situation_of(part)
        ended = part.lacking(Trait.LEFT_OPEN, part.collectives.row)
        last_operator = part.events.end[ended].max(initial=times[part.events.are(Kind.OPERATOR, rows)].max(initial=0))
        progress = int(times.max(initial=last_operator))
        return _Observed(situation, progress, int(last_operator), bool(awaits_requests), _first_unfinished(part))

    def detect_in_job(self, context: Context, observations: Sequence[_Observed]) -> Iterator[Candidate[Stuck]]:
        job = context.job
        last = {own.rank: observed for own, observed in zip(job.subgraphs, observations, strict=True)}
        surveys = {own.rank: own.survey for own in job.subgraphs}
        if len({rank.replica for rank in job.ranks}) > 1:
            return
        wait = waiting_ranks.find({rank: observed.situation for rank, observed in last.items()})
        quiet = {rank: time for rank in sorted(last) if (time := _quiet_ns(surveys[rank], last[rank]))}
        if wait is None and quiet:
            wait = Wait(None, None, None, max(quiet.values()), list(quiet), [])
        if wait is None:
            return
        unseen = sorted(set(range(min(max(rank.world_size or 0 for rank in job.ranks), 1 << 20))) - last.keys())
        ranks = [one.rank for one in wait.absent] or wait.waiting
        gpus = [_is_gpu_working(surveys[rank], wait.waited_ns) for rank in wait.waiting]
        moments = (surveys[rank].last_moment for rank in dict.fromkeys([*ranks, *wait.waiting]))
        first, observed = surveys[wait.waiting[0]], last[wait.waiting[0]]
        hang = Hang(
            **vars(wait),
            unseen=unseen,
            step=first.last_step and first.last_step.number + 1,
            is_gpu_working=None if set(gpus) == {None} else any(gpus),
            threads=[thread for moment in moments if moment for thread in moment.threads],
        )
        seen = Stuck(hang=hang, doing=observed.situation.doing, usual_ns=first.usual_step_ns)
        seen.communicates, seen.runs_on = bool(observed.situation.issued), observed.situation.runs_on
        seen.unfinished = observed.unfinished
        if moment := first.last_moment:
            seen.step_ns = first.last_step and moment.time - first.last_step.end
            seen.cores = first.machine.cpu.mean(Gauge.USED, moment.time - wait.waited_ns // 2, moment.time)
        main = _main_thread(hang, ranks[0])
        seen.location = SourceLocation(line=main.line if main else None)
        yield Candidate(seen, ranks=ranks, saving_ns=hang.waited_ns)

    def listed_after(self, found: Finding[Stuck], other: Finding[Any]) -> bool:
        """A death is the cause if the others waited on after it. One at a timeout, or a kill of all, is a result."""
        return other.rule.id == "died" and any(one.ends_earlier_ns for one in found.evidence.hang.absent)

    def describe(self, found: Finding[Stuck], context: Context) -> Text:
        hang, caveats = found.evidence.hang, []
        if hang.collective is None:
            return _of_stall(found.evidence, context)
        waiting = _ranks(hang.waiting).capitalize()
        sentences = [f"{waiting} waited in {hang.collective} for up to {duration(hang.waited_ns)}."]
        sentences += (_whereabouts(one, _main_thread(hang, one.rank)) for one in hang.absent[:_ABSENT_SHOWN])
        if hang.unseen:
            caveats.append(f"There is no trace of the end of {_ranks(hang.unseen)}.")
        if hang.absent and hang.group is None and len(hang.absent) + len(hang.waiting) > 2:
            caveats.append(_UNKNOWN_GROUP)
        title, advice = _title_and_advice(hang, hang.collective)
        return Text(title, " ".join(sentences), advice, "nothing hung", " ".join(caveats) or None)

    def details(self, evidence: Stuck) -> dict[str, Any]:
        return {"hang": evidence.hang}


def _first_unfinished(part: Part) -> tuple[str, str] | None:
    """An earlier dump leaves marks too, but work that was launched after those has run."""
    calls = part.rows(Kind.RUNTIME)
    calls = part.in_time_order(calls[part.field(Field.UNFINISHED, calls).present])
    if not len(calls):
        return None
    launches = part.launches.take(part.events.are(Kind.DEVICE_WORK, part.launches.row))
    later = calls[part.events.start[calls] >= part.events.start[launches.call].max(initial=0)]
    first = (later if len(later) else calls[-1:])[:1]
    operator = int(part.holding(part.outermost(part.rows(Kind.OPERATOR)), first)[0])
    name = part.pool.text(part.field(Field.UNFINISHED, first).text_ids()[0])
    return name, part.name(operator) if operator >= 0 else ""


def _quiet_ns(survey: Survey, observed: _Observed) -> int:
    """Return for how long a rank has made no call and ended no step, if that is long enough for a hang."""
    moment = survey.last_moment
    if (
        moment is None
        or observed.awaits_requests
        or (moment.death and moment.death.how in (Ended.EXCEPTION, Ended.EXIT))
    ):
        return 0
    main_moved = min((moment.time - one.unchanged_ns for one in moment.threads if one.is_main), default=moment.time)
    progress = min(observed.last_progress, max(observed.last_operator, main_moved))
    quiet = moment.time - max(progress, survey.last_step.end if survey.last_step else 0)
    least = max(MIN_NS, MIN_TIMES * survey.usual_step_ns, _LONGEST_STEP_TIMES * survey.longest_step_ns)
    has_begun = survey.last_step or observed.last_progress
    return quiet if has_begun and quiet >= (least if survey.last_step else _MIN_WITHOUT_STEPS_NS) else 0


def _is_gpu_working(survey: Survey, waited_ns: int) -> bool | None:
    """A GPU that was idle at last is idle. One that was busy may only have been finishing its queue."""
    busy = [percent for gpu in survey.machine.gpus.values() if (percent := gpu.last(Gauge.GPU_BUSY)) is not None]
    if busy and max(busy) >= _BUSY_PERCENT:
        return True if waited_ns > _GPU_LAG_NS else None
    return False if busy else None


def _main_thread(hang: Hang, rank: int) -> ThreadStack | None:
    return next((thread for thread in hang.threads if thread.rank == rank and thread.is_main), None)


def _of_stall(seen: Stuck, context: Context) -> Text:
    hang, rank = seen.hang, seen.hang.waiting[0]
    is_everywhere = len(hang.waiting) == context.rank_count
    title = "The job hangs" if seen.runs_on else "The job hung"
    title += "" if hang.step is None else f" in step {hang.step}"
    title += "" if is_everywhere else f", on {_ranks(hang.waiting)}"
    sentences = [f"It has made no progress for {duration(hang.waited_ns)}."]
    if seen.step_ns:
        sentences.insert(
            0, f"Step {hang.step} has run for {duration(seen.step_ns)}, against {duration(seen.usual_ns)}."
        )
    sentences += [f"It is in {seen.doing}."] * bool(seen.doing)
    threads = [one for one in hang.threads if one.rank == rank and (one.is_main or frames.is_user_code(one.line))]
    of_rank = f" of rank {rank}" * (context.rank_count > 1)
    for one in threads[:_THREADS_SHOWN]:
        sentences.append(f"{one.thread[0].upper()}{one.thread[1:]}{of_rank} {_state(one, hang)} at {one.line}.")
    main = _main_thread(hang, rank)
    if hang.is_gpu_working or (hang.is_gpu_working is None and seen.unfinished):
        title += ", while its GPU is still working"
        sentences.append("The GPU is busy, though nothing more was launched.")
        advice = "A kernel does not end. Run with CUDA_LAUNCH_BLOCKING=1 to find it, or attach cuda-gdb."
        if seen.unfinished:
            name, operator = seen.unfinished
            launcher = f", which {operator} launched" if operator else ""
            sentences.append(f"The first work that has not finished is {ShortNames([name])(name)}{launcher}.")
            advice = "A kernel does not end. Look at that one's inputs and at what it waits for, or attach cuda-gdb."
        if seen.communicates:
            advice = f"A collective's kernel may wait for a rank, or for the network. Otherwise a{advice[1:]}"
    elif main and not main.is_asleep:
        advice = "It computes: look for a loop that does not end. py-spy dump --native shows its native frames."
    else:
        is_all_asleep = seen.cores is not None and seen.cores < _IDLE_CORES
        sentences += ["No thread is running."] * is_all_asleep
        advice = "Find what it waits for: a lock, a queue, a process, a file or the network."
        if sum(one.is_asleep and 2 * one.unchanged_ns >= hang.waited_ns for one in threads) > 1:
            advice = f"If those threads wait for each other, it is a deadlock. {advice}"
    sentences += ["The GPU is idle, so no kernel is stuck."] * (hang.is_gpu_working is False)
    return Text(title, " ".join(sentences), advice, caveat=_DUMP_AGAIN if seen.runs_on else None)


def _state(thread: ThreadStack, hang: Hang) -> str:
    if 2 * thread.unchanged_ns < hang.waited_ns:
        return "moves on, and was last"
    return "is blocked" if thread.is_asleep else "is running, in one call"


def _title_and_advice(hang: Hang, collective: str) -> tuple[str, str]:
    which = collective + (f" number {hang.number} of group {hang.group}" if hang.number is not None else "")
    absent = _ranks(one.rank for one in hang.absent if not one.collective)
    if hang.absent and all(one.collective for one in hang.absent):
        names = listing(sorted({collective, *(one.collective for one in hang.absent if one.collective)}))
        advice = "Make all call the same, in one order."
        return f"The job hangs with its ranks in different collectives: {names}", advice
    if hang.absent and all(one.is_working or one.collective for one in hang.absent):
        advice = "If that is meant, as in an evaluation on one rank, nothing hangs. Dump it again later to be sure."
        return f"The job waits in {which} for {absent}, still at work", advice
    if hang.absent:
        return f"The job hangs in {which}: {absent} never arrived", "Find what it waits for, or why it left."
    if hang.unseen:
        return f"The job hangs in {which}: every rank that was given is in it", f"Dump {_ranks(hang.unseen)} too."
    advice = "Check that all give it the same group and sizes, and check the network."
    return f"The job hangs in {which}: every rank is in it", "One must send." if which == "recv" else advice


def _whereabouts(one: RankInHang, main: ThreadStack | None) -> str:
    if one.collective:
        return f"Rank {one.rank} is in {one.collective} instead."
    where = one.doing or "no operator or range"
    if one.ends_earlier_ns:
        sooner = duration(one.ends_earlier_ns)
        return f"The trace of rank {one.rank} ends {sooner} sooner, in {where}: it may have died."
    return f"Rank {one.rank} is at {main.line}." if main and not one.doing else f"Rank {one.rank} is in {where}."


def _ranks(numbers: Iterable[int]) -> str:
    listed = list(numbers)
    return f"{'ranks' if len(listed) > 1 else 'rank'} {listing(format_runs(listed), 6)}"
