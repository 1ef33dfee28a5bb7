"""Ranks that the job starts itself are recorded by default, and a recording that missed the work says so first."""

import os
import shutil
import textwrap

import pytest

import kprof_trace as kp
from tests.support import Seen, kprof, python, reasons, script

WORK = """
    import multiprocessing, os, subprocess, sys, time, torch, torch.distributed as dist
    def work(rank, joins=False, steps=4):
        if joins: dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        import kprof_trace as kp
        for _ in range(steps):
            torch.ones(rank + 1).neg()
            if joins: dist.all_reduce(torch.ones(3))
            kp.step()
"""


def job(main):
    return textwrap.dedent(WORK) + 'if __name__ == "__main__":\n' + textwrap.indent(textwrap.dedent(main), "    ")


def work_by_rank(path):
    """Return each rank's number of steps, and the sizes that it worked on."""
    trace = kp.load(path)
    steps, operators = trace.table("steps"), trace.table("operators")
    found = {rank: (steps["rank"].tolist().count(rank), set()) for rank in trace.table("ranks")["rank"].tolist()}
    for rank, name, values in zip(operators["rank"].tolist(), operators["name"], operators["args"], strict=True):
        if name == "aten::neg":
            found[rank][1].add(values["Input Dims"][0][0])
    return found


BOTH = {0: (4, {1}), 1: (4, {2})}
PROCESSES = """
    ranks = [multiprocessing.get_context("{}").Process(target=work, args=(rank, True)) for rank in range(2)]
    for rank in ranks: rank.start()
    for rank in ranks: rank.join()
"""
STARTS = {
    "torch's spawn": "torch.multiprocessing.spawn(work, nprocs=2)",
    "torch's fork, with a group": "torch.multiprocessing.start_processes(work, (True,), 2, start_method='fork')",
    "forked processes": PROCESSES.format("fork"),
    "spawned processes": PROCESSES.format("spawn"),
    "itself as rank 0": """
        if "LOCAL_RANK" not in os.environ:
            other = subprocess.Popen([sys.executable, __file__], env=os.environ | {"LOCAL_RANK": "1"})
            work(0, True), other.wait()
        else:
            assert "KPROF_INVITATION" not in os.environ and "bootstrap" not in os.environ.get("PYTHONPATH", "")
            work(1, True)
    """,
    "a launcher": """
        if "RANK" in os.environ: work(int(os.environ["RANK"]))
        else: subprocess.run([sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1",
                              "--nproc-per-node=2", __file__], check=True)
    """,
}


@pytest.mark.parametrize("start", STARTS)
def test_spawned_ranks_are_recorded_and_merged(tmp_path, start):
    script(tmp_path, job(STARTS[start]))
    done = kprof("run", "job.py", cwd=tmp_path)
    assert [line.split(":")[1] for line in done.stderr.splitlines() if "kprof_trace:" in line] == [" wrote job.pftrace"]
    assert work_by_rank(tmp_path / "job.pftrace") == work_by_rank(tmp_path) == BOTH
    assert not reasons(kp.load(tmp_path / "job.pftrace")).keys() - {"range_left_open"}
    assert {found.row[1][:6] for found in Seen(tmp_path / "job.pftrace").named("aten::neg")} == {"Rank 0", "Rank 1"}


@pytest.mark.parametrize(
    ("options", "steps"),
    [("", 4), ("steps='1:3'", 2), ("flush_every=1", 4), ("keep_last=3, shapes=True", 3), ("all_ranks=True", 4)],
)
def test_record_hands_its_options_to_the_ranks(tmp_path, options, steps):
    main = f"""
        import kprof_trace as kp
        with kp.record("run.pftrace", {options}):
            torch.multiprocessing.start_processes(work, (True,), 2, start_method="fork")
    """
    python(tmp_path, job(main))
    assert work_by_rank(tmp_path / "run.pftrace") == {0: (steps, {1}), 1: (steps, {2})}
    assert "window_not_reached" not in reasons(kp.load(tmp_path / "run.pftrace"))


def test_a_second_spawn_does_not_replace_the_first(tmp_path):
    script(
        tmp_path, job("for _ in range(2): torch.multiprocessing.start_processes(work, nprocs=2, start_method='fork')")
    )
    kprof("run", "job.py", cwd=tmp_path)
    assert work_by_rank(tmp_path / "job.pftrace") == {0: (8, {1}), 1: (8, {2})}


def test_a_killed_rank_is_recovered_and_one_that_runs_on_is_asked_to_save(tmp_path):
    main = """
        import kprof_trace as kp
        def rank(number):
            work(number)
            time.sleep(1)
            os.kill(os.getpid(), 9) if number else time.sleep(600)
        with kp.record("run.pftrace"):
            ranks = torch.multiprocessing.start_processes(rank, nprocs=2, join=False, start_method="fork").processes
            ranks[1].join()
        assert ranks[0].is_alive()
        ranks[0].kill()
    """
    python(tmp_path, job(main))
    assert work_by_rank(tmp_path / "run.pftrace") == BOTH and not list(tmp_path.glob("*.flight"))
    assert reasons(kp.load(tmp_path / "run.pftrace")) == {"child_unfinished": 1, "job_died": 1}


def test_a_killed_family_is_recovered_as_one_trace(tmp_path):
    main = """
        def rank(number):
            work(number)
            time.sleep(600)
        torch.ones(7).neg()
        ranks = torch.multiprocessing.start_processes(rank, nprocs=2, join=False, start_method="fork").processes
        time.sleep(4)
        for process in ranks: process.kill(), process.join()
        os.kill(os.getpid(), 9)
    """
    kprof("run", script(tmp_path, job(main)), cwd=tmp_path, status=-9)
    kprof("recover", "job.pftrace", cwd=tmp_path)
    assert work_by_rank(tmp_path / "job.pftrace") == work_by_rank(tmp_path) == {0: (4, {1, 7}), 1: (4, {2})}
    assert any("parent process" in found.row for found in Seen(tmp_path / "job.pftrace").named("aten::neg"))


def test_a_killed_rank_does_not_replace_its_restart(tmp_path):
    main = """
        def rank(number, steps):
            work(number, steps=steps)
            if steps == 3: time.sleep(1.2), os.kill(os.getpid(), 9)
        for steps in (3, 7):
            torch.multiprocessing.start_processes(rank, (steps,), join=False, start_method="fork").processes[0].join()
    """
    kprof("run", script(tmp_path, job(main)), cwd=tmp_path)
    names = ("job.rank0.pftrace", "job.rank0.job2.pftrace", "job.pftrace")
    assert [work_by_rank(tmp_path / name)[0][0] for name in names] == [7, 3, 10]


def test_unrelated_runs_in_a_folder_are_noted(tmp_path):
    for name in ("a", "b"):
        with kp.record(tmp_path / f"{name}.pftrace"):
            kp.step()
    assert reasons(kp.load(tmp_path))["runs_mixed"] == 2


def test_work_behind_a_fork_server_is_known_to_be_missed(tmp_path):
    main = """
        torch.ones(1)
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            while pool.apply(time.process_time) < 2: pool.apply(work, (0, False, 10_000))
    """
    assert "missed the job's work" in kprof("run", script(tmp_path, job(main)), cwd=tmp_path).stderr


def test_other_children_are_left_alone(tmp_path):
    main = """
        work(0)
        helper = multiprocessing.get_context("fork").Process(target=work, args=(1,))
        helper.start(), helper.join()
        assert helper.exitcode == 0 and "run" not in vars(helper)
        assert "KPROF_INVITATION" not in subprocess.run(["env"], capture_output=True, text=True).stdout
    """
    script(tmp_path, job(main))
    kprof("run", "job.py", cwd=tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["job.pftrace", "job.py"]
    assert work_by_rank(tmp_path / "job.pftrace") == {0: (4, {1})}


@pytest.mark.parametrize("own_work", ["pass", "import torch; torch.ones(1)"])
def test_a_recording_that_missed_the_work_says_so_first(tmp_path, own_work):
    source = f"""
        import gc, subprocess, sys
        {own_work}
        gc.collect()
        subprocess.run([sys.executable, "-c", "import time\\nwhile time.process_time() < 1.5: pass"])
    """
    script(tmp_path, source)
    assert kprof("run", "job.py", cwd=tmp_path).stderr.startswith(
        "kprof_trace: wrote job.pftrace, but the recording missed the job's work"
    )
    assert "work_not_recorded" in reasons(kp.load(tmp_path / "job.pftrace"))
    for command in ("summary", "explain"):
        assert kprof(command, "job.pftrace", cwd=tmp_path).stdout.startswith("The recording missed the job's work")
    assert {found["kind"] for found in kp.explain(tmp_path / "job.pftrace").to_dict()["findings"]} <= {"trace"}
    shutil.copy(tmp_path / "job.pftrace", tmp_path / "same.pftrace")
    said = kprof("compare", "job.pftrace", "same.pftrace", "--markdown", "--html", "a.html", cwd=tmp_path).stdout
    heading, first, *_ = said.split("\n\n")
    assert "→" in heading and "missed the job" in first
    title, _, rest = (tmp_path / "a.html").read_text().partition("<h1>")[2].partition("</h1>")
    assert "→" in title and "missed the job" in rest.partition('id="verdict"')[0]
