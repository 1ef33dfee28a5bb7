"""Real pipelines, DDP and FSDP on gloo. One launch records several jobs, since starting torch takes longest."""

import sys
from collections import Counter

import pytest

import kprof_trace as kp
from tests.support import Seen, run, script

JOBS = """
    import contextlib, sys
    import torch, torch.distributed as dist
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
    import kprof_trace as kp

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()

    def mlp(width, layers):
        return nn.Sequential(*[nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(layers)])

    def pipeline(schedule, microbatches):
        model, x = mlp(256, 4), torch.randn(1536, 256)
        stage = PipelineStage(model, rank, world, torch.device("cpu"))
        steps = schedule(stage, microbatches, loss_fn=nn.functional.mse_loss)
        return model, lambda: steps.step(*[x] * (rank == 0), target=x if rank == world - 1 else None)

    def ddp(skips):
        model = nn.parallel.DistributedDataParallel(mlp(768, 4), bucket_cap_mb=2)

        def work():
            for last in (False, False, True):
                with model.no_sync() if skips and not last else contextlib.nullcontext():
                    model(torch.ones(4, 768)).sum().backward()

        return model, work

    def fsdp(reshards, microbatches):
        model, mesh = mlp(768, 4), init_device_mesh("cpu", (world,))
        for layer in model:
            fully_shard(layer, mesh=mesh, reshard_after_forward=reshards)
        fully_shard(model, mesh=mesh)
        return model, lambda: [model(torch.ones(4, 768)).sum().backward() for _ in range(microbatches)]

    jobs = {
        "gpipe": lambda: pipeline(ScheduleGPipe, 2),
        "1f1b": lambda: pipeline(Schedule1F1B, 4),
        "ddp": lambda: ddp(False),
        "no_sync": lambda: ddp(True),
        "fsdp": lambda: fsdp(True, 1),
        "kept": lambda: fsdp(False, 3),
    }
    for name in sys.argv[1:]:
        model, work = jobs[name]()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        for _ in range(2):
            work(), optimizer.step(), optimizer.zero_grad()
        with kp.record(f"{name}.pftrace", all_ranks=True):
            for _ in range(5):
                work(), optimizer.step(), optimizer.zero_grad()
                kp.step()
    dist.destroy_process_group()
"""


def recorded(folder, ranks, *names):
    launcher = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    run(*launcher, f"--nproc-per-node={ranks}", script(folder, JOBS), *names, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def of_three(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("three"), 3, "gpipe", "1f1b")


@pytest.fixture(scope="module")
def of_two(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("two"), 2, "ddp", "no_sync", "fsdp", "kept")


def findings(path):
    return {found["id"]: found for found in kp.explain(path).to_dict()["findings"]}


@pytest.mark.parametrize(("name", "microbatches"), [("gpipe", 2), ("1f1b", 4)])
def test_every_send_of_a_pipeline_is_matched(of_three, name, microbatches):
    seen = Seen(of_three / f"{name}.pftrace")
    ends = {}
    for one in seen.slices:
        if one.name in ("gloo:send", "gloo:recv"):
            assert one.row[-1].endswith(" · sends and receives")
            ends.setdefault(one.args.get("collective"), {})[one.name] = int(one.row[1].split()[1])
    routes = Counter((pair.get("gloo:send"), pair.get("gloo:recv")) for pair in ends.values())
    assert routes == dict.fromkeys([(0, 1), (1, 2), (2, 1), (1, 0)], 5 * microbatches) and None not in ends
    assert {"forward", "backward", "waiting for ranks"} <= {one.name for one in seen.overview}


def test_the_bubble_of_a_real_pipeline(of_three):
    found = findings(of_three / "gpipe.pftrace")
    assert "3 stages and runs 2 microbatches a step" in found["pipeline-bubble"]["evidence"]
    assert "imbalance" not in found and "DistributedDataParallel" not in str(found)


def test_only_the_job_without_no_sync_is_told_to_use_it(of_two):
    found = findings(of_two / "ddp.pftrace")["gradient-sync"]
    assert "3 microbatches" in found["evidence"] and "no_sync()" in found["code"]
    found = findings(of_two / "no_sync.pftrace")
    assert "gradient-sync" not in found and not any(word in str(found) for word in ("no_sync", "bucket", "Overlap"))


def test_fsdp_gathers_twice_or_reduces_for_every_microbatch(of_two):
    found = findings(of_two / "fsdp.pftrace")
    assert "gradient-sync" not in found and "repeats 4 all-gathers" in found["regather"]["evidence"]
    assert f"about {4 * 4 * 768 * 769 / 1e6:.3g} MB" in found["regather"]["advice"]
    found = findings(of_two / "kept.pftrace")
    assert "regather" not in found and "set_requires_gradient_sync" in found["gradient-sync"]["code"]


def test_summary_and_explain_give_one_figure_for_communication(of_two):
    trace = kp.load(of_two / "fsdp.pftrace")
    devices, report = kp.summarize(trace).to_dict()["devices"], kp.explain(trace).to_dict()
    alone = sum(one["comm_ns"] - one["overlap_ns"] for one in devices) / sum(one["span_ns"] for one in devices)
    has_warm_up = any(row["name"].startswith("warm-up") for row in report["path"])
    assert has_warm_up or report["communication"]["share"] == pytest.approx(alone)
    # FSDP waits inside autograd's nodes, and that is no time in Python.
    on_path = next(row["share"] for row in report["kinds"] if row["kind"] == "communication")
    assert on_path > 0.6 * (report["communication"]["share"] - report["communication"]["waiting"])
