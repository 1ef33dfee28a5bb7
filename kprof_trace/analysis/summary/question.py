"""The interface of the classes that make a summary's tables."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from kprof_trace.analysis.hints import NO_HINTS, Hints
from kprof_trace.analysis.index import Index
from kprof_trace.model.timeline import Rank, Timeline
from kprof_trace.util.choices import By


@dataclass(frozen=True, kw_only=True)
class Query:
    """What the user asked for."""

    filter: re.Pattern[str] = re.compile("")
    by: By | None = None
    ops: bool = False


class Question(ABC):
    """A question is given every part, rank by rank, and then has its rows. `Summary` lists those of a summary."""

    @abstractmethod
    def add(self, index: Index) -> None: ...

    def finish_rank(self, rank: Rank) -> None:  # noqa: B027
        """Called after a rank's last part, for a question whose rows are each about a whole rank."""


def ask(questions: Collection[Question], timeline: Timeline, hints: Hints = NO_HINTS) -> None:
    """Load each part once, and give it to all the questions."""
    for rank in timeline.ranks:
        ask_rank(questions, rank, (Index(rank, part, hints) for part in rank.load()))


def ask_rank(questions: Collection[Question], rank: Rank, indexes: Iterable[Index]) -> None:
    for index in indexes:
        for question in questions:
            question.add(index)
    for question in questions:
        question.finish_rank(rank)
