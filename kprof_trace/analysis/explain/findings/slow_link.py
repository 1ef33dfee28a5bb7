"""Large collectives move their bytes far more slowly than their link can, or than their peers do.

A collective's time is that of the rank that came last, which waited for nobody, so no clock's error is in it. That
needs every rank's trace. A library on the CPU is not judged, since its rate depends on which cores are free.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kprof_trace.analysis.explain import traffic
from kprof_trace.analysis.explain.candidates import Candidate, Evidence
from kprof_trace.analysis.explain.graph.part_graph import Change, PartGraph
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text
from kprof_trace.knowledge import hardware
from kprof_trace.knowledge.collectives import bus_factor
from kprof_trace.model.columns import Amounts, Ids, Rows, Table, Times, column, group_ids, groups, reduce_by, run_starts
from kprof_trace.model.number_sets import format_runs
from kprof_trace.model.timeline import Device
from kprof_trace.util.text import counted, listing, size

# All-to-alls are missing, since their splits may be uneven, and the largest then sets their time.
_NAMES = {"allreduce": "all-reduce", "allgather": "all-gather", "reducescatter": "reduce-scatter", "send": "send"}
_OPERATIONS = tuple(_NAMES)
_LARGE_BYTES = 2**24  # below this, latency keeps a collective well under its link's rate
_LEAST_CALLS = 3
# A rate is far too low below this share of the link's, of an equal collective's, or of another's on the same ranks.
_OF_LINK, _OF_EQUAL, _OF_OTHER = 0.1, 0.5, 0.25
_REACHABLE = 0.5  # of a link's rate
_MAX_REPORTED = 8


@dataclass(frozen=True, eq=False)
class _Calls(Table):
    collective: Ids = column(np.int64)
    operation: Ids = column(np.int8)  # an index into the operations
    bytes: Amounts = column(np.int64)
    ranks: Amounts = column(np.int64)
    duration: Times = column(np.int64)
    edge: Rows = column(np.int64)
    device: Ids = column(np.int64)  # an index into the part's devices


class _PartCalls(NamedTuple):
    calls: _Calls
    devices: list[Device]


class _Series(NamedTuple):
    """The calls of one operation and size among one set of ranks."""

    operation: str
    bytes: int
    ranks: tuple[int, ...]
    hosts: int  # 0 if unknown
    link: hardware.Link | None
    calls: int
    rate: float  # the median bus bandwidth
    edges: Rows  # of the job


@dataclass
class SlowCalls(Evidence):
    bytes: int = 0
    rate: float = 0
    expected: float = 0  # after the fix
    reference: str = ""  # a sentence on what it was compared with
    on_one_host: bool = False


class SlowLinkRule(Rule[SlowCalls]):
    id = "slow-link"
    kind = "communication"
    supersedes = ("communication",)
    comes_after = ("gradient-sync", "regather")

    def observe(self, graph: PartGraph) -> _PartCalls:
        index, part, tasks, own = graph.host.index, graph.host.part, graph.tasks, traffic.of(graph)
        names = {name: at for at, name in enumerate(_OPERATIONS)} | {"recv": _OPERATIONS.index("send")}
        operation = part.map_texts(own.operation, lambda name: names.get(name, -1), np.int8)
        calls = _Calls.of(
            collective=tasks.collective[own.task],
            operation=operation,
            bytes=own.bytes,
            ranks=np.where(own.is_message, 2, own.ranks),
            duration=tasks.duration[own.task],
            edge=graph.edge_of(own.task),
            device=tasks.device[own.task],
        )
        is_sound = (calls.collective >= 0) & (calls.device >= 0) & (operation >= 0) & (own.bytes >= _LARGE_BYTES)
        is_sound &= ~tasks.is_excluded[own.task] & (calls.duration > 0)
        return _PartCalls(calls.take(is_sound), list(map(index.rank.device, index.device_names)))

    def detect_in_job(self, context: Context, observations: Sequence[_PartCalls]) -> Iterator[Candidate[SlowCalls]]:
        """Series that are slow among the same ranks have one cause, and make one candidate."""
        job, every = context.job, _series(context, observations)
        slow: dict[tuple[int, ...], list[tuple[_Series, float, str]]] = defaultdict(list)
        for series, expected, reference in _too_slow(every):
            slow[() if series.link and not reference else series.ranks].append((series, expected, reference))
        by_time = sorted(slow.values(), key=lambda own: -sum(job.edges.min_ns[one.edges].sum() for one, _, _ in own))
        for own in by_time[:_MAX_REPORTED]:
            times = [job.edges.min_ns[series.edges] for series, _, _ in own]
            worst, expected, reference = own[int(np.argmax([time.sum() for time in times]))]
            if worst.link and not reference:
                reference = f"{worst.link.name} between these GPUs carries {size(worst.link.bytes_per_s)}/s."
            changes = [
                Change.rounded(series.edges, time * (series.rate / wanted - 1))
                for (series, wanted, _), time in zip(own, times, strict=True)
            ]
            seen = SlowCalls(
                count=worst.calls,
                time_ns=int(sum(time.sum() for time in times)),
                example=_NAMES[worst.operation],
                bytes=worst.bytes,
                rate=worst.rate,
                expected=expected,
                reference=reference,
                on_one_host=worst.hosts == 1,
            )
            ranks = sorted({rank for series, _, _ in own for rank in series.ranks})
            yield Candidate(seen, Change.concat(changes), ranks=ranks)

    def describe(self, found: Finding[SlowCalls], context: Context) -> Text:
        seen = found.evidence
        advice = (
            "Check that these GPUs reach each other directly: see nvidia-smi topo -m, NCCL_P2P_DISABLE, and a "
            "container's shared memory."
            if seen.on_one_host
            else "Check these ranks' network cards and their placement, and that RDMA is in use and not sockets."
        )
        return Text(
            f"The link between ranks {listing(format_runs(found.ranks), 4)} is slow",
            f"{counted(seen.count, seen.example)} of {size(seen.bytes)} had a median bus bandwidth of "
            f"{size(seen.rate)}/s, not counting any wait for a rank. {seen.reference}",
            f"{advice} NCCL_DEBUG=INFO prints the transport, and nccl-tests measures it alone.",
            assumes=f"they reach {size(seen.expected)}/s",
        )


def _series(context: Context, observations: Sequence[_PartCalls]) -> list[_Series]:
    """Return the series of the collectives that have every one of their ranks in the trace."""
    job, calls = context.job, _Calls.concat([own.calls for own in observations])
    subgraph = np.repeat(np.arange(len(observations)), [len(own.calls) for own in observations])
    number, firsts = group_ids(calls.collective)
    shortest = reduce_by(np.minimum, number, calls.duration, len(firsts), np.iinfo(np.int64).max)
    rank = np.array([own.rank for own in job.subgraphs], np.int64)[subgraph]
    # A sum of random numbers, one for each rank, stands for a set of ranks.
    marks = np.random.default_rng(0).integers(2**62, size=int(job.rank_of_subgraph.max()) + 1)
    members = reduce_by(np.add, number, marks[job.rank_of_subgraph[subgraph]], len(firsts))
    whole = np.flatnonzero((np.bincount(number, minlength=len(firsts))[number] == calls.ranks) & (calls.ranks > 1))
    found = []
    for _, own in groups(group_ids(members[number[whole]], calls.operation[whole], calls.bytes[whole])[0]):
        rows = whole[own][np.argsort(number[whole[own]], kind="stable")]
        distinct, one = number[rows][run_starts(number[rows])], rows[number[rows] == number[rows[0]]]
        if len(distinct) >= _LEAST_CALLS:
            operation, moved = _OPERATIONS[calls.operation[one[0]]], int(calls.bytes[one[0]])
            hosts = {job.ranks[job.rank_of_subgraph[index]].host for index in subgraph[one]}
            devices = [observations[subgraph[row]].devices[calls.device[row]] for row in one]
            # Containers on several machines may have one name, and then each has its own "GPU 0".
            is_local = len(hosts) == 1 and "" not in hosts and len({one.name for one in devices}) == len(devices)
            found.append(
                _Series(
                    operation=operation,
                    bytes=moved,
                    ranks=tuple(sorted(rank[one].tolist())),
                    hosts=0 if "" in hosts or (len(hosts) == 1 and not is_local) else len(hosts),
                    link=hardware.link_between(devices) if is_local else None,
                    calls=len(distinct),
                    rate=moved * (bus_factor(operation, len(one)) or 1) / float(np.median(shortest[distinct])) * 1e9,
                    edges=calls.edge[rows] + np.array(job.first_edge)[subgraph[rows]],
                )
            )
    return found


def _too_slow(every: list[_Series]) -> Iterator[tuple[_Series, float, str]]:
    """Yield each slow series, the rate that it should reach, and a sentence on the peers that show it, if any do."""
    equals: dict[tuple[str, int, int, int], list[_Series]] = defaultdict(list)
    on_ranks: dict[tuple[int, ...], list[_Series]] = defaultdict(list)
    for series in every:
        equals[series.operation, series.bytes, len(series.ranks), series.hosts].append(series)
        on_ranks[series.ranks].append(series)
    for alike in equals.values():
        alike.sort(key=lambda series: series.rate)
        usual = alike[len(alike) // 2]
        for series in alike:
            # Larger messages are faster on any link, so only those of about this size or less are its peers.
            others = [other for other in on_ranks[series.ranks] if other.bytes <= 2 * series.bytes]
            best = max(others, key=lambda other: other.rate)
            # Without hosts, a slower group may simply be the one that spans two machines, as sends often must.
            if series.rate < _OF_EQUAL * usual.rate and (series.hosts or series.operation != "send"):
                ranks = listing(format_runs(usual.ranks), 4)
                yield series, usual.rate, f"Between ranks {ranks}, the same calls reach {size(usual.rate)}/s."
            elif series.rate < _OF_OTHER * best.rate:
                name = f"{_NAMES[best.operation]}s of {size(best.bytes)}"
                yield series, best.rate, f"Between the same ranks, {name} reach {size(best.rate)}/s."
            elif series.link and series.rate < _OF_LINK * series.link.bytes_per_s:
                yield series, _REACHABLE * series.link.bytes_per_s, ""
