"""Decides which capture each replay is of. A wrong owner is worse than none, so whatever is in doubt stays unknown.

A server captures the same kernels for each size of batch, and piece by piece for each layer, so many captures may fit.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from kprof_trace.passes.enrich.graphs import fitting
from kprof_trace.passes.enrich.graphs.captures import Capture
from kprof_trace.passes.enrich.graphs.fitting import Entry, Match, MisfitError
from kprof_trace.util.text import counted

_MOST_PADDING = 8  # a server pads a batch by less than this, or than its own size
_UNSEEN = "its capture was not recorded"


class Replay(NamedTuple):
    form: int  # an index into the distinct lists of entries
    time: int
    capture: int  # our recorder's number for its graph, or -1
    graph_id: int  # or 0
    batch: int  # equal for the replays of one of a server's batches, or -1
    tokens: int  # of that batch, or -1
    requests: int


class Outcome(NamedTuple):
    match: Match | None
    doubt: str = ""  # why it has no owners, or not all of their details


class _Choice(NamedTuple):
    form: int
    options: tuple[int, ...]  # the captures that it may be of
    doubt: str = ""  # why its sizes are unknown, if they are


def match(
    replays: Sequence[Replay],
    forms: Sequence[Sequence[Entry]],
    captures: Sequence[Capture],
    seen: Mapping[int, Capture],
) -> list[Outcome]:
    """Return each replay's outcome. They are in time order. `seen` has the captures that replays name by number."""
    seen = {capture.number: capture for capture in captures if capture.number >= 0} | dict(seen)
    matcher = _Matcher(forms, [capture for capture in captures if capture.number < 0])
    anonymous = [replay for replay in replays if replay.capture not in seen]
    outcomes = map(matcher.outcome, matcher.choose(anonymous))

    @cache
    def of_seen(form: int, number: int) -> Outcome:
        entries, capture = forms[form], seen[number]
        if len(entries) != len(capture.nodes):
            return Outcome(None, _other_count(entries, len(capture.nodes)))
        try:
            return _outcome(fitting.fit(entries, capture))
        except MisfitError as why:
            return Outcome(None, str(why))

    return [of_seen(replay.form, replay.capture) if replay.capture in seen else next(outcomes) for replay in replays]


class _Matcher:
    def __init__(self, forms: Sequence[Sequence[Entry]], captures: Sequence[Capture]) -> None:
        self._forms, self._captures = forms, captures
        self._by_count: dict[int, list[int]] = defaultdict(list)
        self._series: dict[object, list[int]] = defaultdict(list)  # of the pieces of a model
        for number, capture in enumerate(captures):
            self._by_count[len(capture.nodes)].append(number)
            if capture.label and capture.label.is_piecewise:
                self._series[capture.series].append(number)
        self._misfits: dict[int, str] = {}
        self._fits, self._by_size, self.outcome = cache(self._fit), cache(self._of_size), cache(self._outcome)

    def choose(self, replays: Sequence[Replay]) -> list[_Choice]:
        first_run = {replay.graph_id: replay.time for replay in reversed(replays) if replay.graph_id}
        replays = _with_largest_batches(replays)
        options = [self._made_before(replay.form, first_run.get(replay.graph_id, replay.time)) for replay in replays]
        self._narrow_to_pieces(replays, options)
        _narrow_by_elimination(replays, options)
        choices = [
            self._by_size(replay.form, own, replay.tokens, replay.requests)
            for replay, own in zip(replays, options, strict=True)
        ]
        return self._without_rivals(choices, [replay.graph_id for replay in replays])

    def _fit(self, form: int) -> dict[int, Match]:
        found = {}
        for number in self._by_count.get(len(self._forms[form]), ()):
            try:
                found[number] = fitting.fit(self._forms[form], self._captures[number])
            except MisfitError as why:
                self._misfits.setdefault(form, str(why))
        return found

    def _made_before(self, form: int, time: int) -> tuple[int, ...]:
        ends = ((number, self._captures[number].end) for number in self._fits(form))
        return tuple(number for number, end in ends if end is None or end <= time)

    def _narrow_to_pieces(self, replays: Sequence[Replay], options: list[tuple[int, ...]]) -> None:
        """In piecewise mode, a batch's n-th replay is of the n-th capture of its size."""
        batches = defaultdict(list)
        for position, replay in enumerate(replays if self._series else ()):
            batches[replay.batch].append(position)
        for batch, own in batches.items():
            allowed = [set(options[position]) for position in own]
            whole = [
                pieces
                for pieces in self._series.values()
                if (len(own) == len(pieces) or (batch < 0 and len(own) % len(pieces) == 0))
                and all(pieces[place % len(pieces)] in some for place, some in enumerate(allowed))
            ]
            for place, position in enumerate(own if whole else ()):
                options[position] = tuple(pieces[place % len(pieces)] for pieces in whole)

    def _of_size(self, form: int, options: tuple[int, ...], tokens: int, requests: int) -> _Choice:
        """A server replays the graph of the smallest size that holds its batch."""
        labels = {number: label for number in options if (label := self._captures[number].label)}
        wanted = {number: requests if label.counts_requests else tokens for number, label in labels.items()}
        if not labels or len(labels) < len(options) or min(wanted.values()) <= 0:
            return _Choice(form, options)
        padding = {number: label.size - wanted[number] for number, label in labels.items()}
        plausible = {number: by for number, by in padding.items() if 0 <= by < max(_MOST_PADDING, wanted[number])}
        if not plausible:
            return _Choice(
                form, options, f"no capture is for a batch of {max(wanted.values()):,}, so shapes are unknown"
            )
        least = min(plausible.values())
        return _Choice(form, tuple(number for number, by in plausible.items() if by == least))

    def _without_rivals(self, choices: Sequence[_Choice], graph_ids: Sequence[int]) -> list[_Choice]:
        """A capture makes one graph. If several graphs fit it, nothing says which of them is its own."""
        kernels = [frozenset((entry.name, entry.grid) for entry in entries) for entries in self._forms]
        claims: dict[tuple[int, ...], set[tuple[object, int]]] = defaultdict(set)
        for (form, options, doubt), graph_id in set(zip(choices, graph_ids, strict=True)):
            if len(options) == 1 and not doubt:
                claims[options].add((kernels[form], graph_id))

        @cache
        def checked(choice: _Choice) -> _Choice:
            rivals = claims[choice.options]
            if len({own for own, _ in rivals}) > 1:
                return _Choice(choice.form, (), "graphs of different kernels fit the same capture")
            doubt = "several graphs fit the same capture, so shapes are unknown" * (len(rivals) > 1)
            return choice._replace(doubt=choice.doubt or doubt)

        return list(map(checked, choices))

    def _outcome(self, choice: _Choice) -> Outcome:
        entries, fits = self._forms[choice.form], self._fits(choice.form)
        if not choice.options:
            if fits:
                return Outcome(None, choice.doubt or "it ran before any capture that fits it")
            nearest = min(self._by_count, key=lambda count: abs(count - len(entries)), default=None)
            return Outcome(
                None, self._misfits.get(choice.form) or (_other_count(entries, nearest) if nearest else _UNSEEN)
            )
        matches = [fits[number] for number in choice.options]
        if len({tuple(node.owner.operator for node in one.nodes) for one in matches}) > 1:
            return Outcome(None, f"{len(matches)} captures of different operators fit it")
        found = fitting.agreed(matches)
        if choice.doubt:
            return Outcome(fitting.without_sizes(found), choice.doubt)
        if any(
            node.owner.shape != first.owner.shape for node, first in zip(found.nodes, matches[0].nodes, strict=True)
        ):
            return Outcome(found, f"{len(matches)} captures of different shapes fit it, so those shapes are unknown")
        return _outcome(found)


def _with_largest_batches(replays: Sequence[Replay]) -> list[Replay]:
    """A graph holds the largest batch that it ran. Ranks may pad theirs further, to agree with each other."""
    tokens, requests = defaultdict[int, int](int), defaultdict[int, int](int)
    for replay in replays:
        tokens[replay.graph_id] = max(tokens[replay.graph_id], replay.tokens)
        requests[replay.graph_id] = max(requests[replay.graph_id], replay.requests)
    return [
        one._replace(tokens=tokens[one.graph_id], requests=requests[one.graph_id]) if one.graph_id else one
        for one in replays
    ]


def _narrow_by_elimination(replays: Sequence[Replay], options: list[tuple[int, ...]]) -> None:
    """A capture that is one graph's only option is no later graph's. torch.compile replays each as it is made."""
    taken: set[int] = set()
    left: dict[int, int] = {}
    for replay, own in zip(replays, options, strict=True):
        if replay.graph_id and replay.graph_id not in left and len(free := set(own) - taken) == 1:
            taken |= free
            left[replay.graph_id] = free.pop()
    for position, replay in enumerate(replays):
        if left.get(replay.graph_id) in options[position]:
            options[position] = (left[replay.graph_id],)


def _outcome(found: Match) -> Outcome:
    is_partial = any(node.operator_call >= 0 and not node.owner.shape for node in found.nodes)
    return Outcome(found, "it runs one kernel on several streams, and the trace has no node ids" * is_partial)


def _other_count(entries: Sequence[Entry], captured: int) -> str:
    return f"it has {counted(len(entries), 'node')}, and the nearest capture {captured:,}"
