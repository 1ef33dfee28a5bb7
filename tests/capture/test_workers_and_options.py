"""DataLoader workers, several optimizers, names, and the options of `kprof run` in pairs."""

import itertools
import os
import sys

import pytest

import kprof_trace as kp
from kprof_trace.model import spool
from tests.support import Seen, kprof, python, reasons, run, script

LOADER = """
import torch, kprof_trace as kp
class Data(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index):
        kp.mark("asked"), kp.counter("index", index)
        with kp.annotate("decode", index=index): return torch.ones(2)
def loader(method):
    options = {"multiprocessing_context": method, "persistent_workers": method == "fork"}
    return torch.utils.data.DataLoader(Data(), num_workers=2, **options)
"""


def decoded(path):
    found = Seen(path).named("decode")
    return sorted((s.args["index"], next(name for name in s.row if "worker" in name).partition(" (")[0]) for s in found)


EXPECTED = [(index, f"DataLoader worker {index % 2}") for index in range(4)]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_ranges_are_recorded_with_no_warning(tmp_path, method):
    source = f"""
if __name__ == "__main__":
    batches = loader({method!r})
    for name in ("first", "later")[: 1 + batches.persistent_workers]:
        with kp.record(name + ".pftrace", flush_every=2):
            for _ in batches: kp.step()
"""
    assert all(line.startswith("kprof_trace: wrote") for line in python(tmp_path, LOADER + source).stderr.splitlines())
    for path in tmp_path.glob("*.pftrace"):
        assert decoded(path) == EXPECTED and len(Seen(path).named("asked")) == 4
        counters = kp.load(path).table("counters")
        assert sorted(counters["value"][counters["name"] == "index"]) == [0, 1, 2, 3]


def test_under_children_workers_are_no_ranks(tmp_path):
    kprof("run", "--children", script(tmp_path, LOADER + "if __name__ == '__main__': list(loader(None))"), cwd=tmp_path)
    assert (len(kp.load(tmp_path / "job.pftrace").table("ranks")["rank"]), decoded(tmp_path / "job.pftrace")) == (
        1,
        EXPECTED,
    )


def test_a_second_optimizer_is_named(tmp_path):
    source = """
        import torch
        critic = torch.optim.SGD([torch.ones(3, requires_grad=True)])
        maker = torch.optim.Adam([torch.ones(5, requires_grad=True)])
        for _ in range(4): critic.step(), critic.step(), maker.step()
    """
    said = kprof("run", script(tmp_path, source), cwd=tmp_path).stderr
    assert said.count("SGD with 3 parameters ends them, and Adam with 5 parameters does not") == 1
    assert reasons(kp.load(tmp_path / "job.pftrace")) == {"several_optimizers": 1}


def test_a_sleeping_rank_is_the_straggler_and_the_one_that_waits_has_no_cause(tmp_path):
    source = """
        import time, torch, torch.distributed as dist, kprof_trace as kp
        dist.init_process_group("gloo")
        for _ in range(5):
            time.sleep(0.15 * dist.get_rank())
            with kp.annotate("gather"): dist.all_reduce(torch.ones(4))
            kp.step()
        dist.destroy_process_group()
    """
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        2,
        "-m",
        "kprof_trace",
    ]
    done = run(*launcher, "run", "--all-ranks", "--steps", "1:5", "--summary", script(tmp_path, source), cwd=tmp_path)
    assert "Traceback" not in done.stderr and done.stdout.count("A typical step") == 1
    assert "than they do outside any range or operator" in " ".join(done.stdout.split())
    late, *others = kp.summarize(tmp_path / "job.pftrace").to_dict()["stragglers"]
    assert (late["rank"], late["cause_ns"] > 500e6, [row["cause"] for row in others if row["cause"]]) == (1, True, [])


OPTIONS = ["--steps 1:3", "--flush-every 1", "--duration 600", "--children", "--all-ranks", "--summary", "-o out.json"]
REFUSED = [("--steps 1:3", "--duration 600"), ("--children", "--all-ranks"), ("--flush-every 1", "-o out.json")]


@pytest.mark.parametrize("pair", list(itertools.combinations(OPTIONS, 2)), ids=" ".join)
def test_options_in_pairs(tmp_path, pair):
    job = script(tmp_path, "import kprof_trace as kp\nfor _ in range(4): kp.mark('x'), kp.step()")
    done = kprof("run", *" ".join(pair).split(), job, cwd=tmp_path, status=2 * (pair in REFUSED))
    assert "Traceback" not in done.stderr and not list(tmp_path.glob("*.children-*"))
    if pair not in REFUSED:
        saved = kp.load(tmp_path / ("out.json" if "-o out.json" in pair else "job.pftrace"))
        assert list(saved.table("steps")["step"]) == ([1, 2] if "--steps 1:3" in pair else [0, 1, 2, 3])
        assert ("A typical step" in done.stdout) == ("--summary" in pair)


@pytest.mark.parametrize(
    ("name", "written"),
    [("llama-7b", "llama-7b.rank7"), ("resnet-7", "resnet-7.rank7"), ("rank7", "rank7"), ("run_7", "run_7")],
)
def test_a_number_in_a_models_name_is_no_rank(tmp_path, monkeypatch, name, written):
    monkeypatch.setenv("RANK", "7"), monkeypatch.setenv("WORLD_SIZE", "8")
    with kp.record(tmp_path / f"{name}.pftrace", sources=()):
        pass
    assert os.listdir(tmp_path) == [f"{written}.pftrace"]


def test_name_can_be_an_argument_or_the_name(tmp_path):
    with kp.record(tmp_path / "run.pftrace", sources=()), kp.annotate("range", name="r"), kp.annotate(name="keyword"):
        kp.mark("a", name="b"), kp.mark(name="c")
    seen = Seen(tmp_path / "run.pftrace")
    assert [seen.one(name).args for name in ("range", "keyword", "a", "c")] == [{"name": "r"}, {}, {"name": "b"}, {}]


def test_details_that_contain_each_other_are_both_kept():
    (note,) = kp.Trace.from_events([kp.KernelEvent(name, "k", 1, 2) for name in ("NPU:10", "NPU:1")]).notes
    assert sorted(note.detail.replace(";", ",").split(", ")) == ["NPU:1", "NPU:10"]


def test_a_spool_never_touches_a_descriptor_that_the_job_has_reused(tmp_path):
    kept = spool.Spool()
    kept.put(bytes(64 << 20))
    blob = kept.put(b"on disk")
    assert blob() == b"on disk"
    with open(tmp_path / "own", "w+b") as own:
        number = os.dup2(own.fileno(), blob.file._descriptor)
    with pytest.raises(kp.TraceError, match="closed the temporary file"):
        kept.put(b"more")
    del kept, blob
    assert os.fstat(number).st_size == 0
    os.close(number)
