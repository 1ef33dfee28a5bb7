"""A language model's batches by phase: tokens a second, and how near each phase comes to the device's limits."""

from __future__ import annotations

import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from kprof_trace.analysis import batches
from kprof_trace.analysis.batches import Phase
from kprof_trace.analysis.index import Index, WorkKind, WorkRuns
from kprof_trace.analysis.roofline import Sums, sums_by
from kprof_trace.analysis.summary.groups import operator_calls
from kprof_trace.analysis.summary.question import Query, Question
from kprof_trace.knowledge import tensors
from kprof_trace.knowledge.categories import Category
from kprof_trace.knowledge.costs import model_reads
from kprof_trace.knowledge.operators import is_aten
from kprof_trace.model import intervals
from kprof_trace.model.args import parse_json
from kprof_trace.model.columns import Amounts, Column, Ids, Mask, distinct, exact_sum, group_ids, groups
from kprof_trace.model.fields import INPUT_FIELDS
from kprof_trace.model.timeline import Rank
from kprof_trace.passes.enrich.batches import work_of

_MOST_UNKNOWN = 0.1  # of a phase's work, in products whose weights or FLOPs are unknown
_LEAST_BUSY = 0.6  # below this share of its time, the device mostly waits for the CPU
_MOST_COMMUNICATION = 0.4


class Limit(StrEnum):
    BANDWIDTH = "bandwidth"
    COMPUTE = "compute"
    COMMUNICATION = "communication"
    HOST = "host"


@dataclass(frozen=True)
class PhaseRow:
    """One rank's batches of one phase. Amounts are sums over them, and rates are over `time_ns`."""

    phase: str
    steps: int
    tokens: int | None
    time_ns: int
    tokens_per_s: float | None
    rank: int
    typical_step_ns: int
    gap_ns: int  # between the batch before and each of these, which the rates leave out
    left_out_steps: int  # that compiled, captured a graph, or lost work to a filter. They count if there are no others
    left_out_ns: int
    busy_share: float | None  # of its time, in which some kernel or copy ran
    weight_bytes: int | None
    cache_bytes: int | None
    read_bytes_per_s: float | None  # of those two. If the cache's is unknown, this is a lower bound
    percent_of_bandwidth: float | None
    flops: int | None
    omits_attention: bool  # as a server's paged attention does, so that the FLOPs are a lower bound
    flops_per_s: float | None
    percent_of_peak_flops: float | None
    above_peak: bool  # the shapes are wrong for it, or the data was in a cache, so the percentages are null
    limit: str | None


@dataclass
class _PhaseSums:
    times: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    gap_ns: int = 0
    work: Sums = field(default_factory=Sums)
    busy_ns: int = 0
    communicating_ns: int = 0  # and doing nothing else
    weight_bytes: int = 0
    cache_bytes: int | None = 0
    unknown_weights_ns: int = 0
    unknown_flops_ns: int = 0
    omits_attention: bool = False


class Phases(Question):
    def __init__(self, query: Query) -> None:
        self.rows: list[PhaseRow] = []
        self._sums: dict[tuple[Phase, bool], _PhaseSums] = defaultdict(
            _PhaseSums
        )  # the rank's usual batches, and others
        self._bandwidths: dict[str, float | None] = {}  # of its devices

    def add(self, index: Index) -> None:
        part, table = index.part, index.part.batches
        if not len(table):
            return
        rows, batch = work_of(part)
        is_usual = (np.bincount(batch, minlength=len(table)) == table.runs) & ~table.compiles
        work, phase, gap = index.work.take(index.row_in_work[rows]), batches.phases(part), batches.gaps(part)
        for name in (index.device_names[device] for device in distinct(work.device)):
            self._bandwidths[name] = index.hints.peak_bandwidth(index.rank.device(name))
        for _, own in groups(group_ids(phase, is_usual)[0]):
            sums, is_own = self._sums[Phase(phase[own[0]]), bool(is_usual[own[0]])], np.isin(batch, own)
            sums.times += table.time[own].tolist()
            sums.tokens += table.tokens[own].tolist()
            sums.gap_ns += int(gap[own].sum())
            if is_usual[own[0]]:
                _add_work(sums, index, work.take(is_own), batch[is_own], phase[own[0]] == Phase.DECODE)

    def finish_rank(self, rank: Rank) -> None:
        peaks = list(self._bandwidths.values())
        bandwidth = sum(filter(None, peaks)) if all(peaks) else 0
        for phase in sorted({phase for phase, _ in self._sums}):
            usual, others = self._sums[phase, True], self._sums[phase, False]
            counted, left_out = (usual, others.times) if usual.times else (others, [])
            self.rows.append(_row(rank, phase, counted, left_out, bandwidth, len(peaks)))
        self._sums.clear()
        self._bandwidths.clear()


def _add_work(sums: _PhaseSums, index: Index, work: WorkRuns, batch: Ids, is_decoding: bool) -> None:
    table, category = index.part.batches, index.category[index.row_in_work[work.row]]
    begun = (index.part.events.start[table.row] + table.delay)[batch]
    start = np.minimum(np.maximum(work.start, begun), work.end)
    computes, busy = work.kind != WorkKind.COMMUNICATION, intervals.union_length(start, work.end)
    sums.work = sums.work.plus(sums_by(index, work, np.zeros(len(work), int), 1, whole_calls=True)[0])
    sums.busy_ns += busy
    sums.communicating_ns += busy - intervals.union_length(start[computes], work.end[computes])

    # An operator's call is read once, and has the category of its longest kernel.
    longest_first = np.argsort(-work.duration, kind="stable")
    call, firsts = group_ids(operator_calls(work)[longest_first])
    time, firsts = np.bincount(call, work.duration[longest_first], len(firsts)), longest_first[firsts]
    calls, category, batch = work.take(firsts), category[firsts], batch[firsts]
    weights, cache, stored, attended = _reads(index, calls, category, is_decoding)
    is_unfamiliar = (category == Category.OTHER) & ~index.part.map_texts(calls.operator, is_aten, bool)
    multiplies = np.isin(category, (Category.MATMUL, Category.ROUTING)) | is_unfamiliar
    sums.weight_bytes += _total(weights)
    sums.unknown_weights_ns += int(time[multiplies & (weights < 0)].sum())
    sums.unknown_flops_ns += int(time[multiplies & (calls.flops < 0)].sum())
    sums.omits_attention |= bool((calls.flops[category == Category.ATTENTION] < 0).any())

    def by_batch(amounts: Amounts | Mask) -> Column:
        return np.bincount(batch, np.maximum(amounts, 0), len(table))

    # A label may tell of a cache that no operator is seen to read.
    is_unseen = (by_batch(cache) == 0) & (table.cached_tokens > 0) & (by_batch(time > 0) > 0)
    is_paged = (by_batch((category == Category.ATTENTION) & (cache < 0)) > 0) | is_unseen
    sums.omits_attention |= bool(is_unseen.any())
    per_token = np.where(by_batch(stored) > 0, by_batch(stored), by_batch(attended))[is_paged]
    if sums.cache_bytes is None or (per_token <= 0).any() or (table.cached_tokens[is_paged] < 0).any():
        sums.cache_bytes = None
    else:
        sums.cache_bytes += _total(cache) + round(float(per_token @ table.cached_tokens[is_paged]))


def _reads(index: Index, calls: WorkRuns, category: Ids, is_decoding: bool) -> Amounts:
    """Return the fields of `model_reads.Reads`, each as a column."""
    part, rows = index.part, index.operator_rows[index.row_in_work[calls.row]]
    inputs = [np.where(rows >= 0, part.field(one, rows).text_ids(), 0) for one in INPUT_FIELDS[:3]]
    number, firsts = group_ids(calls.operator, category, *inputs)

    def of_call(row: int) -> list[int]:
        parsed = tensors.parse_inputs(*(parse_json(part.pool.text(texts[row]) or "null") for texts in inputs))
        found = model_reads.of_call(part.pool.text(calls.operator[row]), Category(category[row]), parsed, is_decoding)
        return [amount if amount < 2**62 else -1 for amount in found]

    return np.array(list(map(of_call, firsts.tolist())), np.int64).reshape(-1, len(model_reads.Reads()))[number].T


def _total(amounts: Amounts) -> int:
    return exact_sum(np.maximum(amounts, 0))


def _row(rank: Rank, phase: Phase, sums: _PhaseSums, left_out: list[int], bandwidth: float, devices: int) -> PhaseRow:
    time, work = sum(sums.times), sums.work
    seconds, tolerated = max(time, 1) / 1e9, _MOST_UNKNOWN * work.total_ns
    tokens = sum(sums.tokens) if min(sums.tokens) >= 0 else None
    weights = sums.weight_bytes if sums.weight_bytes and sums.unknown_weights_ns <= tolerated else None
    cache = None if weights is None else sums.cache_bytes
    read_rate = None if weights is None else (weights + (cache or 0)) / seconds
    flops = work.known_useful_flops if sums.unknown_flops_ns <= tolerated else None
    of_bandwidth = 100 * read_rate / bandwidth if read_rate and bandwidth else None
    has_peak = flops and not work.flops_without_peak
    of_flops = 100 * work.least_flops_ns / max(time * devices, 1) if has_peak else None
    if above_peak := max(of_bandwidth or 0, of_flops or 0) > 100:
        of_bandwidth = of_flops = None
    busy = sums.busy_ns / max(time, 1) if work.runs else None
    limit = _limit(phase, busy, sums.communicating_ns / max(time, 1), of_bandwidth, of_flops)
    return PhaseRow(
        phase=phase.name.lower(),
        steps=len(sums.times),
        tokens=tokens,
        time_ns=time,
        tokens_per_s=tokens / seconds if tokens and time else None,
        rank=rank.number or 0,
        typical_step_ns=round(statistics.median(sums.times)),
        gap_ns=sums.gap_ns,
        left_out_steps=len(left_out),
        left_out_ns=sum(left_out),
        busy_share=busy,
        weight_bytes=weights,
        cache_bytes=cache,
        read_bytes_per_s=read_rate,
        percent_of_bandwidth=of_bandwidth,
        flops=flops,
        omits_attention=sums.omits_attention,
        flops_per_s=flops / seconds if flops else None,
        percent_of_peak_flops=of_flops,
        above_peak=above_peak,
        limit=limit and limit.value,
    )


def _limit(
    phase: Phase, busy: float | None, communicating: float, of_bandwidth: float | None, of_flops: float | None
) -> Limit | None:
    if busy is None:
        return None
    if busy < _LEAST_BUSY or communicating > _MOST_COMMUNICATION:
        return Limit.HOST if 1 - busy > communicating else Limit.COMMUNICATION
    if (of_bandwidth if phase is Phase.DECODE else of_flops) is None:
        return None
    return Limit.BANDWIDTH if (of_bandwidth or 0) > (of_flops or 0) else Limit.COMPUTE
