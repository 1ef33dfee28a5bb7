"""memory=True on real jobs: the roles against the tensors' own sizes, and predicted peaks against measured ones."""

import gc
import threading

import numpy as np
import pytest
import torch

import kprof_trace as kp
from tests import memory_jobs
from tests.memory_jobs import Job
from tests.support import ROOT, Seen, kprof, python, reasons, script


@pytest.mark.parametrize("in_window", [True, False])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("kind", ["transformer", "convnet"])
def test_roles_are_the_tensors_own_sizes(tmp_path, kind, optimizer, in_window):
    job = Job(kind, optimizer, batch=2, steps=2)
    memory_jobs.check_roles(job, tmp_path / "a.pftrace", in_window)


@pytest.mark.parametrize("options", [{"keep_last": 2}, {"flush_every": 1}, {"engine": "kineto"}, {"stacks": True}])
def test_every_way_of_recording_has_the_same_peak_and_roles(tmp_path, options):
    job, paths = Job(batch=2, steps=5), (tmp_path / "a.pftrace", tmp_path / "b.pftrace")
    job.recorded(paths[0]), job.recorded(paths[1], **options)
    plain, other = (job.memory(path)["roles"] for path in paths)
    assert other == pytest.approx(plain, abs=5000)


def test_the_peak_is_torchs_own_and_an_imported_trace_infers_the_roles(tmp_path):
    source = """
        import kprof_trace as kp
        from tests.memory_jobs import Job
        job = Job(batch=4)
        job.recorded("a.pftrace", in_window=False), job.profiled("a.json", in_window=False)
    """
    python(tmp_path, source, env={"PYTHONPATH": str(ROOT)})
    ours, theirs = (Job().memory(tmp_path / name) for name in ("a.pftrace", "a.json"))
    assert ours["roles"] == theirs["roles"] and (ours["roles_inferred"], theirs["roles_inferred"]) == (False, True)


@pytest.mark.parametrize(
    "job", [Job(batch=8, steps=2), Job("convnet", batch=4, steps=2), Job(width=256, batch=2, autocast=True, steps=2)]
)
def test_predicted_peaks_are_those_measured(tmp_path, job):
    memory_jobs.check_predictions(job, tmp_path / "a.pftrace")


def test_the_batch_is_that_of_the_step_which_needs_most(tmp_path):
    model = memory_jobs.Net("transformer", 32, checkpoints=False)
    with kp.record(tmp_path / "a.pftrace", memory=True):
        for shape in ((32, 8), (32, 8), (6, 200), (32, 8)):
            model(torch.zeros(shape, dtype=torch.long)).sum().backward(), kp.step()
    rows = {row["change"]: row for row in kp.explain(tmp_path / "a.pftrace").to_dict()["memory_what_if"]}
    assert rows["half-batch"]["batch_size"] == 3 and "the batch is now 6" in rows["largest-batch"]["assumes"]


def test_a_sharded_optimizer_is_predicted(tmp_path):
    source = f"""
        import sys, torch, torch.distributed as dist, kprof_trace as kp
        from torch.distributed.optim import ZeroRedundancyOptimizer as Zero
        def work(rank):
            dist.init_process_group("gloo", init_method="file://{tmp_path}/store", rank=rank, world_size=2)
            for name in ("whole", "sharded"):
                model = torch.nn.Sequential(*(torch.nn.Linear(400, 400) for _ in range(6)))
                tensors, kind = model.parameters(), torch.optim.AdamW
                optimizer = kind(tensors) if name == "whole" else Zero(tensors, kind)
                with kp.record(f"{{name}}{{rank}}.pftrace", memory=True):
                    for _ in range(3):
                        model(torch.ones(4, 400)).sum().backward(), optimizer.step(), optimizer.zero_grad(), kp.step()
                del model, optimizer
                __import__("gc").collect()
        if __name__ == "__main__": torch.multiprocessing.spawn(work, nprocs=2)
    """
    python(tmp_path, source)
    whole, sharded = (kp.explain(next(tmp_path.glob(f"{name}0*"))).to_dict() for name in ("whole", "sharded"))
    (row,) = [row for row in whole["memory_what_if"] if row["change"] == "sharded-optimizer"]
    assert row["peak_bytes"] == pytest.approx(sharded["memory"][0]["peak_bytes"], rel=0.1)
    assert "sharded-optimizer" not in [row["change"] for row in sharded["memory_what_if"]]


def test_activations_are_split_by_module_and_by_line(tmp_path):
    job = Job("convnet", batch=2, steps=2)
    job.recorded(path := tmp_path / "a.pftrace")
    found = kp.summarize(path).to_dict()
    whole, by_path = found["memory"][0]["roles"]["activations"], {}
    for by in ("module", "line"):
        by_path[by] = {tuple(row["path"]): row["bytes"] for row in found["activations"] if row["by"] == by}
        assert sum(size for path, size in by_path[by].items() if len(path) < 2) == whole
    # A block keeps the outputs of its two convolutions and two ReLUs, and each norm's two statistics.
    (first,) = [size for path, size in by_path["module"].items() if path[-1:] == ("blocks.0",)]
    assert first == 4 * (4 * 2 * 32**3 + 4 * 32)
    assert any(path and "memory_jobs.py(" in path[0] for path in by_path["line"])


def test_perfetto_has_counters_and_no_instants_among_the_operators(tmp_path):
    left = Job().left_behind(tmp_path / "a.pftrace")
    parameters, state, _ = Job(batch=2, steps=2).recorded(tmp_path / "a.pftrace")
    parameters, state = parameters + left["parameters"], state + left["optimizer"]
    seen = Seen(tmp_path / "a.pftrace")
    assert {one.row[1] for one in seen.named("[memory]")} == {"Allocations"}
    first = {name[-1]: samples[0][1] for name, samples in seen.counters.items()}
    assert (first["CPU memory: parameters"], first["CPU memory: optimizer state"]) == pytest.approx(
        (parameters, state), rel=0.01
    )


def test_a_filter_keeps_the_whole_peak(tmp_path):
    job = Job(batch=2)
    job.recorded(path := tmp_path / "a.pftrace")
    cut = kp.load(path).select(steps=1, drop_args=True).save(tmp_path / "cut.pftrace")
    assert job.memory(cut)["roles"] == job.memory(path)["roles"]


def test_compare_gives_the_change_by_role(tmp_path):
    paths = tmp_path / "a.pftrace", tmp_path / "b.pftrace"
    Job(optimizer="sgd", batch=2).recorded(paths[0])
    state = Job(batch=2).recorded(paths[1])[1]
    report = kp.compare(*paths)
    assert report.to_dict()["memory"][0]["change_by_role"]["optimizer"] == state
    assert "By role: optimizer state +7.37 MB" in " ".join(str(report).split())


def test_other_threads_earlier_tensors_and_foreign_memory_count(tmp_path):
    gc.collect()
    early, held = torch.ones(1_000_000), []
    with kp.record(tmp_path / "a.pftrace", memory=True):
        torch.ones(1), kp.step()
        worker = threading.Thread(target=lambda: held.append(torch.ones(500_000)))
        worker.start(), worker.join(), kp.step()
        del early
        kp.step()
        layer = torch.nn.Linear(1, 1)
        layer.weight = torch.nn.Parameter(torch.from_numpy(np.ones(250_000, np.float32)))
        kp.step()
    levels = [value for _, value in Seen(tmp_path / "a.pftrace").counters[("CPU memory allocated",)]]
    changes = [change for change in np.diff(levels).tolist() if abs(change) > 100]
    assert changes == [2_000_000, -4_000_000, 1_000_000]


LEAK = """
import sys, torch
def main():
    model, kept = torch.nn.Linear(100, 100), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(12):
        output = model(torch.ones(500, 100))
        kept.append(output.detach().clone() if sys.argv[1] == "leaks" else output.sum().item())
        output.sum().backward(), optimizer.step(), optimizer.zero_grad()
    if sys.argv[2:]: torch.empty(1 << 50)
main()
"""


@pytest.mark.parametrize("flags", [[], ["--keep-last", "6"], ["--steps", "3:9"]])
def test_a_leak_has_its_line_and_the_steps_that_are_left(tmp_path, flags):
    kprof("run", "--memory", *flags, "-o", "a.pftrace", script(tmp_path, LEAK), "leaks", cwd=tmp_path)
    report = kp.explain(tmp_path / "a.pftrace").to_dict()
    (found,), (row,) = [one for one in report["findings"] if one["id"] == "memory-growth"], report["memory"]
    assert found["line"] == "job.py(8): main" and report["verdict"].startswith("Memory on CPU grows by 200 kB a step")
    assert row["steps_until_full"] == pytest.approx(row["usable_bytes"] / 200_000, rel=0.01)
    assert row["roles"]["parameters"] == 40_400


def test_a_death_says_what_was_asked_for_and_what_held_the_rest(tmp_path):
    kprof("run", "--memory", "-o", "a.pftrace", script(tmp_path, LEAK), "keeps", "dies", cwd=tmp_path, status=1)
    report = kp.explain(tmp_path / "a.pftrace").to_dict()
    assert [one["id"] for one in report["findings"] if one["kind"] in ("died", "memory")] == ["died"]
    assert "tensors held 240 kB: parameters 40.4 kB" in report["findings"][0]["evidence"]
    assert (report["out_of_memory"][0]["asked_bytes"], report["out_of_memory"][0]["line"]) == (
        4 << 50,
        "job.py(10): main",
    )


def test_a_killed_flight_recorder_has_its_memory(tmp_path):
    source = LEAK.replace("torch.empty(1 << 50)", "__import__('os').kill(__import__('os').getpid(), 9)")
    kprof(
        "run",
        "--memory",
        "--keep-last",
        5,
        "-o",
        "a.pftrace",
        script(tmp_path, source),
        "leaks",
        "dies",
        cwd=tmp_path,
        status=-9,
    )
    kprof("recover", "a.pftrace", cwd=tmp_path)
    (row,) = kp.summarize(tmp_path / "a.pftrace").to_dict()["memory"]
    assert (row["roles"]["parameters"], row["growth_bytes_per_step"]) == (40_400, 200_000) and row[
        "peak_bytes"
    ] > 2_400_000


def test_recording_changes_no_result_and_survives_workers_and_compiling(tmp_path):
    source = """
        import copy, sys, torch, kprof_trace as kp
        from torch._dynamo.utils import counters
        def train(is_recorded):
            torch.manual_seed(0), torch._dynamo.reset(), counters.clear()
            model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Conv1d(1, 1, 3))
            fast, optimizer = torch.compile(model, backend="aot_eager"), torch.optim.Adam(model.parameters())
            with kp.record("a.pftrace", memory=True, steps=(2, 4), enabled=is_recorded):
                for batch in torch.utils.data.DataLoader(torch.randn(6, 1, 8), num_workers=1):
                    fast(batch).sum().backward(), optimizer.step(), copy.deepcopy(model).double(), kp.step()
                    batch.clone().resize_(100).share_memory_()
            return [one.tolist() for one in model.parameters()], counters["stats"]["unique_graphs"]
        assert train(False) == train(True)
    """
    python(tmp_path, source)
    assert not reasons(kp.load(tmp_path / "a.pftrace")).keys() & {"source_failed", "torch_feature_missing"}


def test_without_a_compiler_kineto_records_the_allocations(tmp_path):
    bare = {"CXX": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    kprof("run", "--memory", "-o", "a.pftrace", script(tmp_path, LEAK), "leaks", cwd=tmp_path, env=bare)
    (row,) = kp.summarize(tmp_path / "a.pftrace").to_dict()["memory"]
    assert "no_memory_recorder" in reasons(kp.load(tmp_path / "a.pftrace"))
    assert (row["roles_inferred"], row["roles"]["parameters"], row["growth_bytes_per_step"]) == (True, 40_400, 200_000)
