"""Puts the answers on the timeline: the critical path, idle gaps, queue depth and findings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kprof_trace.analysis.explain import idle
from kprof_trace.analysis.explain.explanation import Answers
from kprof_trace.analysis.explain.graph.assembly import JobGraph
from kprof_trace.analysis.explain.graph.causes import name_of_kind
from kprof_trace.analysis.explain.graph.critical_path import CriticalPath
from kprof_trace.analysis.index import CPU
from kprof_trace.model import args
from kprof_trace.model.args import Arg
from kprof_trace.model.columns import groups, run_ends, run_starts
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part, concat
from kprof_trace.model.tables import Events, Samples
from kprof_trace.model.timeline import Timeline, held
from kprof_trace.model.tracks import Role, Track, device_track

_CATEGORY = "explanation"
_PATH, _FINDINGS, _QUEUE = "Critical path", "Findings", "queue depth"
_SHORTEST_GAP_NS = 5000  # shorter ones lie between any two kernels, and would double the slices
_SHORTEST_CPU_GAP_NS = 500_000


def draw(timeline: Timeline, answers: Answers, findings: Sequence[dict[str, Any]]) -> Timeline:
    """The critical path and the findings are of the whole job, and are kept with its first rank."""
    job, ranks = answers.context.job, []
    for index, rank in enumerate(timeline.ranks):
        parts = _gaps(job, index)
        if index == 0:
            parts += _path(job, answers.context.path)
            parts += (_finding(answers, number, found) for number, found in enumerate(findings))
        added = (held(replace(concat(parts), is_enriched=True)),) if parts else ()
        ranks.append(replace(rank, parts=(*rank.mapped(_with_queues).parts, *added)))
    return replace(timeline, ranks=tuple(ranks))


def where(answers: Answers, number: int) -> tuple[int, int, str]:
    """Return the start and end of the time in which a finding, counted from 0, shows best, and what to call it."""
    job, found = answers.context.job, answers.findings[number]
    by_step = found.evidence.by_step
    steps = [step for own in job.subgraphs if own.rank in found.ranks for step, _, _ in own.steps]
    steps = [step for step in steps if by_step[step.number] and not step.cut_short]
    if not steps:
        return job.start, job.end, "all through the run"
    worst = max(steps, key=lambda step: by_step[step.number])
    return worst.start, worst.end + worst.queued_at_end, f"most in step {worst.number}"


def _slices(track: Track, start: Any, end: Any, names: Sequence[str], number: Any) -> Part:
    part = Part(tracks=(track,))
    ids = np.array(list(map(part.pool.intern, names)), np.uint32)[number]
    return replace(part, events=Events.of(start, end, ids, part.pool.intern(_CATEGORY)))


def _path(job: JobGraph, path: CriticalPath) -> list[Part]:
    """Draw the path by kind, and below that by name, with a row for each rank that it runs on."""
    kinds, kind = np.unique([_kind_name(cause.kind) for cause, _ in job.labels], return_inverse=True)
    rows = [_runs(Track(_PATH, _PATH, Role.EXPLANATION), path, kinds.tolist(), kind[path.label])]
    names = [name for _, name in job.labels]
    for rank, members in groups(path.rank):
        title = f"on {job.ranks[rank].title or 'rank 0'}" if len(job.ranks) > 1 else "by name"
        rows.append(_runs(Track(_PATH, title, Role.EXPLANATION), path.take(members), names, path.label[members]))
    return rows


def _kind_name(kind: str) -> str:
    return "loading input" if kind == "input" else name_of_kind(kind)  # as in a rank's row, so that the colours agree


def _runs(track: Track, path: CriticalPath, names: Sequence[str], number: Any) -> Part:
    """Neighbouring intervals with the same name become one slice."""
    run = np.cumsum(run_starts(number) | (path.start != np.roll(path.end, 1)))
    first, last = run_starts(run), run_ends(run)
    return _slices(track, path.start[first], path.end[last], names, number[first])


def _finding(answers: Answers, number: int, finding: dict[str, Any]) -> Part:
    """Draw a finding over the whole run, and below that, where to look at it."""
    job, title = answers.context.job, f"{number + 1}. {finding['title']}"
    part = _slices(Track(_FINDINGS, _FINDINGS, Role.EXPLANATION), [job.start], [job.end], [title], [0])
    shown = {key: value for key, value in finding.items() if key != "title" and value is not None}
    part = part.with_events(args=np.array([args.pack(part.pool, shown)], np.uint32))
    start, end, name = where(answers, number)
    return concat([part, _slices(Track(_FINDINGS, title, Role.EXPLANATION), [start], [end], [name], [0])])


def _gaps(job: JobGraph, rank: int) -> list[Part]:
    parts = []
    for index in np.flatnonzero(job.rank_of_subgraph == rank).tolist():
        for device, own in job.subgraphs[index].idle.items():
            if device == CPU:
                track, shortest = Track("", "CPU idle", Role.EXPLANATION), _SHORTEST_CPU_GAP_NS
            else:
                track, shortest = device_track(device, "idle", Role.EXPLANATION), _SHORTEST_GAP_NS
            gaps = own.gaps.take(own.gaps.duration >= shortest)
            part = _slices(track, gaps.start, gaps.end, [f"idle: {title}" for title in idle.TITLES], idle.titles(gaps))
            parts.append(part.with_args(np.arange(len(gaps)), {"host_ns": Arg.of(gaps.host, gaps.host >= 0)}))
    return parts


def _with_queues(part: Part) -> Part:
    """Count each device's work that has been launched and has not started. Drop an earlier explanation's tracks."""
    is_drawn = part.map_tracks(lambda track: track.role == Role.EXPLANATION or track.name == _QUEUE, bool)
    if is_drawn.any():
        samples_kept = part.samples.take(~is_drawn[part.samples.track])
        part = replace(part.take(np.flatnonzero(~is_drawn[part.events.track])), samples=samples_kept)
    events, (devices, device_of_track) = part.events, part.device_numbers()
    launches = part.launches.take(events.are(Kind.DEVICE_WORK, part.launches.row))
    tracks, samples = list(part.tracks), [part.samples]
    for device, members in groups(device_of_track[events.track[launches.row]]):
        start = events.start[launches.row[members]]
        times = np.concatenate([np.minimum(events.start[launches.call[members]], start), start])
        order = np.argsort(times, kind="stable")
        depth = np.cumsum(np.where(order < len(members), 1, -1))
        samples.append(Samples.of(times[order], len(tracks), depth).take(run_ends(times[order])))
        tracks.append(device_track(devices[device], _QUEUE, Role.COUNTER))
    return replace(part, tracks=tuple(tracks), samples=Samples.concat(samples)).retracked(tracks)
