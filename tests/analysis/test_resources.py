"""Collectives, memory and compilation in a summary."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kprof_trace as kp
from tests.support import kernel, launch, public, span, step, write


def collective(name, ts, dur, sent, received):
    facts = {"Collective name": name, "In msg nelems": sent, "Out msg nelems": received, "dtype": "BFloat16"}
    return kernel("ncclDevKernel_Generic", ts, dur, **facts, **{"Group size": 4, "Process Group Name": "5"})


@pytest.mark.parametrize(
    ("name", "sent", "received", "factor"),
    [
        ("allreduce", 4000, 4000, 1.5),
        ("_allgather_base", 1000, 4000, 0.75),
        ("_reduce_scatter_base", 4000, 1000, 0.75),
        ("all_to_allv", 4000, 4000, 0.75),
        ("broadcast", 4000, 4000, 1),
    ],
)
def test_bandwidth_is_that_of_the_transfer(tmp_path, name, sent, received, factor):
    paths = []
    for rank in range(4):
        early = 0 if rank == 2 else 90
        events = [collective(name, 1000 * n + 90 - early, early + 10, sent, received) for n in range(3)]
        paths.append(write(tmp_path / f"{rank}.json", events, distributedInfo={"rank": rank, "world_size": 4}))
    (row,) = kp.summarize(kp.merge(paths, align="none")).to_dict()["collectives"]
    assert [row[key] for key in ("group", "group_size", "bytes", "calls", "wait_ns", "transfer_ns")] == [
        "5",
        4,
        8000,
        12,
        810_000,
        120_000,
    ]
    assert (row["algorithm_bytes_per_s"], row["bus_bytes_per_s"], row["includes_wait"]) == (8e8, 8e8 * factor, False)
    (alone,) = kp.summarize(paths[0]).to_dict()["collectives"]
    assert (alone["algorithm_bytes_per_s"], alone["wait_ns"], alone["includes_wait"]) == (8e7, None, True)


def test_sizes_come_from_the_hosts_range_where_a_kernel_has_none(tmp_path):
    shapes = {"Input Dims": [[250]], "Input type": ["float"]}
    events = [
        span("nccl:all_reduce", 0, 9, "user_annotation", **shapes),
        launch(1, 1),
        kernel("ncclKernel_AllReduce", 9, 5, 1),
    ]
    (row,) = kp.summarize(write(tmp_path / "a.json", events)).to_dict()["collectives"]
    assert (row["bytes"], row["group_size"], row["bus_bytes_per_s"]) == (1000, None, None)


def test_public_collectives():
    found = kp.summarize(public("real/param/dlrm_8rank")).to_dict()["collectives"]
    assert {(row["name"], row["group_size"]) for row in found} == {("allreduce", 8), ("alltoall", 8)}
    assert {row["bytes"] for row in found if row["name"] == "allreduce"} == {4 * 394241, 4 * 112, 4 * 226960}


def allocations(changes, before=1000):
    """Each is a time, an address and bytes."""
    events, total = [], before
    for ts, address, size in sorted(changes):
        total += size
        facts = {"Device Type": 1, "Device Id": 0, "Addr": address, "Bytes": size, "Total Allocated": total}
        events.append(
            {"ph": "i", "cat": "cpu_instant_event", "name": "[memory]", "pid": 41, "tid": 41, "ts": ts, "args": facts}
        )
    return events


def job(kept_in_step):
    events, changes = [], []
    for n, kept in enumerate(kept_in_step):
        events += [step(n, 100 * n, 100), span("aten::mm", 100 * n + 5, 10), span("aten::clone", 100 * n + 20, 10)]
        changes += [(100 * n + 10, 1, 500), (100 * n + 50, 1, -500), *[(100 * n + 25, 10 + n, kept)] * bool(kept)]
    return events + allocations(changes)


def test_the_peak_and_a_leak(tmp_path):
    path = write(tmp_path / "leak.json", job([64] * 5))
    found = kp.summarize(kp.load(path).select(drop_args=True).save(tmp_path / "leak.pftrace")).to_dict()
    keys = ("device", "peak_bytes", "peak_step", "peak_time_ns", "growth_bytes_per_step", "grows_steadily")
    assert [found["memory"][0][key] for key in keys] == ["GPU 0", 1820, 4, 425_000, 64, True]
    owners = [(row["name"], row["bytes_at_peak"], row["growth_bytes_per_step"]) for row in found["memory_owners"]]
    assert owners == [("(allocated before the trace)", 1000, None), ("aten::mm", 500, 0), ("aten::clone", 320, 64)]
    (change,) = kp.compare(write(tmp_path / "well.json", job([0] * 5)), path).to_dict()["memory"]
    assert (change["before_peak_bytes"], change["change_bytes"]) == (1500, 320)


@pytest.mark.parametrize("kept", [[900, 0, 0, 0, 0], [0, 900, 0, 0, 0], [0, 0, 0, 0, 900]])
def test_one_lasting_allocation_is_no_leak(tmp_path, kept):
    report = kp.summarize(write(tmp_path / "a.json", job(kept)))
    assert report.to_dict()["memory"][0]["growth_bytes_per_step"] == 0
    assert "grows" not in str(report) and "Never freed" not in str(report)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 99)), min_size=1, max_size=30))
def test_what_is_alive_adds_up_to_the_peak(tmp_path_factory, turns):
    alive, changes, peak = {}, [], 0
    for ts, (address, size) in enumerate(turns, 1):
        changes.append((ts, address, -alive.pop(address) if address in alive else alive.setdefault(address, size)))
        peak = max(peak, sum(alive.values()))
    found = kp.summarize(write(tmp_path_factory.getbasetemp() / "alive.json", allocations(changes))).to_dict()
    assert found["memory"][0]["peak_bytes"] == 1000 + peak
    assert sorted(row["bytes_at_peak"] for row in found["memory_owners"]) == sorted([peak, 1000])


def test_an_imported_recompile_has_its_step_and_no_reason(tmp_path):
    events = [step(0, 0, 100), step(1, 100, 900), span("Torch-Compiled Region: 0/0", 5, 9)]
    events += [span("_compile.compile_inner (dynamo_timed)", 110, 700), span("Torch-Compiled Region: 0/1", 850, 9)]
    (row,) = kp.summarize(write(tmp_path / "a.json", events)).to_dict()["compilations"]
    assert (row["step"], row["is_recompile"], row["duration_ns"], row["reason"]) == (1, True, 700_000, None)


def test_a_cache_that_is_built_once_is_not_blamed_for_a_leak(tmp_path):
    events = [*job([64] * 12), span("aten::zeros", 360, 9), *allocations([(365, 99, 20_000)])]
    for event in events:
        event["args"].pop("Total Allocated", None)
    owners = kp.summarize(write(tmp_path / "a.json", events)).to_dict()["memory_owners"]
    assert {row["name"]: row["growth_bytes_per_step"] for row in owners} == {
        "aten::zeros": 0,
        "aten::mm": 0,
        "aten::clone": 64,
    }
