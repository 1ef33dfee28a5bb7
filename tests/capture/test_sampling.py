"""Python stacks and the machine's state, sampled from real jobs and read back through Perfetto."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kprof_trace as kp
from kprof_trace import _native
from tests.support import Seen, needs_a_quiet_moment, python, run, script

ONE_CORE = f"import os; os.sched_setaffinity(0, [{max(os.sched_getaffinity(0))}])\n"
PRODUCTS = """
import sys, time, torch, kprof_trace as kp
torch.set_num_threads(int(sys.argv[1]))
x = torch.randn(500, 500)
with kp.record("run.pftrace"):
    began = time.monotonic()
    while time.monotonic() < began + 1.2:
        x @ x, x @ x, kp.step()
"""


def explained(folder):
    return kp.explain(folder / "run.pftrace").to_dict()


def line_of(folder, comment):
    lines = (folder / "job.py").read_text().splitlines()
    return next(f"job.py({number})" for number, line in enumerate(lines, 1) if line.endswith(f"# {comment}"))


@contextlib.contextmanager
def rivals(count):
    processes = [subprocess.Popen([sys.executable, "-c", ONE_CORE + "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill(), process.wait()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["", "x = 1", "x = [\n1,\n2]", "\n" * 200, "try: 1\nfinally: 2", "for _ in 'a': pass"])),
    st.text(st.characters(categories=["Ll", "Lo", "So"]), min_size=1, max_size=8),
)
def test_a_stack_is_read_as_python_itself_gives_it(lines, name):
    source = "\n".join([*lines, "found = next((read(), walk()) for _ in", "'a')"])

    def walk():
        frame, found = sys._getframe(1), []
        while frame:
            found.append(f"{frame.f_code.co_filename}({frame.f_lineno}): {frame.f_code.co_name}")
            frame = frame.f_back
        return found[:48]

    exec(compile(source, f"/{name}.py", "exec"), scope := {"read": _native.read_own_stack, "walk": walk})
    assert scope["found"][0].split("\n") == scope["found"][1]


@needs_a_quiet_moment
@pytest.mark.parametrize("options", ["", "keep_last=30", "flush_every=2", "engine='kineto'"])
def test_findings_have_their_line_and_tell_python_from_a_wait(tmp_path, options):
    source = f"""
        import json, time, torch, kprof_trace as kp
        torch.set_num_threads(1)
        x, rows = torch.randn(300, 300), [{{"row": number}} for number in range(60_000)]
        with kp.record("run.pftrace", {options}):
            for step in range(20):
                x @ x  # product
                with kp.annotate("log"):
                    json.dumps(rows)  # holds the GIL
                with kp.annotate("upload"):
                    time.sleep(0.03)  # sleeps
                kp.step()
    """
    python(tmp_path, source)
    report = explained(tmp_path)
    found = {one["range"]: one for one in report["findings"] if one["id"] == "host-work"}
    assert found["log"]["line"].startswith(line_of(tmp_path, "holds the GIL"))
    assert found["upload"]["line"].startswith(line_of(tmp_path, "sleeps"))
    assert found["log"]["title"].startswith("Python in") and found["upload"]["title"].startswith("A sleep or a wait")
    assert {"Python in log", "asleep or blocked in upload"} <= {row["name"] for row in report["path"]}
    seen = Seen(tmp_path / "run.pftrace")
    assert any("json/encoder.py" in one.args["python stack"] for one in seen.sampled)
    products = [(one.ts, one.ts + one.dur) for one in seen.named("aten::mm")]
    assert not [one for one in seen.sampled for start, end in products if start + 50_000 < one.ts < end - 50_000]


@needs_a_quiet_moment
def test_the_counters_agree_with_the_kernels_own_figures(tmp_path):
    """Readings come more rarely on a slower machine, so only their sums are checked."""
    source = """
        import json, time, torch, kprof_trace as kp
        with kp.record("run.pftrace"):
            began, process_before, thread_before = time.monotonic(), time.process_time(), time.thread_time()
            kept = torch.ones(50_000_000)
            while time.monotonic() < began + 0.6:
                kp.step(), sum(range(100_000))
            time.sleep(0.4)
            pages = int(open("/proc/self/statm").read().split()[1])
            own = [time.process_time() - process_before, time.thread_time() - thread_before, pages, kept.nbytes]
        json.dump(own, open("own.json", "w"))
    """
    python(tmp_path, source)
    of_process, of_main_thread, pages, allocated = json.loads((tmp_path / "own.json").read_text())
    machine = Seen(tmp_path / "run.pftrace").machine

    def total(name):
        return sum(value * (later - at) / 1e9 for (at, value), (later, _) in itertools.pairwise(machine[name]))

    assert total("CPU of this process") == pytest.approx(of_process, abs=0.1)
    assert total("main thread on a core") / 100 == pytest.approx(of_main_thread, abs=0.1)
    assert machine["resident memory"][-1][1] == pytest.approx(pages * os.sysconf("SC_PAGESIZE"), rel=0.02)
    assert {value for _, value in machine["cores allowed"]} == {len(os.sched_getaffinity(0))}
    assert total("page faults") > allocated / 2**21 / 2


def test_sampling_can_be_turned_off(tmp_path):
    with kp.record(tmp_path / "run.pftrace", sampling=False):
        time.sleep(0.3), kp.step()
    seen = Seen(tmp_path / "run.pftrace")
    assert not seen.sampled and not seen.machine


def test_a_job_that_shares_its_core_is_told_so_first(tmp_path):
    with rivals(2):
        python(tmp_path, ONE_CORE + PRODUCTS, 1)
    report = explained(tmp_path)
    first = report["findings"][0]
    assert (first["id"], report["verdict"]) == ("cpu-contention", "The job shares its cores with other busy processes.")
    assert 0.6 < first["saving_ns"] / report["span_ns"] < 0.85


def test_a_sleeping_job_loses_little_to_its_rivals(tmp_path):
    source = """
import time, kprof_trace as kp
with kp.record("run.pftrace"):
    for step in range(60):
        with kp.annotate("poll"): time.sleep(0.02)
        kp.step()
"""
    with rivals(2):
        python(tmp_path, ONE_CORE + source)
    assert "cpu-contention" not in [found["id"] for found in explained(tmp_path)["findings"]]


@needs_a_quiet_moment
def test_too_many_threads(tmp_path):
    python(tmp_path, ONE_CORE + PRODUCTS, 8, env={"MKL_DYNAMIC": "FALSE"})
    (found,) = [one for one in explained(tmp_path)["findings"] if one["id"] == "cpu-contention"]
    assert (found["fix"], found["code"]) == ("threads", "torch.set_num_threads(1)")


def test_a_quota_is_named(tmp_path):
    group = Path(f"/sys/fs/cgroup/cpu/kprof-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError:
        pytest.skip("needs a cgroup of its own")
    try:
        (group / "cpu.cfs_quota_us").write_text("25000")
        joins = f"open('{group}/cgroup.procs', 'w').write('0')\nwith kp"
        python(tmp_path, PRODUCTS.replace("with kp", joins), 1)
    finally:
        group.rmdir()
    assert explained(tmp_path)["verdict"] == "The job is throttled by a CPU quota of 0.25 cores."


@pytest.mark.parametrize(("load", "is_advised"), [("sum(range(1_000_000))", False), ("time.sleep(0.02)", True)])
def test_workers_are_not_advised_without_a_free_core_unless_loading_only_waits(tmp_path, load, is_advised):
    source = f"""
import time, torch, kprof_trace as kp
class Rows(torch.utils.data.Dataset):
    def __len__(self): return 40
    def __getitem__(self, at): return {load} or at  # loads
with kp.record("run.pftrace"):
    for batch in torch.utils.data.DataLoader(Rows()):
        torch.ones(200, 200) @ torch.ones(200, 200), kp.step()
"""
    python(tmp_path, ONE_CORE + source)
    (found,) = [one for one in explained(tmp_path)["findings"] if one["id"] == "input"]
    assert found["line"].startswith(line_of(tmp_path, "loads"))
    assert (found["fix"] == "loader-workers") == ("num_workers" in json.dumps(found)) == is_advised
    assert (found["saving_ns"] is None) == ("its cores are full" in found["title"]) == (not is_advised)


def test_a_long_hang_does_not_push_the_last_steps_out(tmp_path):
    """Each of these stacks is new, and fills a tenth of a chunk."""
    source = """
        import time, torch, kprof_trace as kp
        with kp.record("run.pftrace", keep_last=3):
            for step in range(5):
                torch.ones(2).sin(), kp.step()
            for number in range(300):
                code = "def down(n): return down(n - 1) if n else time.sleep(0.012)\\ndown(50)"
                exec(compile(code, "/" + "x" * 500 + str(number), "exec"))
    """
    run(sys.executable, script(tmp_path, source), cwd=tmp_path, env={"KPROF_BUFFER_MB": "2"})
    trace = kp.load(tmp_path / "run.pftrace")
    assert list(trace.table("steps")["step"]) == [2, 3, 4] and not trace.notes
    assert list(trace.table("operators")["name"]).count("aten::sin") == 3


@needs_a_quiet_moment
def test_workers_that_sleep_need_no_free_core(tmp_path):
    source = """
        import os, time, torch, kprof_trace as kp
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
        torch.set_num_threads(1)
        class Remote(torch.utils.data.Dataset):
            def __len__(self): return 40
            def __getitem__(self, index): return time.sleep(0.05) or torch.ones(8)
        batches = iter(torch.utils.data.DataLoader(Remote(), num_workers=1))
        next(batches)
        with kp.record("sleepy.pftrace"):
            for batch in batches:
                until = time.monotonic() + 0.02
                while time.monotonic() < until: torch.ones(200, 200) @ torch.ones(200, 200)
                kp.step()
    """
    python(tmp_path, source)
    (found,) = [one for one in kp.explain(tmp_path / "sleepy.pftrace").to_dict()["findings"] if one["id"] == "input"]
    assert found["saving_ns_per_step"] == pytest.approx(30e6, rel=0.25) and found["fix"] == "loader-workers"
