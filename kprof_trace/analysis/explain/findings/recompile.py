"""Compiled functions are compiled again, because a guard failed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain import compiled, savings
from kprof_trace.analysis.explain.candidates import Candidate, Evidence, largest_groups, without_intervals
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.part_graph import Change, PartGraph
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text
from kprof_trace.knowledge import compiler
from kprof_trace.model import intervals
from kprof_trace.model.columns import Mask, Rows
from kprof_trace.model.fields import Field
from kprof_trace.model.kinds import Trait
from kprof_trace.model.number_sets import format_runs
from kprof_trace.model.part import Part
from kprof_trace.passes.enrich.compilations import compile_ids, compiles_backward, next_on_thread, regions
from kprof_trace.util.text import clipped, counted, duration, listing

_WARM_CALL_SHARE = 0.3  # of the overhead of a version's first call, that its later calls have


@dataclass(frozen=True)
class Limit:
    """How Dynamo's limit on recompiles will end those of one function."""

    left: int
    is_reached: bool = False
    is_assumed: bool = False  # the trace does not state the limit, so it is taken to be the default


@dataclass
class Recompiles(Evidence):
    """The example is the function that compiled for longest, and the rest is of its last recompile."""

    guard: str = ""
    limit: Limit | None = None
    others: tuple[str, ...] = ()  # the next costliest functions, each with its guard
    is_new: bool = False  # it is no recompile: new functions keep coming


class RecompileRule(Rule[Recompiles]):
    id = "recompile"
    kind = "compile"
    lists_steps = True
    needs_gpu_records = False

    def observe(self, graph: PartGraph) -> Candidate[Recompiles] | None:
        """Compilation that is warm-up is excluded already."""
        host, part = graph.host, graph.host.part
        rows = part.in_time_order(part.outermost(part.having(Trait.COMPILING, host.rows)))
        own = graph.intervals.take(graph.intervals.cause == Cause.COMPILE)
        rows = rows[intervals.time_covered(own.start, own.end, *host.spans(rows)) > 0]
        if not len(rows):
            return None
        for candidate in without_intervals(graph, graph.intervals.within(host.spans(rows)), Recompiles()):
            first_calls = _of_first_calls(graph, rows)
            candidate.evidence.around_ns = int(graph.own_ns[first_calls].sum())
            changes = candidate.change, graph.change(np.where(first_calls, _WARM_CALL_SHARE, 1))
            candidate.change = Change.concat([change for change in changes if change is not None])
            forward = rows[~compiles_backward(part, rows)]
            _name_costliest(graph, forward if len(forward) else rows, candidate.evidence)
            return candidate
        return None

    def detect_in_job(
        self, context: Context, observations: Sequence[Candidate[Recompiles] | None]
    ) -> Iterator[Candidate[Recompiles]]:
        """Recompiles that end at Dynamo's limit are no part of the long run, so they have only this run's saving."""
        parts = {index: one for index, one in enumerate(observations) if one}
        if not parts:
            return
        seen = Recompiles.total([one.evidence for one in parts.values()])
        last = [one.evidence for one in parts.values() if one.evidence.example == seen.example][-1]
        seen.guard, seen.limit, seen.location = last.guard, last.limit, last.location
        seen.example_ns = sum(one.evidence.example_ns for one in parts.values() if one.evidence.example == seen.example)
        seen.example_ns = min(seen.example_ns, seen.time_ns)  # the whole is without the profiler's cost
        change = context.job.change([(index, one.change) for index, one in parts.items() if one.change is not None])
        found = Candidate(seen, change, ranks=sorted({context.job.subgraphs[index].rank for index in parts}))
        if seen.limit is None:
            yield found
        elif (saving := savings.of_change(context, change, seen.by_step).total_ns) >= self.threshold(found, context):
            yield Candidate(seen, ranks=found.ranks, saving_ns=None if context.lacks_gpu else saving)

    def describe(self, found: Finding[Recompiles], context: Context) -> Text:
        seen, title = found.evidence, "Functions are recompiled"
        if len(found.ranks) < context.rank_count:
            title += f", on rank {listing(format_runs(found.ranks), 4)}"
        evidence = seen.took("compilation" if seen.is_new else "recompile")
        evidence += f", over {len(found.ranks)} ranks." if len(found.ranks) > 1 else "."
        if seen.example:
            evidence += f" The costliest function is {seen.example}, with {duration(seen.example_ns)}."
        if seen.guard:
            evidence += f" The guard that failed last is: {clipped(seen.guard, 200).rstrip('.')}."
        if seen.limit:
            evidence += f" {_how_it_ends(seen.limit)}"
        if seen.others:
            evidence += f" The rest is in {listing(seen.others, 3)}."
        advice, code = compiled.advice_for_guard(seen.guard)
        if not context.is_torch:
            advice, code = "Keep shapes, types and static arguments the same: pad inputs to a few sizes.", None
        elif seen.is_new:
            advice = "These are new functions to Dynamo. Define and compile each once, outside the loop."
            code = None
        return Text(title, evidence, advice, assumes="nothing is recompiled", code=code)


def _of_first_calls(graph: PartGraph, compilations: Rows) -> Mask:
    """Mark the overhead of each new version's first call, forward and backward, which finds every cache cold."""
    host, part, own = graph.host, graph.host.part, graph.intervals
    is_backward = compiles_backward(part, compilations)
    forward = compilations[~is_backward]
    called = next_on_thread(part, forward, regions(part))
    nodes = part.holding(part.having(Trait.COMPILED_BACKWARD, host.rows), compilations[is_backward])
    is_called = (called >= 0) & (part.events.step[called] == part.events.step[forward])
    calls = host.spans(np.append(called[is_called], nodes[nodes >= 0]))
    return own.within(calls) & np.isin(own.cause, (Cause.PYTHON, Cause.DISPATCH))


def _name_costliest(graph: PartGraph, rows: Rows, seen: Recompiles) -> None:
    part = graph.host.part
    ids, times = compile_ids(part, rows), part.events.duration[rows]
    functions = map(part.pool.text, part.field(Field.FUNCTION, rows).text_ids().tolist())
    names = list(map(compiled.function_name, functions, ids))
    members, *others = (own for _, own in largest_groups(graph, np.unique(names, return_inverse=True)[1], times))
    for other in (int(own[-1]) for own in others if names[own[-1]]):
        guard = compiled.text_of(part, Field.RECOMPILE_REASON, int(rows[other]))
        seen.others += (f"{names[other]} ({clipped(guard, 80)})" if guard else names[other],)
    last = int(members[-1])
    row, version = int(rows[last]), compiler.version_of(ids[last])
    seen.count, seen.example, seen.example_ns = len(rows), names[last], int(times[members].sum())
    seen.guard = compiled.text_of(part, Field.RECOMPILE_REASON, row)
    seen.is_new = version == 0 and not seen.guard
    seen.limit = _limit_of(part, row, version) if version else None
    seen.location = compiled.at_line(seen.location, compiled.text_of(part, Field.SOURCE_LINE, row))


def _limit_of(part: Part, row: int, version: int) -> Limit | None:
    """Return None if the limit has been raised so far that the recompiles may as well go on for ever."""
    if compiled.text_of(part, Field.HIT_LIMIT, row):
        return Limit(0, is_reached=True)
    if (left := compiled.text_of(part, Field.RECOMPILES_LEFT, row)).isdecimal():
        return Limit(int(left)) if int(left) < compiler.ACCUMULATED_LIMIT else None
    if version > compiler.RECOMPILE_LIMIT:
        return None
    return Limit(max(compiler.RECOMPILE_LIMIT - 1 - version, 0), is_assumed=True)


def _how_it_ends(limit: Limit) -> str:
    if limit.is_reached:
        return "Dynamo then reached its limit and gave up, so the recompiles are over, and new cases run eagerly."
    which = f"its default limit of {compiler.RECOMPILE_LIMIT} versions" if limit.is_assumed else "its limit"
    when = f"after {counted(limit.left, 'more recompile')}" if limit.left else "at the next new case"
    return f"They cannot last: if they go on, Dynamo reaches {which} {when}, and the function then runs eagerly."
