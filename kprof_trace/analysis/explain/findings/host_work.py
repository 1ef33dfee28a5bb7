"""The host spends long intervals in Python or, in a job on a GPU, in an operator that runs on the CPU."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain.candidates import Candidate, Evidence, largest_groups, short, without_intervals
from kprof_trace.analysis.explain.graph import causes
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.host_intervals import LONG_NS
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.rule import SPECULATIVE_MIN_SHARE, Context, Finding, Rule, Text
from kprof_trace.knowledge import categories, compiler, operators
from kprof_trace.knowledge.categories import Category
from kprof_trace.model.columns import group_ids
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.reasons import Reason
from kprof_trace.util.text import listing

_LOST_DEVICE_WORK = (
    Reason.TINYGRAD_UNTIMED,
    Reason.SOURCE_FAILED,
    Reason.WRONG_THREAD,
)
_NAMED_SHARE = 0.15  # of the samples


@dataclass
class HostWork(Evidence):
    in_operator: bool = False
    computes_on_cpu: bool = False


class HostWorkRule(Rule[HostWork]):
    id = "host-work"
    kind = "host"
    min_share = SPECULATIVE_MIN_SHARE

    def applies(self, context: Context) -> bool:
        """If device work is missing from the trace, what looks like Python may be a wait for it."""
        return super().applies(context) and not any(map(Diagnostics(context.notes).count, _LOST_DEVICE_WORK))

    def detect(self, graph: PartGraph) -> Iterator[Candidate[HostWork]]:
        """Each range or operator, at each line, is a subject."""
        host, cause = graph.host, graph.intervals.cause
        if host.is_generic:
            return
        long = np.flatnonzero(np.isin(cause, (Cause.PYTHON, Cause.DISPATCH)) & (graph.intervals.duration >= LONG_NS))
        own = graph.intervals.take(long)
        line = host.index.finder.at(host.thread_at(own.start), host.time((own.start + own.end) // 2))["line"]
        for _, members in largest_groups(graph, group_ids(own.label, line)[0], own.duration):
            subject = " ".join(host.part.pool.text(texts[members[0]]) for texts in (causes.text_of(own.label), line))
            seen = HostWork(in_operator=bool(own.cause[members[0]] == Cause.DISPATCH))
            launches = np.isin(own.row[members], host.index.finder.callers.around(host.called, graph.tasks.call))
            name = host.part.pool.text(causes.text_of(own.label)[members[0]])
            computes = operators.is_aten(name) and categories.category_of(name, name) is not Category.OTHER
            seen.computes_on_cpu = computes and host.part.uses_accelerator and not launches.any()
            yield from without_intervals(graph, long[members], seen, subject)

    def describe(self, found: Finding[HostWork], context: Context) -> Text:
        seen, took = found.evidence, found.evidence.took("interval")
        where = f' in "{short(seen.example)}"' if seen.example else ""
        if not context.runs_python:
            title = f"The CPU's code{where} holds up the job"
            evidence = f"{took}, and launched nothing: the program's own code, a sleep, or a wait."
            advice = "Move it to another thread, or do it less often. Ranges around its parts would show which it is."
        elif compiler.is_region(seen.example):
            title = f"A compiled function spends time outside its operators{where}"
            evidence = f"{took}: Python between its graphs, or compiled code that records no operator."
            advice = "Compile it with fullgraph=True to see whether any of it runs as Python."
        elif seen.in_operator:
            title, evidence = f"{short(seen.example)} keeps the CPU busy", f"{took}."
            advice = "Find what it does there with a sampling profiler such as py-spy, or call it less often."
            advice = "Make that line cheaper, or call it less often." if seen.sampled.line else advice
            if seen.computes_on_cpu:
                advice = (
                    "It computes on the CPU. Move its tensors to the GPU, do it ahead of time, or do it less often."
                )
        elif seen.sampled.line and seen.sampled.is_asleep:
            title = f"A sleep or a wait{where} holds up the job"
            evidence = (
                f"{took}, in which its thread was off the CPU: asleep, or waiting for a file, the network, a lock, "
                "or the GIL while another thread runs Python."
            )
            advice = "Wait on another thread, or less often."
        elif seen.sampled.total() > 2:
            title, evidence = f"Python{where} holds up the job", f"{took}, with no operator in them."
            advice = "Make it cheaper, do it less often, or move it to another process."
            if (asleep := seen.sampled.asleep_share) >= _NAMED_SHARE:
                title = f"Python and waiting{where} hold up the job"
                evidence += f" For about {asleep:.0%} of that, its thread was asleep or blocked."
            if context.lacks_free_core(found.ranks):
                advice = "Make it cheaper, or do it less often. No core is free for another process to do it."
        else:
            title = f"Python{where} holds up the job"
            evidence = f"{took}, with no operator in them: "
            evidence += "Python, a sleep, or waiting for a file, a lock or the network."
            advice = "Move it to another thread or process, or do it less often."
            if context.lacks_free_core(found.ranks):
                advice = "Do it less often. No core is free, so another thread helps only if it is a wait."
            if context.is_torch and not seen.location.line:
                is_live = any(producer.is_live for producer in context.producers)
                advice += " Record more steps to sample its line." if is_live else " kprof run would show its line."
        if len(lines := [one for one in seen.sampled.lines() if one[1] >= _NAMED_SHARE]) > 1 and not seen.location.line:
            evidence += f" Its samples are at {listing((f'{line} ({share:.0%})' for line, share in lines), 3)}."
        if seen.count == 1 and (seen.in_operator or not context.runs_python):
            advice = "It happens once. If it is start-up, record after a warm-up."
        hides_waits = any(producer.hides_waits for producer in context.producers)
        caveat = "XLA records no waits, so some of this may be waiting for a result." if hides_waits else None
        if (
            caveat is None
            and not seen.example
            and seen.count > 1
            and (seen.sampled.is_asleep or not seen.sampled)
            and not any(own.survey.trains for own in context.job.subgraphs)
        ):
            caveat = 'If this is a server that waits for requests, there is nothing to save. Name that range "idle".'
        return Text(title, evidence, advice, "they take no time", caveat)
