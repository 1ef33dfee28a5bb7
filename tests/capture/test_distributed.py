"""Recording real ranks on gloo."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import kprof_trace as kp
from kprof_trace.capture.process.identity import path_for
from kprof_trace.model.timeline import Rank
from tests.support import ROOT, Seen, need, reasons, rows, run, script

PRELUDE = """
import os, sys, time, torch, torch.distributed as dist, kprof_trace as kp
rank, size, port = map(int, sys.argv[1:])
dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=size)
"""


def run_ranks(folder, source, size, wrappers=None, timeout="30"):
    """Each rank has a folder of its own, as on a host of its own. Returns what each printed on stderr."""
    import textwrap

    import torch.distributed as dist

    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    job, processes = script(folder, PRELUDE + textwrap.dedent(source)), []
    for rank in range(size):
        (folder / f"host{rank}").mkdir()
        command = [*(wrappers or {}).get(rank, []), sys.executable, job, str(rank), str(size), str(store.port)]
        options = {"cwd": folder / f"host{rank}", "env": os.environ | {"KPROF_TIMEOUT": timeout}}
        processes.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options))
    try:
        printed = [process.communicate(timeout=120)[1] for process in processes]
    finally:
        [process.kill() for process in processes]
    assert [process.returncode for process in processes] == [0] * size, printed
    return printed


def test_a_rank_three_seconds_ahead_lands_within_100_microseconds(tmp_path):
    need("faketime")
    source = """
        with kp.record("run.pftrace", all_ranks=True) as recording:
            dist.all_reduce(torch.ones(4))
            recording.step()
            dist.destroy_process_group()
    """
    run_ranks(tmp_path, source, 2, {1: ["faketime", "-f", "+3s"]})
    merged = kp.load(tmp_path / "host0" / "run.pftrace")
    found = rows(merged.table("ranks"))[1]
    assert (found["method"], merged.notes) == ("measured", [])
    assert abs(found["shift_ns"] + 3 * 10**9) <= min(found["uncertainty_ns"], 100_000)
    seen = Seen(tmp_path / "host0" / "run.pftrace")
    assert [s.name for s in seen.slices if s.name.startswith("gloo:")] == ["gloo:all_reduce"] * 2
    assert ("gloo:all_reduce", "gloo:all_reduce") in seen.arrow_names
    # Each rank's own file keeps its fit, so a later merge gives the same.
    later = kp.merge([tmp_path / f"host{rank}" / f"run.rank{rank}.pftrace" for rank in range(2)])
    assert rows(later.table("ranks"))[1] == found


def test_a_plain_recording_is_safe_on_one_rank(tmp_path):
    source = """
        with kp.record("run.pftrace", enabled=rank == 1):
            dist.all_reduce(torch.ones(4))
        dist.destroy_process_group()  # gloo's threads can otherwise abort Python as it exits
    """
    run_ranks(tmp_path, source, 2)
    (path,) = tmp_path.glob("host*/*")
    (found,) = rows(kp.load(path).table("ranks"))
    assert (path.name, found["rank"], found["world_size"], found["host"]) == (
        "run.rank1.pftrace",
        1,
        2,
        os.uname().nodename,
    )


@pytest.mark.parametrize(("gone", "when"), [(2, "during"), (0, "during"), (1, "before")])
def test_the_others_name_a_rank_that_is_gone_and_keep_their_files(tmp_path, gone, when):
    source = f"""
        dist.barrier()
        if rank == {gone} and "{when}" == "before": os._exit(0)
        with kp.record("run.pftrace", all_ranks=True), kp.annotate("work"):
            if rank == {gone}: os._exit(0)
        os._exit(0)
    """
    printed = run_ranks(tmp_path, source, 3, timeout="3")
    for rank in {0, 1, 2} - {gone}:
        own = kp.load(tmp_path / f"host{rank}" / f"run.rank{rank}.pftrace")
        assert f"no answer from rank {gone}" in printed[rank]
        assert "work" in own.table("ranges")["name"] and reasons(own) == {"rank_missing": 1}
    if gone:
        assert list(kp.load(tmp_path / "host0" / "run.pftrace").table("ranks")["rank"]) == [0, 3 - gone]


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ("run.pftrace", "run.rank3.pftrace"),
        ("gpt3.json.gz", "gpt3.rank3.json.gz"),
        ("run_rank3.pftrace", "run_rank3.pftrace"),
        ("run_rank2.pftrace", "run_rank2.rank3.pftrace"),
        ("r{rank}.pftrace", "r3.pftrace"),
    ],
)
def test_ranks_never_share_a_file(given, written):
    assert path_for(Path(given), Rank(3, 8)) == Path(written)


def test_the_demo_shows_one_rank_waiting_for_the_other(tmp_path):
    done = run(sys.executable, ROOT / "examples" / "demo.py", cwd=tmp_path)
    assert "ui.perfetto.dev" in done.stdout
    waits = [s for s in Seen(tmp_path / "demo.pftrace").named("gloo:all_reduce") if s.row[1].startswith("Rank 0")]
    assert len(waits) == 6 and sum(s.args["wait_ns"] for s in waits if s.args["last rank"] == 1) > 30 * 10**6
