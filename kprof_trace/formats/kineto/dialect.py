"""Recognises Kineto's traces, and normalises those of every version."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kprof_trace.formats.chrome.dialect import Dialect, natural_number
from kprof_trace.formats.chrome.scan import Flag, Records, Scan
from kprof_trace.formats.kineto import categories, memory, semantics, steps
from kprof_trace.formats.kineto.tracks import KinetoTracks
from kprof_trace.model import args
from kprof_trace.model.columns import FOREVER, Ids, Mask, distinct
from kprof_trace.model.kinds import FLAGS, Kind
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.timeline import Device, Producer, Rank
from kprof_trace.util.text import clipped, natural_order

_LAUNCH_FLOW_CATEGORIES = ("ac2g", "async", "async_cpu_to_gpu", "async_gpu")
_OWN_SPAN = re.compile(r"PyTorch Profiler|.* \(\d+\)$")  # a span's name ends with its iteration
_OWN_MARKER = re.compile("Iteration Start: |Record Window End$")
_TAGGED = re.compile(r"\[([^\]]+)\] ?(.*)")
_TYPICAL_ARGUMENTS = ("correlation", "External id", "external id", "registers per thread")
_HOUR = 3600 * 10**9


class Kineto(Dialect):
    producer = Producer("kineto", uses_system_clock=True, is_torch_profiler=True)

    def __init__(self, scanned: Scan, live_threads: Mapping[int, str] | None = None) -> None:
        """Wrap a scan. If the trace is of this very process, `live_threads` names its threads."""
        super().__init__(scanned)
        self._live_threads = live_threads

    def recognise(self) -> bool:
        """Recognise Kineto by its top-level entries or, since an edited file may lack those, by its categories."""
        scanned, pool = self.scanned, self.scanned.pool
        if "schemaVersion" in scanned.members or "deviceProperties" in scanned.members:
            return True
        category = np.concatenate([scanned.complete.category, scanned.records.category])
        used = set(map(pool.text, distinct(category))) - {""}
        if not used.isdisjoint(categories.DISTINCTIVE) or used == {"kernel"}:
            return True
        common = np.isin(category, scanned.ids(categories.COMMON_WORDS))
        handles = np.concatenate([scanned.complete.args, scanned.records.args])[common]
        names = distinct(np.concatenate([scanned.complete.name, scanned.records.name])[common])
        has_arguments = any(args.read(pool, handles, key).present.any() for key in _TYPICAL_ARGUMENTS)
        return has_arguments or any(pool.text(name).startswith("aten::") for name in names)

    def joined_ranks(self) -> dict[tuple[int, str], Scan]:
        """Split a file in which a tool has joined several ranks' traces and tagged each pid, as in "[TP01] 41"."""
        tagged = [_TAGGED.fullmatch(pid) for pid, _ in self.scanned.threads]
        tags = sorted({found[1] for found in tagged if found}, key=natural_order)
        if len(tags) < 2:
            return {}
        threads: dict[str, dict[int, tuple[str, str]]] = {tag: {} for tag in tags}
        for index, (found, (pid, tid)) in enumerate(zip(tagged, self.scanned.threads, strict=True)):
            threads[found[1] if found else tags[0]][index] = (found[2] if found else pid, tid)
        numbers = [re.fullmatch(r"\D*([0-9]{1,9})", tag) for tag in tags]
        stated = [int(found[1]) for found in numbers if found]
        ranks = [(number, "") for number in stated] if len(set(stated)) == len(tags) else enumerate(tags)
        return {rank: self.scanned.of_threads(threads[tag]) for rank, tag in zip(ranks, tags, strict=True)}

    def normalise(self) -> None:
        scanned, pool = self.scanned, self.scanned.pool
        for old, new in categories.RENAMED.items():
            if pool.find(old) >= 0:
                for category in (scanned.complete.category, scanned.records.category):
                    category[category == pool.find(old)] = pool.intern(new)
        if scanned.arrows is None:
            self._drop_what_is_not_drawn()
        self._flag_untimed()

    def classify(self, part: Part) -> Part:
        return categories.with_kinds(part)

    def assigner(self, metadata: Records) -> KinetoTracks:
        self._assigner = KinetoTracks(self.scanned, metadata, self._live_threads)
        return self._assigner

    def describe(self, part: Part) -> Part:
        part = semantics.describe(memory.describe(_with_mtia_sizes(part), self._assigner.device_name))
        is_imported = self._live_threads is None
        if is_imported and self._listed_devices() and not len(part.rows(Kind.DEVICE_WORK | Kind.RUNTIME)):
            self.scanned.diagnostics.add(Reason.NO_DEVICE_RECORDS, detail="the machine has GPUs")
        # Even a kernel with no duration shows that the operators launch their work.
        uses_accelerator = part.uses_accelerator or bool(part.events.are(Kind.DEVICE_WORK).any())
        for line in (*self.member("ERROR", list), *self.member("WARNING", list)):
            self.scanned.diagnostics.add(Reason.PROFILER_WARNING, detail=clipped(str(line).strip(), 200))
        if is_imported:  # in a recording, Kineto's steps follow the job's own profiler schedule, and not ours
            part = steps.with_steps(part, self.scanned.diagnostics)
        return replace(semantics.with_costs(part), uses_accelerator=uses_accelerator)

    def rank(self, part: Part) -> Rank:
        used = (part.tracks[track] for track in {*distinct(part.events.track), *distinct(part.samples.track)})
        names = sorted({track.group for track in used if track.on_device})
        listed = self._listed_devices()
        return replace(super().rank(part), devices=tuple(_device(name, listed) for name in names))

    def _listed_devices(self) -> dict[str, dict[str, Any]]:
        """Return each device's properties, by its number."""
        entries = [entry for entry in self.member("deviceProperties", list) if isinstance(entry, dict)]
        return {str(natural_number(entry.get("id", index))): entry for index, entry in enumerate(entries)}

    def _drop_what_is_not_drawn(self) -> None:
        scanned, complete, records = self.scanned, self.scanned.complete, self.scanned.records
        spans = np.flatnonzero(self._named(complete.category == scanned.pool.find("Trace"), complete.name, _OWN_SPAN))
        own = self._named(records.category == scanned.pool.find("Trace"), records.name, _OWN_SPAN)
        own |= self._named(records.in_phases("i") & records.has(Flag.GLOBAL_SCOPE), records.name, _OWN_MARKER)
        scanned.diagnostics.add(Reason.PROFILER_BOOKKEEPING, int(own.sum()) + len(spans))
        scanned.complete = complete.drop_in_place(spans)

        # Most ends of launch flows have no start, and one graph launch has hundreds. Correlation ids are better.
        redrawn = np.zeros(len(records), bool)
        if scanned.pool.find("correlation") >= 0:
            for category in scanned.ids(_LAUNCH_FLOW_CATEGORIES):
                redrawn |= records.category == category
            redrawn &= records.in_phases("stf")
        scanned.diagnostics.add(Reason.LAUNCH_FLOWS, int(redrawn.sum()))
        scanned.records = records.take(~(own | redrawn))

    def _named(self, chosen: Mask, names: Ids, pattern: re.Pattern[str]) -> Mask:
        """Narrow a mask to the rows whose name matches."""
        chosen[chosen] = Part(self.scanned.pool).map_texts(names[chosen], lambda name: bool(pattern.match(name)), bool)
        return chosen

    def _flag_untimed(self) -> None:
        """Flag the records at time 0, which is what Kineto writes when it never got a time."""
        scanned, records = self.scanned, self.scanned.records
        is_event = ~records.in_phases("M") & ~records.has(Flag.NO_TIME)
        at_zero = is_event & (records.time == 0)
        if not at_zero.any():
            return
        others = records.time.min(where=is_event & ~at_zero, initial=FOREVER)
        first = min(scanned.complete.start.min(initial=FOREVER), others)
        if not _HOUR < first < FOREVER:
            # This trace may really start at 0, so only zero-length device work is flagged.
            kinds = Part(scanned.pool).map_texts(records.category, categories.kind_of, FLAGS)
            is_work = (kinds & FLAGS(Kind.DEVICE_WORK)) != 0
            at_zero &= is_work & records.in_phases("X") & (records.value == 0)
        records.flags[at_zero] |= np.uint32(Flag.NO_TIME)


def _with_mtia_sizes(part: Part) -> Part:
    if part.pool.find(categories.MTIA) < 0:
        return part
    copies = part.rows(Kind.COPY)
    size = part.arg("size", copies).integers()
    return part.with_args(copies, {"bytes": args.Arg.of(size, size >= 0)})


def _device(name: str, listed: dict[str, dict[str, Any]]) -> Device:
    """Describe a device. Some versions list only the first, so an unlisted one gets the model that the others share."""
    properties = listed.get(name.rpartition(" ")[2])
    if properties is not None:
        return Device(name, str(properties.get("name") or ""), args.to_json(properties) if properties else "")
    models = {str(entry.get("name") or "") for entry in listed.values()}
    model = models.pop() if len(models) == 1 else ""
    return Device(name, model, model_inferred=bool(model))
