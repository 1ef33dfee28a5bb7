"""Collectives that look alike and say nothing of each other's clocks."""

import random

import pytest

import kprof_trace as kp
from tests.support import kernel, launch, rows, span, step, write

ENDS = [20_000 * n + 15_000 + random.Random(n).randrange(2000) for n in range(8)]


def rank_file(path, number, spans, name="ncclDevKernel_AllReduce", **args):
    events = [step(n, 20_000 * n + 1, 20_000) for n in range(8)]
    events += [kernel(name, start, end - start, **args) for start, end in spans]
    return write(path, events, distributedInfo={"rank": number, "world_size": 2})


@pytest.mark.parametrize("args", [{}, {"Collective name": "send"}, {"Collective name": "sendrecv"}])
def test_sends_and_receives_move_no_clock(tmp_path, args):
    for number in (0, 1):
        spans = [(end + 2000 * number - 12, end + 2000 * number) for end in ENDS]
        rank_file(tmp_path / f"rank{number}.json", number, spans, "ncclDevKernel_SendRecv", **args)
    assert list(kp.merge(tmp_path).table("ranks")["shift_ns"]) == [0, 0]


@pytest.mark.parametrize("name", ["run-TP-{rank}-DP-{replica}.json", "server{replica}/rank{rank}.json"])
def test_replicas_stay_apart(tmp_path, name):
    files = []
    for replica, rank in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        path = tmp_path / name.format(rank=rank, replica=replica)
        path.parent.mkdir(exist_ok=True)
        ends = [end + 2330 * replica for end in ENDS]
        files.append(rank_file(path, rank, [(end - 30 - 10_000 * (rank != replica), end) for end in ends]))
    merged = kp.load(kp.merge(files).save(tmp_path / "all.pftrace"))
    assert list(merged.table("ranks")["shift_ns"]) == [0] * 4
    found = kp.summarize(merged).to_dict()["stragglers"]
    assert [(row["replica"][-1], row["rank"], row["wait_ns_per_step"]) for row in found] == [
        ("0", 0, 10**7),
        ("1", 1, 10**7),
    ]


def test_replicas_that_nothing_tells_apart_move_no_clock(tmp_path):
    for name, rank, lag in [("a", 0, 0), ("b", 0, 2330), ("c", 1, 2330), ("d", 1, 0)]:
        rank_file(tmp_path / f"{name}.json", rank, [(end + lag - 30, end + lag) for end in ENDS])
    assert list(kp.merge(tmp_path).table("ranks")["shift_ns"]) == [0] * 4


def test_ranks_that_a_tool_joined_in_one_file_keep_their_own_ids(tmp_path):
    events = []
    for rank in (0, 1):
        own = [
            span(f"op{rank}", 10 + 20 * rank, 10),
            launch(12 + 20 * rank, 1),
            kernel(f"k{rank}", 100, 50, 1, device=rank),
        ]
        events += [event | {"pid": f"[TP0{rank}] {event['pid']}"} for event in own]
    found = rows(kp.load(write(tmp_path / "in.json", events)).table("kernels"))
    assert [(row["rank"], row["device"], row["operator"]) for row in found] == [
        (0, "GPU 0", "op0"),
        (1, "GPU 1", "op1"),
    ]
