"""The job waits for its input data."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain.candidates import Candidate, Evidence, short, without_intervals
from kprof_trace.analysis.explain.graph.causes import Cause
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text
from kprof_trace.model import paths
from kprof_trace.model.columns import Rows, groups, pick
from kprof_trace.model.kinds import Trait

_WORKERS = 4
_RECEIVING_NS = 2_000_000  # a fetch from workers can take this long even when its batch is ready
# With one idle core, one worker made a measured job 1.6 times as slow, and two gained nothing.
_ENOUGH_CORES = 1.5


@dataclass
class Loading(Evidence):
    is_on_another_thread: bool = False
    in_dataloader_ns: int = 0
    from_workers_ns: int = 0

    @property
    def is_waiting(self) -> bool:
        """Whether the job itself waits for a disk or the network, which takes no core."""
        return self.sampled.is_asleep and 2 * self.from_workers_ns <= self.time_ns and not self.is_on_another_thread


def _needs_no_core(found: Finding[Loading], context: Context) -> bool:
    is_from_workers = 2 * found.evidence.from_workers_ns > found.evidence.time_ns
    return found.evidence.is_waiting or (is_from_workers and context.do_workers_sleep(found.ranks))


class InputRule(Rule[Loading]):
    id = kind = "input"
    fix = "loader-workers"
    needs_gpu_records = False

    def detect(self, graph: PartGraph) -> Iterator[Candidate[Loading]]:
        host, part = graph.host, graph.host.part
        fetches = part.in_time_order(part.outermost(host.loading))
        from_workers = part.having(Trait.FROM_WORKERS, fetches)
        is_normal = part.events.duration[from_workers] < _RECEIVING_NS
        # The first fetch waits for the workers to start, which does not matter in a long job.
        is_normal[:1] |= host.is_first_part and len(fetches) > 2
        chosen = (graph.intervals.cause == Cause.INPUT) & ~graph.intervals.within(host.spans(from_workers[is_normal]))
        for candidate in without_intervals(graph, chosen, Loading()):
            seen = candidate.evidence
            seen.is_on_another_thread = not len(fetches)
            names = {seen.example, seen.location.range}  # the DataLoader's range may be inside one of the user's
            if names & part.names(np.flatnonzero(part.events.have(Trait.DATALOADER))):
                seen.in_dataloader_ns = seen.time_ns
            if names & part.names(np.flatnonzero(part.events.have(Trait.FROM_WORKERS))):
                seen.from_workers_ns = seen.time_ns
            # Count fetches, since a garbage collection or a wait can split one into several intervals.
            start, end = host.spans(fetches)
            by_start, points = np.argsort(start, kind="stable"), graph.intervals.start[chosen]
            fetch = pick(by_start, np.searchsorted(start[by_start], points, "right") - 1)
            in_fetch = points < pick(end, fetch)
            if in_fetch.any():
                slow = fetches[np.unique(fetch[in_fetch])]
                seen.count = len(slow) + int((~in_fetch).sum())
                seen.location = seen.location._replace(range=_range_around(graph, slow))
            yield candidate

    def most_saved(self, found: Finding[Loading], context: Context) -> float:
        """Workers spread the same work over more cores."""
        if _needs_no_core(found, context) or (cores := context.cores(found.ranks)) is None:
            return 1
        return 0 if cores[1] < _ENOUGH_CORES else cores[1] / sum(cores)

    def fix_of(self, found: Finding[Loading], context: Context) -> str | None:
        return self.fix if _needs_no_core(found, context) or not context.lacks_free_core(found.ranks) else None

    def describe(self, found: Finding[Loading], context: Context) -> Text:
        evidence = f'{found.evidence.took("fetch")}, in "{short(found.evidence.example)}".'
        if found.evidence.from_workers_ns:
            evidence += " Those whose batch was ready are not counted."
        assumes = "each batch is ready when it is asked for"
        in_process = found.evidence.in_dataloader_ns - found.evidence.from_workers_ns
        title, cores, workers = "Loading input holds up the job", context.cores(found.ranks), _WORKERS
        caveat = None
        if not self.most_saved(found, context):
            advice = "Make a sample cheaper to load, prepare the data ahead of time, or give the job more cores."
            if cores and self.fix_of(found, context):
                evidence += f" Only {cores[1]:.1f} cores are free, and a worker has costs of its own."
                return Text(title, evidence, f"{advice} kprof tune measures whether a worker helps or harms.")
            evidence += " No core is free, so more workers would only take turns with the job."
            return Text(f"{title}, and its cores are full", evidence, advice)
        if cores and not _needs_no_core(found, context):
            workers = min(max(round(cores[1]), 1), _WORKERS)
            evidence += f" {cores[1]:.1f} cores are free."
            is_limited = (found.saving_ns or 0) >= int(self.most_saved(found, context) * context.length_ns)
            if is_limited:
                assumes, caveat = "workers keep all its cores busy", "Workers have a cost of their own, so expect less."
        code = f"DataLoader(..., num_workers={workers})" if 2 * in_process > found.evidence.time_ns else None
        return Text(title, evidence, _advice(found.evidence), assumes, caveat, code)


def _advice(seen: Loading) -> str:
    if 2 * seen.from_workers_ns > seen.time_ns:
        return "The workers do not keep up. Raise num_workers and prefetch_factor, or make a sample cheaper to load."
    if seen.is_on_another_thread:
        return (
            "The thread that loads ahead does not keep up. Use several, or processes, or make a batch cheaper to load."
        )
    if 2 * seen.in_dataloader_ns > seen.time_ns:
        return "The DataLoader works in the training process. Give it num_workers."
    return "Load the next batch while this one is computed: in a DataLoader with workers, or on a thread."


def _range_around(graph: PartGraph, fetches: Rows) -> str | None:
    """Return the range, such as "evaluate", in which these fetches take longest. With none, return their own name."""
    part = graph.host.part
    loaders = part.names(np.flatnonzero(part.events.have(Trait.LOADS_INPUT)))
    around, times = Counter[str](), part.events.end[fetches] - part.events.start[fetches]
    for text, members in groups(graph.host.index.finder.range(fetches)):
        outer = [*itertools.takewhile(lambda name: name not in loaders, paths.split(part.pool.text(text)))]
        around[outer[-1] if outer else part.name(int(fetches[members[0]]))] += int(times[members].sum())
    return around.most_common(1)[0][0] or None
