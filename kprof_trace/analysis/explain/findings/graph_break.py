"""A compiled function runs as several graphs, or a part of it runs eagerly because Dynamo gave up on it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from kprof_trace.analysis.explain import compiled
from kprof_trace.analysis.explain.candidates import Candidate, Evidence, time_by_step, without_intervals
from kprof_trace.analysis.explain.compiled import Advice
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.host import HostThreads, Points, Spans
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.locations import location_of
from kprof_trace.analysis.explain.rule import MIN_SHARE, Context, Finding, Rule, Text
from kprof_trace.knowledge import compiler
from kprof_trace.knowledge.compiler import Break
from kprof_trace.model import intervals
from kprof_trace.model.columns import FOREVER, Column, Rows, distinct, groups, marked, pick, unique
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Kind, Trait
from kprof_trace.model.part import Part
from kprof_trace.passes.enrich import compilations
from kprof_trace.util.text import clipped, counted, duration, listing

_GAVE_UP = "gave up"  # the subject of that candidate
_MIN_MISSES = 2
_MAX_LISTED = 12
_FOR_BREAK = {
    Break.BRANCH: Advice(
        "Do not branch on a tensor's value: compute both sides and choose with torch.where, or use torch.cond.",
        "x = torch.where(condition, a, b)",
    ),
    Break.SCALAR: Advice(
        "Keep the value in a tensor, and call .item() outside the compiled function. Or let Dynamo capture it.",
        "torch._dynamo.config.capture_scalar_outputs = True",
    ),
    Break.DYNAMIC_SHAPE: Advice(
        "Use a mask of fixed shape, or let Dynamo capture operators whose result's shape depends on the data.",
        "torch._dynamo.config.capture_dynamic_output_shape_ops = True",
    ),
    Break.PRINT: Advice(
        "Print outside the compiled function, or let Dynamo put the printing off until its end.",
        "torch._dynamo.config.reorderable_logging_functions.add(print)",
    ),
    Break.REQUESTED: Advice(
        "The code asks for this break. Move that call out of the compiled function, or make it a custom operator.",
        '@torch.library.custom_op("library::name", mutates_args=())',
    ),
    Break.OTHER: Advice(
        "Move what Dynamo cannot trace out of the compiled function. With fullgraph=True, it raises an error at each "
        "break, with its line and reason.",
        compiled.FIND_BREAKS,
    ),
}


@dataclass
class Breaks(Evidence):
    """If Dynamo gave up, the count and the time are of the calls that ran eagerly, and otherwise of the breaks."""

    crossings: int = 0  # how often a compiled function was entered from another, which only a break causes
    crossing_ns: int = 0
    by_place: Counter[str] = field(default_factory=Counter)  # that time. Without lines, a place is a compile id
    reasons: dict[str, str] = field(default_factory=dict)  # by line
    given_up: tuple[tuple[str, ...], ...] = ()  # see `Field.GIVEN_UP`

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        by_place = Counter[str]()
        for part in parts:
            by_place.update(part.by_place)
        reasons = {line: reason for part in parts for line, reason in part.reasons.items()}
        given_up = tuple(dict.fromkeys(one for part in parts for one in part.given_up))
        return replace(super().total(parts), by_place=by_place, reasons=reasons, given_up=given_up)

    @property
    def lines(self) -> list[str]:
        """The costliest is first."""
        return sorted(self.reasons, key=lambda line: -self.by_place[line])


class GraphBreakRule(Rule[Breaks]):
    id = "graph-break"
    kind = "compile"
    min_share = 0.02  # lower than most, since the saving leaves out what one graph could fuse
    supersedes = ("small-operators", "elementwise")  # their advice is to compile

    def detect(self, graph: PartGraph) -> Iterator[Candidate[Breaks]]:
        """After a break, the rest of a function is compiled as another, which the first part calls."""
        host, part = graph.host, graph.host.part
        is_followed = marked(host.rows, len(part.events))
        regions, missed = unique(compilations.regions(part)), unique(compilations.missed_lookups(part))
        regions, missed = regions[is_followed[regions]], missed[is_followed[missed]]
        if not len(regions) and not len(missed):
            return
        entered = np.append(regions, missed)
        parents = np.append(pick(regions, part.enclosing(regions)), part.holding(regions, missed))
        is_crossing = (parents >= 0) & (part.events.start[entered] >= host.survey.warm_up_end)
        listed = compilations.listed(part, Field.GRAPH_BREAKS, part.compiler_events.row, 2)
        seen = Breaks(reasons={pair[0]: pair[1] for pair in listed})
        if is_crossing.any():
            for candidate in _joined_up(graph, regions, entered[is_crossing], parents[is_crossing], seen):
                seen = candidate.evidence
                yield candidate
        yield from _running_eagerly(graph, regions, missed[part.events.start[missed] >= host.survey.warm_up_end], seen)

    def describe(self, found: Finding[Breaks], context: Context) -> Text:
        seen = found.evidence
        if found.subject == _GAVE_UP:
            return _describe_giving_up(seen)
        words, code = _FOR_BREAK[compiler.break_of(seen.reasons[seen.lines[0]] if seen.reasons else "")]
        return Text(
            "Graph breaks split the compiled code",
            _about_breaks(seen),
            words,
            assumes="each function is one graph, with the same kernels",
            caveat="One graph may also fuse kernels across the breaks, which would save more.",
            code=code,
        )


def _joined_up(
    graph: PartGraph, regions: Rows, entered: Rows, parents: Rows, seen: Breaks
) -> Iterator[Candidate[Breaks]]:
    """One graph has none of the overhead between two graphs' work, and only one node in the backward pass."""
    host, part, own = graph.host, graph.host.part, graph.intervals
    kernels = part.having(Trait.COMPILED_GRAPH | Trait.STARTS_WORK, host.rows)
    working = intervals.joined(*host.spans(np.append(host.called, kernels)))
    is_between = own.is_overhead & ~own.within(working)
    is_crossing = is_between & own.within(host.spans(parents))
    gaps = _gaps_at(working, host.spans(entered)[0])
    is_crossing &= own.within(gaps)
    nodes = host.spans(part.having(Trait.COMPILED_BACKWARD, host.rows))
    of_backward = is_between & own.within(nodes) & own.within(_gaps_at(working, np.concatenate(nodes)))
    factors = np.where(is_crossing, 0, 1 - of_backward * np.isin(regions, entered).mean())
    for candidate in without_intervals(graph, factors < 1, seen):
        found, saved = candidate.evidence, graph.own_ns * (1 - factors)
        found.count = found.crossings = len(entered)
        found.time_ns = found.crossing_ns = int(saved.sum())
        found.by_step = time_by_step(graph, host.time(own.start), saved)
        before = np.append(0, np.cumsum(saved * is_crossing))
        times = before[np.searchsorted(own.start, gaps[1])] - before[np.searchsorted(own.start, gaps[0])]
        found.by_place = _by_place(part, parents, times * found.time_ns / max(times.sum(), 1))
        found.location = compiled.at_line(found.location, next(iter(found.lines), ""))
        candidate.change = graph.change(factors)
        yield candidate


def _gaps_at(working: Spans, points: Points) -> Spans:
    """Return the span between two of these sorted spans that each point is in."""
    start, end = working
    after = np.searchsorted(start, points)
    return np.append(0, end)[after], np.append(start, np.iinfo(np.int64).max)[after]


def _by_place(part: Part, parents: Rows, times: Column) -> Counter[str]:
    """Charge each crossing to the break that ended the graph before it."""
    found = Counter[str]()
    for _, members in groups(part.events.name[parents]):
        parent = parents[members[:1]]
        breaks = compilations.listed(part, Field.GRAPH_BREAKS, parent, 2)
        compile_id = part.pool.text(int(compilations.stated_ids(part, parent)[0]))
        found[breaks[0][0] if breaks else compiler.function_number(compile_id)] += int(times[members].sum())
    return found


def _running_eagerly(graph: PartGraph, regions: Rows, missed: Rows, seen: Breaks) -> Iterator[Candidate[Breaks]]:
    """What compiling the code would gain depends on the back end and on what it fuses, so there is no saving."""
    host, part, tasks = graph.host, graph.host.part, graph.tasks
    given_up = tuple(compilations.listed(part, Field.GIVEN_UP, missed, 3))
    if not given_up:
        missed = _recurring(part, missed)
    if not len(missed):
        return
    parents = part.holding(regions, missed)
    start, end = intervals.joined(*_eager_spans(host, regions, missed, parents))
    steady = graph.intervals.take(graph.is_own)
    times = intervals.time_covered(steady.start, steady.end, start, end)
    launched = np.flatnonzero(tasks.is_launched)
    launched = launched[intervals.covers(start, end, host.spans(tasks.call[launched])[0])]
    time = max(int(times.sum()), int(tasks.duration[launched].sum()))
    is_run = (graph.intervals.cause != Cause.EXCLUDED) & (host.thread_at(graph.intervals.start) == host.main)
    if time >= MIN_SHARE * graph.intervals.duration[is_run].sum():
        breaks = compilations.listed(part, Field.GRAPH_BREAKS, parents[parents >= 0], 2)
        line = breaks[0][0] if breaks else given_up[0][1] if given_up else ""
        location = compiled.at_line(location_of(host, int(missed[0])), line)
        found = replace(seen, count=len(missed), time_ns=time, location=location, by_step=Counter(), given_up=given_up)
        yield Candidate(found, subject=_GAVE_UP)


def _recurring(part: Part, missed: Rows) -> Rows:
    """Dynamo's first look at a function that it then skips for good is a miss too. Those come with compilations."""
    events, compiling = part.events, part.having(Trait.COMPILING, part.compiler_events.row)
    if len(part.steps) < _MIN_MISSES:
        missed = missed.compress(events.start[missed] >= events.end[compiling].max(initial=-FOREVER))
        return missed if len(missed) >= _MIN_MISSES else missed[:0]
    missed = missed.compress(~np.isin(events.step[missed], events.step[compiling]))
    return missed if len(distinct(events.step[missed])) >= _MIN_MISSES else missed[:0]


def _eager_spans(host: HostThreads, regions: Rows, missed: Rows, parents: Rows) -> Spans:
    """A function's end is not recorded. It is over when its caller is, or when the job goes on to something else."""
    part, events = host.part, host.part.events
    stages = Trait.BACKWARD | Trait.OPTIMIZER_STEP | Trait.LOADS_INPUT
    following = compilations.next_on_thread(part, missed, np.append(regions, part.having(stages, host.rows)))
    around = np.where(parents >= 0, parents, part.holding(part.rows(Kind.RANGE), missed))
    end = np.where(around >= 0, events.end[around], host.end)
    end = np.where(following >= 0, np.minimum(end, events.start[following]), end)
    step_ends = np.array([*(step.end for step in part.steps), host.end])
    end = np.minimum(end, step_ends[np.minimum(np.searchsorted(step_ends, events.end[missed]), len(step_ends) - 1)])
    return host.spans(missed)[1], host.point(host.thread[missed], np.maximum(end, events.end[missed]))


def _about_breaks(seen: Breaks) -> str:
    count = counted(len(seen.reasons or seen.by_place), "graph break")
    text = f"The compiled code has {count}." if seen.reasons else f"The trace shows about {count}."
    if seen.crossings:
        text += f" Crossing a break {counted(seen.crossings, 'time')} cost {duration(seen.crossing_ns)} of overhead."
    for line in seen.lines[:_MAX_LISTED]:
        cost = f", {duration(seen.by_place[line])}" if seen.by_place[line] else ""
        text += f" At {line}{cost}: {_in_words(seen.reasons[line])}."
    if rest := seen.lines[_MAX_LISTED:]:
        text += f" The others are at {listing(rest, len(rest))}."
    if not seen.reasons:
        text += " TORCH_LOGS=graph_breaks, or kprof_trace.record(), gives their lines."
    return text


def _in_words(reason: str) -> str:
    """For the commonest breaks Dynamo's own heading names only its internals, such as "generic_jump"."""
    plain = {Break.BRANCH: "a branch on a tensor's value", Break.PRINT: "a call of print()"}
    return plain.get(compiler.break_of(reason)) or clipped(reason.partition(": ")[0], 100).rstrip(".")


def _describe_giving_up(seen: Breaks) -> Text:
    evidence = f"In {counted(seen.count, 'call')} no compiled version fitted, and about {duration(seen.time_ns)} of "
    evidence += "work ran eagerly, not counting any backward pass."
    title, guard = "A compiled function runs eagerly", ""
    if seen.given_up:
        names = listing(dict.fromkeys(compiler.function_title(function) for function, _, _ in seen.given_up), 3)
        title, (_, line, guard) = f"Dynamo gave up on {names}, which now runs eagerly", seen.given_up[0]
        evidence += (
            f" Dynamo had reached its recompile limit. The guard that failed last{line and f', at {line},'} is: "
        )
        evidence += f"{clipped(guard, 200).rstrip('.')}."
    else:
        evidence += " That is what happens once Dynamo has given up at its recompile limit."
    if seen.reasons or seen.crossings:
        evidence += f" {_about_breaks(seen)}"
    words, code = compiled.advice_for_guard(guard)
    words += " If there are only a few more cases, raise torch._dynamo.config.recompile_limit instead."
    return Text(title, evidence, words, code=code)
