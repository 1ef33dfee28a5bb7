"""`kprof run` and `kprof doctor`, on scripts that start the GPU themselves."""

import json
import shutil
import sys
from collections import Counter

import pytest

import kprof_trace as kp
from kprof_trace.capture.collectors.torch.native import cache
from tests.gpu.jobs import (
    BATCH_BYTES,
    CONVNET,
    MATRIX,
    PRELUDE,
    assert_joined_in_perfetto,
    operators,
    recorded,
    serious_notes,
)
from tests.support import kprof, reasons, rows, run, script

pytestmark = pytest.mark.gpu
FIRST_CONVOLUTION_FLOPS = 2 * 32 * 64 * 32 * 32 * 3 * 3 * 3


def run_convnet(folder, flags, *arguments):
    said = kprof("run", *flags.split(), script(folder, CONVNET), *arguments, cwd=folder).stderr
    assert said.startswith("kprof_trace: wrote job.pftrace") and said.count("\n") == 1, said
    return kp.load(folder / "job.pftrace")


def forward_flops(trace):
    """An operator's kernels share its FLOPs, so add them up for each step."""
    flops = Counter()
    for row in rows(trace.table("kernels")):
        if row["operator"] in ("aten::conv2d", "aten::convolution") and row["flops"] and row["step"] is not None:
            flops[row["step"]] += row["flops"]
    return flops


@pytest.mark.parametrize("flags", ["", "--engine kineto", "--engine native --flush-every 4", "--memory"])
def test_a_kill_during_the_last_save_loses_no_kernel(tmp_path, flags):
    killer = """
import os
from kprof_trace.capture.session.saving import Save
Save._write = lambda _: os.kill(os.getpid(), 9)
"""
    whole = run_convnet(tmp_path, flags)
    kprof("run", *flags.split(), script(tmp_path, CONVNET + killer), cwd=tmp_path, status=-9)
    kprof("recover", "job.pftrace", cwd=tmp_path)
    trace = kp.load(tmp_path / "job.pftrace")
    assert serious_notes(trace) == ["job_died"]
    assert (operators(trace), forward_flops(trace)) == (operators(whole), forward_flops(whole))
    assert_joined_in_perfetto(tmp_path / "job.pftrace")


def test_spawned_ranks_have_their_kernels(tmp_path):
    source = """
def work(rank): torch.empty(9, device="cuda").sin(), kp.step()
if __name__ == "__main__": torch.multiprocessing.spawn(work, nprocs=2)
"""
    kprof("run", script(tmp_path, PRELUDE + source), cwd=tmp_path)
    trace = kp.load(tmp_path / "job.pftrace")
    assert (operators(trace), trace.table("kernels")["rank"].tolist()) == (["aten::sin"] * 2, [0, 1])


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("", range(6)),
        ("--steps 0:3", range(3)),
        ("--steps 1:3", range(1, 3)),
        ("--steps 2:4", range(2, 4)),
        ("--flush-every 2", range(6)),
        ("--duration 600", range(6)),
        ("--threads", range(6)),
        ("--engine native", range(6)),
        ("--engine kineto", range(6)),
        ("--engine kineto --flush-every 2", range(6)),
        ("--engine kineto --steps 1:3 --threads", range(1, 3)),
        ("--stacks --modules --steps 1:3", range(1, 3)),
        ("--ops --memory --steps 1:3", range(1, 3)),
        ("--children", range(6)),
    ],
)
def test_an_unmodified_convnet(tmp_path, flags, steps):
    trace = run_convnet(tmp_path, flags)
    assert serious_notes(trace) == [] and set(trace.table("kernels")["device"]) == {"GPU 0"}
    assert None not in operators(trace)
    second = 2 * 32 * 64 * 14 * 14 * 64 * 3 * 3
    assert forward_flops(trace) == dict.fromkeys(steps, FIRST_CONVOLUTION_FLOPS + second)
    uploads = [row["step"] for row in rows(trace.table("copies")) if row["bytes"] == BATCH_BYTES]
    assert uploads == list(steps)
    assert_joined_in_perfetto(tmp_path / "job.pftrace")
    if "--stacks" in flags:
        assert "python" in trace.table("events")["kind"]
    if "--modules" in flags:
        groups = kp.summarize(trace, by="module").to_dict()["groups"]
        assert {"0", "4", "7"} <= {row["name"].rpartition(".")[2] for row in groups}
    if "--memory" in flags:
        assert "GPU 0" in [row["device"] for row in kp.summarize(trace).to_dict()["memory"]]


@pytest.mark.parametrize("error_ns", [-60_000, -5_000, 20_000])
def test_kernels_keep_their_operators_if_kinetos_clock_and_ours_differ(tmp_path, error_ns):
    skew = "from kprof_trace.capture.host_clock import UnixMapping as Clock\n"
    skew += f"Clock.__call__ = lambda *times, right=Clock.__call__: right(*times) + {error_ns}\n"
    wanted = operators(run_convnet(tmp_path, "--steps 1:6"))
    kprof("run", "--steps", "1:6", script(tmp_path, skew + CONVNET), cwd=tmp_path)
    assert operators(kp.load(tmp_path / "job.pftrace")) == wanted
    assert_joined_in_perfetto(tmp_path / "job.pftrace")


def test_a_window_in_the_middle_of_training(tmp_path):
    trace = run_convnet(tmp_path, "--delay 10 --duration 1", 10)
    assert serious_notes(trace) == [] and len(forward_flops(trace)) > 1 and None not in operators(trace)


@pytest.mark.parametrize("engine", ["auto", "native"])
def test_a_timed_window_ends_whole_while_the_job_keeps_the_queue_full(tmp_path, engine):
    source = MATRIX + "x = x.repeat(2, 2)\nwhile not os.path.exists('job.pftrace'): x @ x"
    kprof("run", "--delay", "8", "--duration", "1.5", "--engine", engine, script(tmp_path, source), cwd=tmp_path)
    trace = kp.load(tmp_path / "job.pftrace")
    launches = [name for name in trace.table("events")["name"] if "LaunchKernel" in name]
    assert serious_notes(trace) == [] and set(operators(trace)) == {"aten::mm"}
    assert len(operators(trace)) == len(launches) > 100


@pytest.mark.standin
@pytest.mark.parametrize("flags", [[], ["--memory"], ["--stacks"]])
def test_the_script_can_still_choose_its_gpu(tmp_path, flags):
    source = """
os.environ["CUDA_VISIBLE_DEVICES"] = "1"
torch.nn.Linear(4, 4)(torch.ones(4)).cuda().sin()
print(torch.cuda.get_device_properties(0).pci_bus_id, torch.cuda.device_count())
"""
    path = script(tmp_path, PRELUDE + source)
    assert kprof("run", *flags, path, cwd=tmp_path).stdout == run(sys.executable, path).stdout == "8 1\n"
    trace = kp.load(tmp_path / "job.pftrace")
    assert operators(trace) == ["aten::sin"] and "aten::linear" in trace.table("operators")["name"]


def test_the_user_hears_if_kineto_started_too_early_or_never(tmp_path):
    path = script(tmp_path, PRELUDE + "os.environ['CUDA_VISIBLE_DEVICES'] = '0'\ntorch.ones(2).cuda()")
    assert "CUDA_VISIBLE_DEVICES" in kprof("run", "--engine", "kineto", path, cwd=tmp_path).stderr
    assert "driver_started_early" in reasons(kp.load(tmp_path / "job.pftrace"))
    kprof("run", "--stacks", script(tmp_path, PRELUDE + "torch.ones(2).sin()"), cwd=tmp_path)
    trace = kp.load(tmp_path / "job.pftrace")
    assert serious_notes(trace) == ["kineto_never_started"] and "aten::sin" in trace.table("operators")["name"]


@pytest.mark.parametrize("flags", ["--stacks", "--stacks --duration 600", "--memory"])
def test_operators_are_kept_when_another_thread_starts_cuda_and_so_kineto(tmp_path, flags):
    source = (
        "thread = threading.Thread(target=torch.cuda.init)\nthread.start(), thread.join()\ntorch.ones(2).cuda().sin()"
    )
    kprof("run", *flags.split(), script(tmp_path, PRELUDE + source), cwd=tmp_path)
    trace = kp.load(tmp_path / "job.pftrace")
    assert operators(trace) == ["aten::sin"] and not serious_notes(trace)
    assert ("python" in trace.table("events")["kind"]) == ("--stacks" in flags)


def test_a_captured_optimizer_step_is_noted(tmp_path):
    source = """
x.requires_grad_().grad = torch.ones_like(x)
optimizer = torch.optim.Adam([x], capturable=True)
optimizer.step()
with torch.cuda.graph(torch.cuda.CUDAGraph()): optimizer.step()
"""
    assert "replays end no steps" in kprof("run", script(tmp_path, MATRIX + source), cwd=tmp_path).stderr
    assert serious_notes(kp.load(tmp_path / "job.pftrace")) == ["step_in_graph"]


def test_replays_can_end_steps(tmp_path):
    source = "with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): x.sin().cos()\nfor _ in range(5): graph.replay()"
    flags = ["--step-on", "CUDAGraph.replay", "--steps", "1:4"]
    kprof("run", *flags, script(tmp_path, MATRIX + source), cwd=tmp_path)
    assert list(kp.load(tmp_path / "job.pftrace").table("graphs")["step"]) == [1, 2, 3]


def test_the_doctor_finds_nothing_wrong_and_auto_then_uses_our_collector(tmp_path):
    """It has a cache of its own, or else later tests would use our collector too."""
    shutil.copytree(next(cache.folders()), tmp_path / "kprof_trace", ignore=shutil.ignore_patterns("engines-*"))
    env = {"XDG_CACHE_HOME": str(tmp_path)}

    def engine_of_auto():
        trace = recorded(tmp_path, MATRIX, "with kp.record('run.pftrace'): x.sin()", env=env)
        return trace.table("devices")["properties"][0]["recorded by"]

    assert engine_of_auto() == "Kineto"
    checks = json.loads(kprof("doctor", "--json", env=env).stdout)["checks"]
    passed = {(check["job"], check["name"]): check["result"] for check in checks if check["status"] == "ok"}
    assert passed.keys() >= {
        ("torch cuda:0", name) for name in ("kernels", "copies", "arrows", "graph replay", "clocks")
    }
    assert passed.keys() >= {("kprof run on cuda", name) for name in ("kernels", "operators", "the job's own profiler")}
    assert "our engine adds" in passed["both engines", "cost"] and ("both engines", "agreement") in passed
    assert engine_of_auto() == "kprof_trace"
