"""Turns a journal's calls into parts, with one decoder for each sort of record. Times stay on the raw clock."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kprof_trace._native import Phase, Pool, Tag
from kprof_trace.capture.journal import allocations, gpu
from kprof_trace.capture.journal.calls import Calls
from kprof_trace.formats.kineto import collectives, semantics
from kprof_trace.knowledge.frames import short_path
from kprof_trace.model import args, intervals, recorder_spans
from kprof_trace.model.args import Arg
from kprof_trace.model.arrows import with_arrows
from kprof_trace.model.builder import PartBuilder
from kprof_trace.model.columns import Ids, distinct, group_ids, hash_together, pick, run_starts
from kprof_trace.model.fields import Field, Mark
from kprof_trace.model.kinds import CATEGORY, FLAGS, Kind, Trait
from kprof_trace.model.machine import SHOWN_IF_ANY, Gauge
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.part import Part, concat
from kprof_trace.model.tables import Arrows, Events, Samples, Step, step_bounds
from kprof_trace.model.tracks import Role, Track, TrackList, device_track

HOST = "host"  # stands for a runtime, for what belongs to none
_KINDS = {
    Tag.OPERATOR: Kind.OPERATOR,
    Tag.TORCH_RANGE: Kind.RANGE,
    Tag.ANNOTATION: Kind.RANGE,
    Tag.GC: Kind.GC,
    Tag.LINE: Kind.LINE,
    Tag.RUNTIME_CALL: Kind.RUNTIME,
    Tag.KERNEL: Kind.KERNEL,
    Tag.COPY: Kind.COPY,
    Tag.MEMSET: Kind.MEMSET,
    Tag.WAIT: Kind.WAIT,
}
_STEPS_TRACK = Track("", "steps", Role.STEPS)
_ACCELERATOR = re.compile(r'"[a-z]+:\d')  # among the devices of an operator's inputs


class Setting(NamedTuple):
    """What the decoders need besides the calls."""

    pool: Pool
    track_of: Callable[[int, str], Track]  # takes a tid, and a suffix for the track's name
    diagnostics: Diagnostics
    timing_device: str = ""  # the GPU that times the steps, if one does


def decode(calls: Calls, setting: Setting) -> dict[str, Part]:
    """Return the events of each runtime that has any."""
    found: dict[str, list[Part]] = {}
    calls = gpu.with_unseen_spans(calls)
    for tags, runtime, decoder in _DECODERS:
        if (is_own := calls.are(*tags)).any():
            found.setdefault(runtime, []).append(decoder(calls.where(is_own), setting))
    joined = {runtime: join(parts) for runtime, parts in found.items()}
    if len(found.get("torch", ())) > 1 and len(joined["torch"].launches):
        joined["torch"] = collectives.from_host(joined["torch"])
    return joined


def join(parts: list[Part]) -> Part:
    """Concatenate any number of parts, with the largest first so that it is copied least."""
    filled = sorted(
        (part for part in parts if part.tracks or part.uses_accelerator), key=lambda part: -len(part.events)
    )
    return concat(filled) if len(filled) > 1 else filled[0] if filled else Part()


def _operators(calls: Calls, setting: Setting) -> Part:
    """The result is like the part that Kineto's export gives."""
    numbered = np.flatnonzero(calls.number >= 0)
    lists = np.array(distinct(calls.args[calls.are(Tag.OPERATOR)]), np.uint32)  # of arguments, which calls share
    part = _slices(calls, setting).with_args(numbered, {"Sequence number": Arg.of(calls.number[numbered])})
    part = semantics.with_costs(semantics.describe(part))
    devices = distinct(args.read(part.pool, lists, Field.INPUT_DEVICES).text_ids())
    part = replace(part, uses_accelerator=any(_ACCELERATOR.search(part.pool.text(listed)) for listed in devices))
    return with_arrows(part, _forward_to_backward(calls, part), setting.diagnostics)


def _forward_to_backward(calls: Calls, part: Part) -> Arrows:
    """Draw arrows as Kineto does: from the last operator with a node's number, to that node's first call to end."""
    numbered = np.flatnonzero(calls.number >= 0)
    forward_thread = part.field(Field.FORWARD_THREAD, numbered).integers()
    forward, backward = numbered[forward_thread == 0], numbered[forward_thread > 0]
    order = np.argsort(calls.end[backward], kind="stable")
    backward, forward_thread = backward[order], forward_thread[forward_thread > 0][order].astype(np.uint16)
    wanted = hash_together(forward_thread, calls.number[backward])
    firsts = group_ids(wanted)[1]
    made = hash_together(calls.torch_thread[forward], calls.number[forward])
    source = pick(forward, intervals.latest(made, calls.start[forward], wanted[firsts], calls.start[backward[firsts]]))
    return Arrows.of(source, backward[firsts]).take(source >= 0)


def _annotations(calls: Calls, setting: Setting) -> Part:
    """A range that has a module's class among its arguments is a call of that module, and gets a track apart."""
    part = _slices(calls, setting)
    modules = np.flatnonzero(part.field(Field.MODULE_CLASS, np.arange(len(calls))).present)
    events, tracks = part.events, TrackList(part.tracks)
    events.track[modules] = _thread_tracks(calls.thread[modules], setting, tracks, " · modules")
    events.category[modules], events.kind[modules] = part.pool.intern(CATEGORY[Kind.MODULE]), Kind.MODULE
    return replace(part, tracks=tracks.freeze())


def _lines(calls: Calls, setting: Setting) -> Part:
    part = _slices(calls, setting, " · lines")
    return part.with_events(name=part.convert_texts(short_path, calls.name).astype(np.uint32))


def _imports(calls: Calls, setting: Setting) -> Part:
    """An import need not nest with its thread's slices, so it gets a track that only says which thread it held up."""
    part = _slices(calls, setting, " · imports")
    part.events.kind[:], part.events.category[:] = Kind.OTHER, part.pool.intern("overhead")
    return part.retracked([track._replace(role=Role.ASYNC) for track in part.tracks])


def _device_work(calls: Calls, setting: Setting) -> Part:
    return gpu.decode(calls, lambda kept: _slices(kept, setting), setting.diagnostics)


def _counters(calls: Calls, setting: Setting) -> Part:
    part, tracks = Part(setting.pool), TrackList()
    calls = calls.where(np.isfinite(calls.number.view(np.float64)))
    track = part.map_texts(calls.name, lambda name: tracks.number(Track("", name, Role.COUNTER)), np.uint32)
    return replace(part, tracks=tracks.freeze(), samples=Samples.of(calls.end, track, calls.number.view(np.float64)))


def _readings(calls: Calls, setting: Setting) -> Part:
    """A counter holds its value until its next sample, so a mean goes at its start, and the last at its end too."""
    tracks, samples = TrackList(), []
    for gauge, ordinal in itertools.product(Gauge, distinct(calls.stream)):
        own = np.flatnonzero((calls.name == setting.pool.find(gauge.name)) & (calls.stream == ordinal))
        values = calls.number[own].view(np.float64)
        if len(own) and np.isfinite(values).all() and (gauge not in SHOWN_IF_ANY or values.any()):
            track = tracks.number(gauge.track(ordinal))
            times, values = np.append(calls.start[own], calls.end[own[-1]]), np.append(values, values[-1]).round(2)
            samples.append(Samples.of(times, track, values).take(run_starts(times)))
    return Part(setting.pool, tracks.freeze(), samples=Samples.concat(samples))


def _steps(calls: Calls, setting: Setting) -> Part:
    """A step that a GPU timed gets such queued times that its length is the one on the GPU."""
    pool, builder, steps = setting.pool, PartBuilder(), []
    on_device = {step.number: step for step in _as_steps(calls.where(calls.are(Tag.DEVICE_STEP)))}
    track = device_track(setting.timing_device or "GPU", "steps", Role.RANGES)
    for step in _as_steps(calls.where(calls.are(Tag.STEP) & (calls.number >= 0))):
        if timed := on_device.get(step.number):
            estimated = {Mark.ESTIMATED.value: "its start; its length is measured"}
            builder.add(track, Kind.DEVICE_RANGE, f"step {step.number}", timed.start, timed.end, estimated)
            at_start, at_end = timed.start - step.start, timed.end - step.end
            shift = max(-at_start, -at_end, 0)
            steps.append(step._replace(queued_at_start=at_start + shift, queued_at_end=at_end + shift))
        else:
            steps.append(step._replace(cut_short=True) if setting.timing_device else step)
    steps = _with_unseen_cut_short(steps, calls.take(calls.are(Tag.GPU_UNSEEN)))
    slices = Events.of(
        start=[step.start for step in steps],
        end=[step.end for step in steps],
        name=[pool.intern(f"ProfilerStep#{step.number}") for step in steps],  # the name that other tools look for
        category=pool.intern(CATEGORY[Kind.RANGE]),
        kind=Kind.RANGE,
        traits=Trait.STEP,
    )
    on_host = Part(pool, (_STEPS_TRACK,), slices, steps=tuple(steps))
    return join([on_host, builder.build(setting.diagnostics)]) if on_device else on_host


def _with_unseen_cut_short(steps: list[Step], unseen: Calls) -> list[Step]:
    """A step that lacks some of its GPU's work stays out of statistics."""
    if not len(unseen):
        return steps
    lacks = (intervals.time_covered(unseen.start, unseen.end, *step_bounds(steps)) > 0).tolist()
    return [step._replace(cut_short=True) if does else step for step, does in zip(steps, lacks, strict=True)]


def _as_steps(calls: Calls) -> list[Step]:
    return list(map(Step, calls.number.tolist(), calls.start.tolist(), calls.end.tolist()))


def _overhead(track: Track, name: str) -> Callable[[Calls, Setting], Part]:
    def decoder(calls: Calls, setting: Setting) -> Part:
        pool = setting.pool
        return Part(pool, (track,), Events.of(calls.start, calls.end, pool.intern(name), pool.intern("overhead")))

    return decoder


def _slices(calls: Calls, setting: Setting, suffix: str = "") -> Part:
    """Put each call on its thread's track, with the kind and the category of its tag."""
    pool, tracks = setting.pool, TrackList()
    kinds, categories = np.zeros(256, FLAGS), np.zeros(256, np.uint32)
    for tag, kind in _KINDS.items():
        kinds[tag], categories[tag] = kind, pool.intern(CATEGORY[kind])
    track, is_instant = _thread_tracks(calls.thread, setting, tracks, suffix), calls.phase == Phase.INSTANT
    category, kind_column = categories.take(calls.tag), kinds.take(calls.tag)
    events = Events.of(calls.start, calls.end, calls.name, category, track, calls.args, is_instant, kind_column)
    return Part(pool, tracks.freeze(), events)


def _thread_tracks(tids: Ids, setting: Setting, tracks: TrackList, suffix: str) -> Ids:
    found = np.unique(tids[np.flatnonzero(np.diff(tids, prepend=~tids[:1]))])  # one thread's calls come in long runs
    numbers = np.array([tracks.number(setting.track_of(tid, suffix)) for tid in found.tolist()], np.uint32)
    return numbers.take(np.searchsorted(found, tids))


# Each decoder, after the tags that it takes and the runtime that their events belong to.
_DECODERS: list[tuple[tuple[Tag, ...], str, Callable[[Calls, Setting], Part]]] = [
    ((Tag.ANNOTATION, Tag.GC), HOST, _annotations),
    ((Tag.LINE,), HOST, _lines),
    ((Tag.IMPORT,), HOST, _imports),
    ((Tag.COUNTER,), HOST, _counters),
    ((Tag.READING,), HOST, _readings),
    ((Tag.STEP, Tag.DEVICE_STEP, Tag.GPU_UNSEEN), HOST, _steps),
    ((Tag.GPU_UNSEEN,), HOST, _overhead(recorder_spans.TRACK, recorder_spans.GPU_UNSEEN)),
    ((Tag.PAUSE,), HOST, _overhead(_STEPS_TRACK, "kprof_trace flush")),
    ((Tag.SAVE,), HOST, _overhead(recorder_spans.TRACK, recorder_spans.CONVERTING)),
    (allocations.TAGS, HOST, lambda calls, setting: allocations.decode(calls, setting.pool, setting.track_of)),
    ((Tag.OPERATOR, Tag.TORCH_RANGE), "torch", _operators),
    (gpu.TAGS, "torch", _device_work),
]
