"""Makes one timeline of many ranks: numbers them, aligns them and matches their collectives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from kprof_trace.model.columns import NO_ROWS, groups
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.timeline import AlignmentMethod, Clock, Rank, Timeline
from kprof_trace.passes.align import ranks
from kprof_trace.passes.align.participants import Participants
from kprof_trace.passes.align.ranks import Member
from kprof_trace.passes.merge import matching, numbering
from kprof_trace.util.choices import Align, Layout
from kprof_trace.util.text import natural_order


@dataclass(frozen=True, kw_only=True)
class MergeOptions:
    align: Align = Align.AUTO
    offsets: numbering.Offsets | None = None
    layout: Layout = Layout.RANKS


def join(members: Sequence[Member], options: MergeOptions, diagnostics: Diagnostics) -> Timeline:
    numbering.number(members, diagnostics)
    numbering.set_offsets(members, options.offsets)
    members = sorted(members, key=lambda member: (natural_order(member.rank.replica), member.number))
    merged: list[Rank] = []
    links = 0
    for name in dict.fromkeys(member.rank.replica for member in members):
        replica = [member for member in members if member.rank.replica == name]
        _distrust_duplicate_ranks(replica)
        ranks.align(replica, options.align == Align.AUTO, diagnostics)
        numbers, errors = [member.number for member in replica], [member.fit.error_ns or 0 for member in replica]
        matches = matching.match(_participants_to_match(replica), numbers, errors, links)
        links += len(matches)
        of_member = dict(groups(matches.member))
        merged += (_merged(member, matches.take(of_member.get(index, NO_ROWS))) for index, member in enumerate(replica))
    clock = Clock.UNIX if members[0].clock == Clock.UNIX else Clock.LOCAL
    start = min(member.start + member.fit.offset_ns for member in members)
    timeline = Timeline(tuple(merged), clock, layout=options.layout, notes=diagnostics.freeze())
    return timeline.without_negative_times(start)


def _distrust_duplicate_ranks(members: Sequence[Member]) -> None:
    """Stop collectives from aligning clocks if two traces of one rank overlap: their partners are ambiguous."""
    by_number = sorted(members, key=lambda member: (member.number, member.start))
    pairs = ((a.participants, b.participants) for a, b in pairwise(by_number) if a.number == b.number)
    if any(_overlap(first, second) and not np.array_equal(first.end, second.end) for first, second in pairs):
        for member in members:
            member.participants = replace(member.participants, evidence=np.zeros(len(member.participants), bool))


def _participants_to_match(members: Sequence[Member]) -> list[Participants]:
    """Return each member's collectives, or none for a duplicate rank or one with an unrelated clock.

    Files of one rank from successive profiling cycles are not duplicates: they do not overlap, and each has its own
    partners.
    """
    found: list[Participants] = []
    earlier: dict[int, list[Participants]] = {}
    for member in members:
        participants, twins = member.participants.retimed(member.fit), earlier.setdefault(member.number, [])
        is_unaligned = member.alignment is not None and member.alignment.method == AlignmentMethod.NONE
        if (is_unaligned and member.clock != members[0].clock) or any(_overlap(participants, twin) for twin in twins):
            participants = participants.take(NO_ROWS)
        twins.append(participants)
        found.append(participants)
    return found


def _overlap(first: Participants, second: Participants) -> bool:
    if not len(first) or not len(second):
        return False
    return bool(first.start.min() < second.end.max() and second.start.min() < first.end.max())


def _merged(member: Member, matches: matching.Matches) -> Rank:
    part_of_participant = np.repeat(np.arange(len(member.participants_per_part)), member.participants_per_part)
    of_part = dict(groups(part_of_participant[matches.participant]))
    found = (matches.take(of_part.get(index, NO_ROWS)) for index in range(len(member.rank.parts)))
    rank = member.rank.mapped_each(partial(matching.with_matches, own) for own in found)
    return replace(rank, measured=None, alignment=member.alignment).retimed(member.fit)
