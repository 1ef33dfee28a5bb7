"""Merges traces into one timeline: reads each, numbers the ranks, aligns them and joins their collectives."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from kprof_trace import progress, readers
from kprof_trace.errors import TraceError
from kprof_trace.model.columns import Column, groups
from kprof_trace.model.communication import Collectives, find_collectives
from kprof_trace.model.notes import Ledger, Note
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason
from kprof_trace.model.spans import spell_runs
from kprof_trace.model.spool import Spool, freeze
from kprof_trace.model.timeline import ClockFit, PartSource, Rank, Timeline
from kprof_trace.parallel import Executor, map_in_order
from kprof_trace.passes.align import ranks
from kprof_trace.passes.align.ranks import Member
from kprof_trace.passes.merge import matching
from kprof_trace.text import listing, valid_unicode

Offsets = Mapping[int, int] | Sequence[int]
LAYOUTS = ("ranks", "devices")
_RANK_IN_NAME = re.compile(r"(?:rank|worker)[-_ ]?(\d{1,9})", re.IGNORECASE)
_MAX_OFFSET = 2**61


@dataclass
class _Surveyed:
    """One rank of one input, as a worker hands it back."""

    rank: Rank
    frozen: list[bytes]
    collectives: list[Collectives]  # of each part
    start: int | None


def merge(
    inputs: Sequence[Path | Timeline],
    align: str = "auto",
    offsets: Offsets | None = None,
    executor: Executor | None = None,
    layout: str = "ranks",
) -> Timeline:
    if align not in ("auto", "none"):
        raise TraceError(f"align: {align!r} is neither 'auto' nor 'none'")
    if layout not in LAYOUTS:
        raise TraceError(f"layout: {layout!r} is neither 'ranks' nor 'devices'")
    ledger = Ledger()
    members, part_sizes = _read_all(readers.expand_folders(inputs), executor, ledger)
    _number(members, ledger)
    _set_offsets(members, offsets)
    order = sorted(range(len(members)), key=lambda index: members[index].rank.number or 0)
    members, part_sizes = [members[index] for index in order], [part_sizes[index] for index in order]
    ranks.align(members, align == "auto", ledger)

    fits = [member.alignment.fit if member.alignment else ClockFit() for member in members]
    moved = [
        replace(m.collectives, start=fit(m.collectives.start), end=fit(m.collectives.end))
        for m, fit in zip(members, fits, strict=True)
    ]
    # A rank that is doubled, or whose clock is unrelated, did not wait for the others.
    seen: set[int | None] = set()
    for index, member in enumerate(members):
        unrelated = member.clock != members[0].clock and member.alignment and member.alignment.method == "none"
        if unrelated or (member.rank.number in seen and _overlaps_earlier(moved, members, index)):
            moved[index] = moved[index].take(np.zeros(0, int))
        seen.add(member.rank.number)
    matches = matching.match(
        moved, [member.rank.number or 0 for member in members], [fit.error_ns or 0 for fit in fits]
    )
    shares = dict(groups(matches.member))
    merged = tuple(
        _merged_rank(member, fit, sizes, matches.take(shares.get(index, np.zeros(0, int))))
        for index, (member, fit, sizes) in enumerate(zip(members, fits, part_sizes, strict=True))
    )
    clock = "unix" if members[0].clock == "unix" else "local"
    start = min(member.start + fit.offset_ns for member, fit in zip(members, fits, strict=True))
    return Timeline(merged, clock, 0, layout, ledger.freeze()).without_negative_times(start)


def _overlaps_earlier(moved: list[Collectives], members: list[Member], index: int) -> bool:
    """Files of one rank from successive profiling cycles do not overlap, and each has its own partners."""
    ours = moved[index]
    twins = (moved[other] for other in range(index) if members[other].rank.number == members[index].rank.number)
    return any(
        len(t) and len(ours) and t.start.min() < ours.end.max() and ours.start.min() < t.end.max() for t in twins
    )


def _survey(given: Path | Timeline) -> tuple[Timeline, list[_Surveyed]]:
    """The per-rank work of reading. It runs on any worker that can see the file."""
    timeline = readers.read(given) if isinstance(given, Path) else given
    found = []
    for rank in timeline.ranks:
        surveyed = _Surveyed(replace(rank, parts=()), [], [], None)
        for part in rank.load():
            surveyed.frozen.append(freeze(part))
            surveyed.collectives.append(find_collectives(part))
            if span := part.span():
                surveyed.start = span[0] if surveyed.start is None else min(surveyed.start, span[0])
        found.append(surveyed)
    return replace(timeline, ranks=()), found


def _read_all(
    inputs: list[Path | Timeline], executor: Executor | None, ledger: Ledger
) -> tuple[list[Member], list[list[int]]]:
    """Return the members, and how many collectives each of their parts has."""
    spool, members, sizes = Spool(), [], []
    jobs = [(given.absolute() if executor and isinstance(given, Path) else given,) for given in inputs]
    for index, (timeline, found) in enumerate(map_in_order(_survey, jobs, executor)):
        progress.report("Reading", index + 1, len(inputs))
        given = inputs[index]
        name = valid_unicode(given.name) if isinstance(given, Path) else f"trace {index}"
        ledger.extend(_from_file(note, name) if len(inputs) > 1 else note for note in timeline.notes)
        for surveyed in found:
            rank = replace(surveyed.rank, parts=tuple(map(spool.keep, surveyed.frozen)))
            if rank.alignment and rank.alignment.method != "none":  # it shares a clock with the rest of its file
                rank = replace(
                    rank, measured=ClockFit(error_ns=rank.alignment.fit.error_ns, reference=f"input {index}")
                )
            # Kineto's times are Unix time, even when the file has lost its base.
            clock = "unix" if timeline.clock == "unix" else "kineto" if rank.producer == "kineto" else f"input {index}"
            collectives = Collectives.concat(surveyed.collectives or [find_collectives(Part())])
            members.append(Member(rank, name, clock, surveyed.start or 0, collectives))
            sizes.append([len(table) for table in surveyed.collectives])
    return members, sizes


def _from_file(note: Note, name: str) -> Note:
    if note.severity == "info":
        return replace(note, position=None)
    place = name if note.position is None else f"{name} at byte {note.position}"
    return replace(note, position=None, detail=f"{note.detail} in {place}".strip())


def _number(members: list[Member], ledger: Ledger) -> None:
    """Take each rank's number from its metadata, else its file's name, else its place among the inputs."""
    numbers = [member.rank.number for member in members]
    named = [int(found[-1]) if (found := _RANK_IN_NAME.findall(member.file)) else None for member in members]
    numbers = [from_name if number is None else number for number, from_name in zip(numbers, named, strict=True)]
    for index, member in enumerate(members):
        if numbers[index] is None:
            numbers[index] = next(free for free in range(index, 2 * len(members) + 1) if free not in numbers)
        member.rank = replace(member.rank, number=numbers[index])
    for number, count in Counter(numbers).items():
        twins = [member for member in members if member.rank.number == number]
        if count > 1 and len({member.rank.label for member in twins}) < count:
            ledger.add(Reason.RANK_DOUBLED, detail=f"rank {number} in {listing(member.file for member in twins)}")
            for copy, member in enumerate(twins, 1):
                member.rank = replace(member.rank, label=f"{member.file} ({copy})")
    present = {number or 0 for number in numbers}
    size = max((member.rank.world_size or 0 for member in members), default=0) or max(present) + 1
    missing = [number for number in range(min(size, 10**6)) if number not in present]
    if not ledger.count(Reason.RANK_MISSING):
        ledger.add(Reason.RANK_MISSING, len(missing), detail=listing(spell_runs(missing)))


def _set_offsets(members: list[Member], offsets: Offsets | None) -> None:
    numbers = [member.rank.number or 0 for member in members]
    if offsets is not None and not isinstance(offsets, Mapping):
        if len(offsets) != len(members):
            raise TraceError(f"offsets: there are {len(offsets)} for {len(members)} ranks")
        offsets = dict(zip(numbers, offsets, strict=True))
    for number, offset in (offsets or {}).items():
        if number not in numbers:
            raise TraceError(f"offsets: there is no rank {number!r}; the ranks are: {listing(spell_runs(numbers))}")
        if not hasattr(offset, "__index__") or abs(offset) > _MAX_OFFSET:
            raise TraceError(f"offsets: {offset!r} is not a whole number of nanoseconds that fits")
        for member in members:
            if member.rank.number == number:
                member.manual_ns = operator.index(offset)


def _merged_rank(member: Member, fit: ClockFit, sizes: list[int], matches: matching.Matches) -> Rank:
    part_of = np.repeat(np.arange(len(sizes)), sizes)[matches.index]
    sources = []
    for index, source in enumerate(member.rank.parts):
        own = matches.take(part_of == index)
        sources.append(partial(_load, source, member.collectives.row[own.index], own))
    return replace(member.rank, parts=tuple(sources), measured=None, alignment=member.alignment).retimed(fit)


def _load(source: PartSource, rows: Column, matches: matching.Matches) -> Part:
    return matching.show(source(), rows, matches)
