"""Sends and receives are matched by their order, and never with a wrong partner."""

import random
from collections import defaultdict

import pytest

import kprof_trace as kp
from tests.analysis.parallel_jobs import UPDATE, Compute, Exchange, Job, pipeline
from tests.support import Seen, span, step, write


def met(trace, folder, key):
    """Return the pairs of slices that a merge joined, read through Perfetto. Each is its rank and one argument."""
    ends = defaultdict(set)
    for one in Seen(trace.save(folder / "all.pftrace")).slices:
        if "collective" in one.args:
            ends[one.args["collective"]].add((int(one.row[1].split()[1]), one.args[key]))
    return {frozenset(pair) for pair in ends.values()}


@pytest.mark.parametrize("seed", range(8))
def test_windows_that_begin_anywhere_do_not_shift_the_pairs(tmp_path, seed):
    chance = random.Random(seed)
    count, microbatches = chance.randint(2, 4), chance.randint(1, 5)
    loads = [chance.uniform(2000, 6000) for _ in range(count)]

    def program(rank, number):
        return [*pipeline(range(count), rank, microbatches, loads[rank], "gpipe"), UPDATE]

    job = Job(program, count, 5, style=chance.choice(["kernel", "records"]))
    launches = max(event["args"].get("correlation", 0) for event in job.events[0])
    first = [chance.randrange(launches // 3) for _ in range(count)]
    began = [
        min(event["ts"] for event in events if event["args"].get("correlation") == since + 1) - 6
        for events, since in zip(job.events, first, strict=True)
    ]

    def keep(rank, event):
        if event["name"].startswith("ProfilerStep"):
            return seed % 2
        return event["args"].get("correlation", launches) > first[rank] and event["ts"] >= began[rank]

    found = met(kp.merge(job.save(tmp_path / "in", keep=keep), align="none"), tmp_path, "correlation")
    assert found == {frozenset(ends) for ends in job.messages if all(number > first[rank] for rank, number in ends)}


def test_a_lost_kernel_costs_only_its_own_step(tmp_path):
    job = Job(lambda rank, number: [*pipeline((0, 1), rank, 3, 3000, "gpipe"), UPDATE], 2, style="kernel")
    lost = job.messages[len(job.messages) // 2][0]
    folder = job.save(tmp_path / "in", keep=lambda rank, event: (rank, event["args"].get("correlation")) != lost)
    found = met(kp.merge(folder, align="none"), tmp_path, "correlation")
    assert found < set(map(frozenset, job.messages)) and len(found) == len(job.messages) - 3


def test_a_batch_waits_for_the_last_of_its_peers(tmp_path):
    def program(rank, number):
        return [Compute((1000, 3000, 1000, 8000)[rank]), Exchange(((rank + 1) % 4,), ((rank - 1) % 4,))]

    merged = kp.merge(Job(program, 4, 2).save(tmp_path / "in"), align="none")
    slices = [one for one in Seen(merged.save(tmp_path / "all.pftrace")).slices if "wait_ns" in one.args]
    firsts = {one.row[1][:6]: one.args["wait_ns"] // 10**6 for one in sorted(slices, key=lambda one: -one.ts)}
    assert firsts == {"Rank 0": 7, "Rank 1": 0, "Rank 2": 7, "Rank 3": 0}


def on_gloo(folder, rank, name, place, spans):
    events = [step(0, 0, 100_000)]
    for number, (start, end) in enumerate(spans):
        events.append(span(f"c10d::{name}", start - 5, 10, **{"Concrete Inputs": ["", "", str(place), "0"]}))
        events.append(span(f"gloo:{name}", start, end - start, "user_annotation", message=number))
    write(folder / f"{rank}.json", events, distributedInfo={"rank": rank, "world_size": 4})


@pytest.mark.parametrize("lag", [0, 2000])
def test_a_peer_in_an_unnamed_group_is_found_by_time_or_not_at_all(tmp_path, lag):
    """The groups are ranks 0 and 2, and 1 and 3. The sends stay open, so only the receives' ends tell them apart."""
    folder = tmp_path / "in"
    folder.mkdir()
    for copy in (0, 1):
        times = [10_000 * number + 5000 + lag * copy for number in range(5)]
        on_gloo(folder, copy, "send", 1, [(time, 90_000 + time / 100) for time in times])
        on_gloo(folder, 2 + copy, "recv", 0, [(time - 4000, time + 100) for time in times])
    found = met(kp.merge(folder, align="none"), tmp_path, "message")
    right = {frozenset([(copy, number), (2 + copy, number)]) for copy in (0, 1) for number in range(5)}
    assert found == (right if lag else set())
