"""Replays the job with each suspect fixed, and keeps those that would save a fair share of it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from kprof_trace.analysis import series
from kprof_trace.analysis.explain.assembly import Job, Path
from kprof_trace.analysis.explain.causes import Cause
from kprof_trace.analysis.explain.graph import Change
from kprof_trace.analysis.explain.places import Place
from kprof_trace.analysis.explain.suspects import Fault, Suspect
from kprof_trace.model.columns import Column

# Of the span, that a fix must save. Where the fix is a guess at what code could become, it takes more.
LEAST_SHARE = 0.05
_LEAST_SHARES = dict.fromkeys((Fault.SMALL_OPERATORS, Fault.SMALL_KERNELS, Fault.LAUNCH_BOUND, Fault.HOST_WORK), 0.1)
_LEAST_SHARES |= {Fault.PAGEABLE_COPY: 0.01}  # its fix is one flag
_UNEVEN_CORES_SHARE = 0.2  # two cores of one machine can differ by less than this for seconds, with equal work
_WAITS = (Fault.SYNC, Fault.PAGEABLE_COPY, Fault.BLOCKING_COPY)
_MOST_REPLAYS = 40
_HELD_SHARE, _HELD_TIMES = 0.1, 4  # of the span, and how often, for pageable copies that save less to be given
_STRAGGLERS = 3  # that are tried
_ALIKE_SHARE = 0.7  # of the other ranks' time, in things that a straggler does too
_SAME_SAVING = 0.8  # a straggler that saves this share of what a fault on its rank would stands for both


@dataclass(frozen=True)
class Verdict:
    suspect: Suspect  # summed over parts and ranks
    ranks: list[int]  # that have a fair share of it
    saving_ns: int
    saving_ns_per_step: int | None
    period: int | None  # in steps, if it comes regularly and not in every step
    is_hidden: bool = False  # it saves little now, and is given because it holds the host for long
    cause: Verdict | None = None  # of a straggler


def judge(job: Job, path: Path) -> list[Verdict]:
    alike: dict[tuple[Fault, str], list[tuple[int, Suspect]]] = defaultdict(list)
    for index, piece in enumerate(job.pieces):
        for suspect in piece.suspects:
            alike[suspect.fault, suspect.subject].append((index, suspect))
    candidates = sorted(alike.values(), key=lambda parts: -sum(suspect.time_ns for _, suspect in parts))[:_MOST_REPLAYS]
    verdicts = [(parts, _replayed(job, parts)) for parts in [*candidates, *_stragglers(job, path)]]
    kept = [(parts, one) for parts, one in verdicts if one.saving_ns >= _least_saving(job, one.suspect)]
    # After a sync the device waits for launches too, but that is the sync's doing.
    syncs = [(index, suspect.change) for parts, one in kept if one.suspect.fault in _WAITS for index, suspect in parts]
    found = [one for parts, one in kept if one.suspect.fault is not Fault.LAUNCH_BOUND or _adds_to(job, syncs, parts)]
    found += [replace(one, is_hidden=True) for _, one in verdicts if _holds_the_host(job, one)]
    return sorted(_with_causes_in_stragglers(found), key=lambda one: -one.saving_ns)


def _least_saving(job: Job, suspect: Suspect) -> float:
    share = _LEAST_SHARES.get(suspect.fault, LEAST_SHARE)
    if (suspect.fault, suspect.subject) == (Fault.STRAGGLER, "compute") and not any(
        piece.offloads for piece in job.pieces
    ):
        share = _UNEVEN_CORES_SHARE
    return max(share * job.measured.span_ns, 1)


def _adds_to(job: Job, others: list[tuple[int, Change]], parts: list[tuple[int, Suspect]]) -> bool:
    if not others:
        return True
    both = job.replay([*others, *((index, suspect.change) for index, suspect in parts)])
    return job.replay(others).span_ns - both.span_ns >= _least_saving(job, parts[0][1])


def _holds_the_host(job: Job, verdict: Verdict) -> bool:
    suspect = verdict.suspect
    is_long = (
        suspect.time_ns >= _HELD_SHARE * job.measured.span_ns * len(verdict.ranks) and suspect.count >= _HELD_TIMES
    )
    return suspect.fault is Fault.PAGEABLE_COPY and is_long and 0 < verdict.saving_ns < _least_saving(job, suspect)


def _with_causes_in_stragglers(verdicts: list[Verdict]) -> list[Verdict]:
    for late in [one for one in verdicts if one.suspect.fault is Fault.STRAGGLER]:
        alone = [one for one in verdicts if one is not late and one.ranks == late.ranks]
        cause = max(alone, key=lambda one: one.saving_ns, default=None)
        if cause and _SAME_SAVING * cause.saving_ns <= late.saving_ns <= cause.saving_ns / _SAME_SAVING**2:
            both = replace(
                late, suspect=replace(late.suspect, place=cause.suspect.place), period=cause.period, cause=cause
            )
            verdicts = [both, *(one for one in verdicts if one is not late and one is not cause)]
    return verdicts


def _replayed(job: Job, parts: list[tuple[int, Suspect]]) -> Verdict:
    before, after = job.measured, job.replay((index, suspect.change) for index, suspect in parts)
    of_ranks, by_step, amounts = Counter[int](), Counter[int](), Counter[str]()
    for index, suspect in parts:
        of_ranks[job.ranks[job.rank_of_piece[index]].number or 0] += suspect.time_ns
        by_step.update(suspect.by_step)
        amounts.update(suspect.amounts)
    ranks = sorted(rank for rank, time in of_ranks.items() if 4 * time >= max(of_ranks.values()))
    heaviest = max((suspect for _, suspect in parts), key=lambda suspect: suspect.time_ns)
    count = sum(suspect.count for _, suspect in parts)
    whole = replace(
        heaviest, change=Change.of(), count=count, time_ns=of_ranks.total(), by_step=by_step, amounts=amounts
    )
    per_step = None if before.step_ns is None or after.step_ns is None else round(before.step_ns - after.step_ns)
    return Verdict(whole, ranks, before.span_ns - after.span_ns, per_step, _period(job, by_step))


def _period(job: Job, by_step: Counter[int]) -> int | None:
    numbers = sorted({step.number for piece in job.pieces for step, _, _ in piece.steps if not step.cut_short})
    times = np.array([by_step[number] for number in numbers], float)
    stalls = np.flatnonzero(times > max(times.max(initial=0) / 2, 3 * np.median(times))) if len(times) else times
    gaps = set(np.diff(stalls).tolist())
    return gaps.pop() if len(gaps) == 1 and 1 not in gaps else series.period_of(times) if len(stalls) > 2 else None


def _stragglers(job: Job, path: Path) -> Iterator[list[tuple[int, Suspect]]]:
    """The fix makes a rank that has most of the path take as long over each thing as the others do."""
    if len(job.ranks) < 2 or not any(len(piece.arrivals) for piece in job.pieces):
        return
    times = np.zeros((len(job.ranks), len(job.labels)))
    for index in range(len(job.pieces)):
        _, label, duration = _own_time(job, index)
        times[job.rank_of_piece[index]] += np.bincount(label, duration, len(job.labels))
    on_path = np.bincount(path.rank, path.duration, len(job.ranks))
    for late in np.argsort(-on_path, kind="stable")[:_STRAGGLERS].tolist():
        peers = [index for index, rank in enumerate(job.ranks) if rank.replica == job.ranks[late].replica]
        peers = [index for index in peers if job.ranks[index].number != job.ranks[late].number and times[index].any()]
        if not peers or on_path[late] * (len(peers) + 1) <= on_path[[*peers, late]].sum():
            continue
        own, usual = times[late], np.median(times[peers], axis=0)
        if usual[own > 0].sum() >= _ALIKE_SHARE * usual.sum() and own.sum() > usual.sum():
            yield list(_like_the_others(job, late, own, usual))


def _like_the_others(job: Job, late: int, own: Column, usual: Column) -> Iterator[tuple[int, Suspect]]:
    factor, worst = np.minimum(usual / np.maximum(own, 1), 1), int((own - usual).argmax())
    cause, name = job.labels[worst]
    pieces = np.flatnonzero(job.rank_of_piece == late).tolist()
    known = [
        one for index in pieces for one in job.pieces[index].suspects if one.example and name.endswith(one.example)
    ]
    place = max(known, key=lambda one: one.time_ns).place if known else Place()
    for index in pieces:
        edge, label, duration = _own_time(job, index)
        change = Change.of(edge, np.rint(duration * (factor[label] - 1)))
        suspect = Suspect(Fault.STRAGGLER, cause.kind, change, 1, 0, place, example=name)
        if index == pieces[0]:
            suspect.time_ns = round(own.sum() - usual.sum())
            suspect.amounts |= {"worst_ns": round(own[worst] - usual[worst]), "usual_ns": round(usual.sum())}
        yield index, suspect


def _own_time(job: Job, index: int) -> tuple[Column, Column, Column]:
    """Return a piece's edges, labels and times, but for waiting, communication and what is unknown."""
    piece, numbers = job.pieces[index], job.label_numbers[index]
    is_own = np.array([*(cause not in (Cause.COMMUNICATION, Cause.UNKNOWN) for cause, _ in piece.labels), False])
    is_work = np.array([*(cause in (Cause.COMPUTE, Cause.COPY) for cause, _ in piece.labels), False])
    work, spent = np.flatnonzero(is_work[piece.edges.label]), piece.on_threads.take(is_own[piece.on_threads.label])
    label = numbers[np.concatenate([piece.edges.label[work], spent.label])]
    return np.concatenate([work, spent.edge]), label, np.concatenate([piece.edges.least[work], spent.end - spent.start])
