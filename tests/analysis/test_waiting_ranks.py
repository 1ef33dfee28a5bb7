"""Hangs among ranks whose calls go to a device, from invented dumps. A step takes 100 ms."""

import pytest

import kprof_trace as kp
from tests.support import span, step, write


def dump(folder, rank, ranks, calls, last, *, steps=range(10, 15), end=30e6):
    """`calls` are made in every step, and `last` in the one that is under way."""
    events, counts = [], {}
    for number in [*steps, steps.stop]:
        events += [step(number, 1e5 * number, 1e5)] * (number in steps)
        for at, (name, group, peer) in enumerate(calls if number in steps else last):
            counts[group] = counts.get(group, steps.start * len(calls)) + 1
            facts = {"Collective name": name, "Process Group Name": group, "Seq": counts[group]}
            facts |= {
                "Process Group Ranks": str(list(range(ranks))),
                "Src Rank" if name == "recv" else "Dst Rank": peer,
            }
            events.append(span("record_param_comms", 1e5 * number + 100 * (at + 1), 10, **facts))
    mark = {"ph": "i", "name": "kprof dump", "pid": 41, "tid": 41, "ts": end, "args": {"job runs on": True}}
    write(folder / f"{rank}.json", [*events, mark], distributedInfo={"rank": rank, "world_size": ranks})


def hang(folder):
    found = kp.explain(folder).to_dict().get("hang")
    return found and (found["collective"], found["waiting"], [one["rank"] for one in found["absent"]])


REDUCE = [("allreduce", "0", -1)]


@pytest.mark.parametrize("later", [0, 1])
def test_a_healthy_job_that_was_dumped_at_two_times_does_not_hang(tmp_path, later):
    for rank in (0, 1):
        steps = range(20, 25) if rank == later else range(10, 15)
        dump(tmp_path, rank, 2, REDUCE, REDUCE, steps=steps, end=1e5 * steps.stop + 500)
    assert hang(tmp_path) is None


def test_a_real_hang_is_found_from_dumps_at_two_times(tmp_path):
    dump(tmp_path, 0, 2, REDUCE, REDUCE), dump(tmp_path, 1, 2, REDUCE, [], end=29e6)
    assert hang(tmp_path) == ("allreduce", [0], [1])


def test_a_member_with_no_call_of_the_group(tmp_path):
    for rank in range(3):
        dump(tmp_path, rank, 3, REDUCE, [("broadcast", "4", -1)] * (rank != 2))
    assert hang(tmp_path) == ("broadcast", [0, 1], [2])


def test_a_chain_of_receives_leads_to_the_stage_that_stopped(tmp_path):
    def calls(rank):
        return [("recv", "0", rank - 1)] * (rank > 0) + [("send", "0", rank + 1)] * (rank < 3)

    for rank in range(4):
        last = calls(rank) * 2 if rank == 0 else calls(rank) + calls(rank)[:1] * (rank > 1)
        dump(tmp_path, rank, 4, calls(rank) * 2, last[: 1 if rank == 0 else None], steps=range(10 + rank % 2, 15))
    assert hang(tmp_path) == ("recv", [2], [1])


def test_a_collective_that_every_rank_has_entered_is_a_stall_of_all(tmp_path):
    dump(tmp_path, 0, 2, REDUCE, REDUCE), dump(tmp_path, 1, 2, REDUCE, REDUCE)
    assert hang(tmp_path) == (None, [0, 1], [])
