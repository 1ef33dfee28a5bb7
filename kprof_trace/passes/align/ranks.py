"""Decides how far to move each rank to reach the lowest rank's clock."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kprof_trace.model.clocks import ClockFit
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.reasons import Reason
from kprof_trace.model.timeline import Alignment, AlignmentMethod, Rank
from kprof_trace.passes.align import collective_fit, message_fit
from kprof_trace.passes.align.participants import Participants

_MAX_PARTNERS = 4


@dataclass
class Member:
    """One rank of a merge."""

    rank: Rank
    file: str
    folder: str
    clock: str  # ranks with equal values need no alignment to be compared
    start: int
    participants: Participants
    participants_per_part: list[int]
    manual_ns: int | None = None
    alignment: Alignment | None = None

    @property
    def number(self) -> int:
        return self.rank.number or 0

    @property
    def fit(self) -> ClockFit:
        return self.alignment.fit if self.alignment else ClockFit()

    @property
    def title(self) -> str:
        return f"rank {self.rank.number}"


def align(members: Sequence[Member], automatic: bool, diagnostics: Diagnostics) -> None:
    """Give each member its alignment. They are in order of rank."""
    reference = members[0]
    reference.alignment = Alignment(AlignmentMethod.REFERENCE, ClockFit(error_ns=0))
    for member in members:
        if member.manual_ns is not None and (member is not reference or member.manual_ns):
            member.alignment = Alignment(AlignmentMethod.MANUAL, ClockFit(member.manual_ns))
    failures = _align_by_evidence(members) if automatic else {}
    for index, member in enumerate(members):
        if member.alignment is None:
            together = automatic and member.clock != reference.clock
            start = reference.start + reference.alignment.fit.offset_ns
            member.alignment = Alignment(AlignmentMethod.NONE, ClockFit(start - member.start if together else 0))
            if together:
                diagnostics.add(Reason.UNRELATED_CLOCKS, detail=member.title)
            elif automatic:
                diagnostics.add(Reason.RANK_NOT_ALIGNED, detail=f"{member.title}: {failures[index]}")
        # Restate the fit relative to the rank's start.
        fit = member.alignment.fit
        moved = replace(fit, offset_ns=fit.offset_at(member.start), origin_ns=member.start, reference="")
        member.alignment = replace(member.alignment, fit=moved)


def _align_by_evidence(members: Sequence[Member]) -> dict[int, str]:
    """Align ranks to those already aligned, since some share a group only with their neighbours.

    Returns the reason for each member that could not be aligned.
    """
    failures: dict[int, str] = {}
    tried: set[tuple[int, int]] = set()
    groups = [set(np.unique(member.participants.group[member.participants.evidence]).tolist()) for member in members]
    aligned = [0]
    while True:
        before = len(aligned)
        for index, member in enumerate(members):
            if member.alignment is not None:
                continue
            measured = (_measured(member, members[other]) for other in aligned)
            member.alignment = next(filter(None, measured), None)
            partners = [other for other in aligned if groups[index] & groups[other]][:_MAX_PARTNERS] or [0]
            for other in partners:
                if member.alignment is None and (index, other) not in tried:
                    tried.add((index, other))
                    try:
                        fit = collective_fit.fit(member.participants, members[other].participants)
                        member.alignment = Alignment(AlignmentMethod.COLLECTIVES, fit.then(members[other].fit))
                    except collective_fit.NoFitError as failure:
                        failures.setdefault(index, str(failure))
            if member.alignment is not None:
                aligned.append(index)
        if len(aligned) == before and not _align_by_messages(members, aligned):
            return failures


def _align_by_messages(members: Sequence[Member], aligned: list[int]) -> bool:
    """Align the ranks that exchange messages with an aligned one, and return whether there were any."""
    of_number, before = {members[index].number: members[index] for index in aligned}, len(aligned)
    for index, member in enumerate(members):
        peers = np.unique(member.participants.peer).tolist() if member.alignment is None else ()
        for partner in (of_number[peer] for peer in peers if peer in of_number):
            if fit := message_fit.fit(member.participants, member.number, partner.participants, partner.number):
                member.alignment = Alignment(AlignmentMethod.COLLECTIVES, fit.then(partner.fit))
                aligned.append(index)
                break
    return len(aligned) > before


def _measured(member: Member, partner: Member) -> Alignment | None:
    ours, theirs = member.rank.measured, partner.rank.measured
    if ours is None or theirs is None or ours.reference != theirs.reference:
        return None
    # Ranks that come from one merged file keep the method that put them together.
    method = member.rank.alignment.method if member.rank.alignment else AlignmentMethod.MEASURED
    method = AlignmentMethod.MEASURED if method == AlignmentMethod.REFERENCE else method
    with contextlib.suppress(ZeroDivisionError):
        return Alignment(method, ours.then(theirs.inverse()).then(partner.fit))
    return None
