"""A long recording is converted in parts as it goes, and gives what a whole one would."""

import threading
import time
from collections import Counter

import pytest
import torch

import kprof_trace as kp
from kprof_trace import _native
from kprof_trace.capture import active
from kprof_trace.capture.session import cuts
from kprof_trace.passes.enrich import Enricher
from tests.support import Seen, kprof, python, rows

SMALL_CUTS = """
        import os, signal, torch, kprof_trace as kp
        from kprof_trace.capture.session import cuts
        cuts._FIRST_EVENTS = cuts._LATER_EVENTS = 500
        x = torch.ones(2)
"""


@pytest.fixture
def small_cuts(monkeypatch):
    monkeypatch.setattr(cuts, "_FIRST_EVENTS", 1000)
    monkeypatch.setattr(cuts, "_LATER_EVENTS", 1000)
    monkeypatch.setattr(cuts, "_SHORTEST_WAIT_SECONDS", 0.002)
    monkeypatch.setattr(_native, "has_spare_core", lambda: True)


def record(*path, **options):
    """Another test may have imported tinygrad, which keeps a recording whole."""
    return kp.record(*path, sources=["torch"], **options)


def until_cuts(count):
    deadline = time.monotonic() + 30
    while active.session._cuts.count < count:
        assert time.monotonic() < deadline
        yield


def training():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 4))
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(4, 8)

    def step():
        with kp.annotate("work"):
            model(x).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()

    step()
    return step


def work_of(trace, *columns):
    return Counter(
        tuple(row[name] for name in ("name", "bytes", "flops", *columns)) for row in rows(trace.table("kernels"))
    )


@pytest.mark.parametrize("has_spare_core", [True, False])
def test_cuts_between_steps_change_nothing(tmp_path, monkeypatch, small_cuts, has_spare_core):
    def recorded(name):
        step = training()
        with record(tmp_path / name, modules=True) as recording, kp.annotate("epoch"):
            for _ in range(30):
                step(), kp.step()
                active.session.await_save()
        return recording

    monkeypatch.setattr(_native, "has_spare_core", lambda: has_spare_core)
    cut = recorded("cut.pftrace")
    monkeypatch.setattr(cuts, "_FIRST_EVENTS", 10**9)
    whole = recorded("whole.pftrace")
    assert work_of(cut.trace, "step", "module") == work_of(whole.trace, "step", "module")
    seen, expected = Seen(cut.path), Seen(whole.path)
    assert len(seen.named("kprof_trace flush")) >= 3 and bool(seen.named("converting")) == has_spare_core
    assert not expected.named("kprof_trace flush") and not cut.trace.notes

    def tree(found):
        return Counter((one.name, one.parent) for one in found.slices if one.category in ("cpu_op", "module"))

    assert tree(seen) == tree(expected) and seen.arrow_names == expected.arrow_names
    assert {one.row for one in seen.slices} - {one.row for one in seen.named("converting")} <= {
        one.row for one in expected.slices
    }
    (epoch,) = (row for row in kp.summarize(cut.path, by="range").to_dict()["groups"] if row["path"] == ["epoch"])
    assert (epoch["calls"], epoch["kernels"]) == (1, work_of(whole.trace).total())


def test_a_job_with_no_steps_is_cut_outside_its_operators(tmp_path, small_cuts):
    step, count = training(), 0
    with record(tmp_path / "one.pftrace") as once:
        step()
    with record(tmp_path / "run.pftrace") as recording:
        for _ in until_cuts(4):
            step()
            count += 1
    assert work_of(recording.trace) == {key: count * runs for key, runs in work_of(once.trace).items()}
    seen = Seen(recording.path)
    assert len(seen.named("work")) == count and seen.named("converting") and not recording.trace.notes
    assert {one.parent for one in seen.named("aten::addmm")} == {"aten::linear"}


def test_ranges_that_end_between_cuts_lose_nothing_around_them(small_cuts):
    """A cut holds back all that is inside a recent range. Ranges' ids are small numbers, as row numbers are."""
    x, epochs = torch.ones(2), 0
    with record() as recording, kp.annotate("train"):
        for _ in until_cuts(12):
            epochs += 1
            with kp.annotate("epoch"):
                for _ in range(100):
                    with kp.annotate("batch"):
                        x.sin()
    assert Counter(recording.trace.table("ranges")["name"]) == {"train": 1, "epoch": epochs, "batch": 100 * epochs}
    assert list(recording.trace.table("kernels")["name"]) == ["aten::sin"] * 100 * epochs


def test_several_threads_lose_nothing_at_a_cut(small_cuts):
    counts = Counter()

    def work(name):
        operator = getattr(torch.ones(2), name)
        for _ in until_cuts(5):
            operator()
            counts[f"aten::{name}"] += 1

    with record() as recording:
        threads = [threading.Thread(target=work, args=[name]) for name in ("sin", "cos")]
        [thread.start() for thread in threads], work("neg"), [thread.join() for thread in threads]
    found = Counter(recording.trace.table("kernels")["name"])
    assert {name: found[name] for name in counts} == counts


def test_the_time_that_converting_takes_from_steps_is_not_the_jobs(tmp_path, monkeypatch, small_cuts):
    """Each step beside a conversion sleeps 20 ms longer, as if it waited for the GIL."""
    may_finish, enrich, x = threading.Semaphore(0), Enricher.enrich, torch.ones(2)
    monkeypatch.setattr(Enricher, "enrich", lambda *given: may_finish.acquire(timeout=30) and enrich(*given))
    monkeypatch.setattr(cuts, "_LATER_EVENTS", 10**9)
    slowed = []
    with record(tmp_path / "run.pftrace"):
        for number in range(80):
            if active.session._cuts.count and len(slowed) < 4:
                slowed.append(number), time.sleep(0.02)
            elif slowed:
                may_finish.release(), active.session.await_save()
            [x.sin() for _ in range(30)], kp.step()
    path = tmp_path / "run.pftrace"
    steps = kp.compare(path, path).to_dict()["steps"]
    assert {row["step"] for row in steps if row["set_aside"] == "converting"} == {*slowed, slowed[-1] + 1}
    explained = kp.explain(path).to_dict()
    assert 80 * (explained["step_ns"] - explained["unprofiled_step_ns"]) > 0.06e9


@pytest.mark.parametrize("how", ["SIGKILL", "SIGTERM"])
def test_a_job_that_is_killed_after_cuts_keeps_all_its_steps(tmp_path, how):
    source = f"""
        import time
        with kp.record("run.pftrace"), kp.annotate("epoch"):
            for _ in range(40):
                [x.sin() for _ in range(100)], kp.step()
            time.sleep(0.5)
            os.kill(os.getpid(), signal.{how})
    """
    python(tmp_path, SMALL_CUTS + source, status=-9 if how == "SIGKILL" else -15)
    if how == "SIGKILL":
        kprof("recover", "run.pftrace", cwd=tmp_path)
    seen = Seen(tmp_path / "run.pftrace")
    assert len(seen.named("aten::sin")) == 4000 and seen.one("epoch") and seen.named("kprof_trace flush")


def test_a_process_that_learns_its_rank_after_cuts_has_one_set_of_rows(tmp_path):
    source = """
        with kp.record("run.pftrace"):
            for number in range(20):
                [x.sin() for _ in range(100)], kp.step()
                if number == 12:
                    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=0, world_size=1)
    """
    python(tmp_path, SMALL_CUTS + source)
    (path,) = tmp_path.glob("*.pftrace")
    sines = Seen(path).named("aten::sin")
    assert len(sines) == 2000 and len({one.row for one in sines}) == 1
