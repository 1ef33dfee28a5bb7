"""Each fix for a GPU takes effect, as the job's trace shows, and so does its code when pasted."""

import pytest

import kprof_trace as kp
from tests.support import kprof, rows, script
from tests.tuning.trials import code_of, pasted, said, tried

pytestmark = pytest.mark.gpu
JOB = """
import os
os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
import torch
from torch import nn
model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Flatten(), nn.Linear(16 * 30 * 30, 256), nn.GELU()).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for batch in torch.utils.data.DataLoader(torch.ones(32 * 8, 3, 32, 32), 32):
    out = model(batch.to("cuda"))
    out.sum().backward()
    torch.cuda.empty_cache()
    flags = torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32, model[0].weight.is_contiguous()
    print("state", batch.is_pinned(), out.dtype, optimizer.defaults["fused"], *flags, flush=True)
    optimizer.step()
    optimizer.zero_grad()
"""
# torch aborts if Python shuts down before autograd's thread has had the GIL to free the last backward pass.
LINGER = "import time; time.sleep(0.5)\n"
EAGER = ["async-launch", "no-empty-cache", "pin-memory", "fused-optimizer", "channels-last", "cudnn-benchmark", "tf32"]


def recorded(folder, source, *flags):
    kprof("run", "--steps", "5:8", "-o", "run.pftrace", *flags, script(folder, source), cwd=folder)
    trace = kp.load(folder / "run.pftrace")
    return " ".join({row["name"] for row in rows(trace.table("events"))})


def test_the_fixes_show_in_the_trace(tmp_path):
    signs = ["Pageable", "cudaFree", "cudaStreamSynchronize", "_foreach_sqrt"]
    for flags, is_slow in (((), True), (("--fix", ",".join(EAGER)), False)):
        names = recorded(tmp_path, JOB, *flags)
        assert [sign in names for sign in signs] == [is_slow] * len(signs)
        assert ("_fused_adamw_" in names, "Pinned" in names) == (not is_slow, not is_slow)


def test_their_code_does_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trial = tried(tmp_path, JOB + LINGER, dict.fromkeys([*EAGER, "autocast"]))
    code = code_of(trial)
    assert code["async-launch"] == 'os.environ["CUDA_LAUNCH_BLOCKING"] = "0"' and code["no-empty-cache"] == "pass"
    assert 'batch.to("cuda", non_blocking=True)' in code["pin-memory"] and trial.peak_memory > 4 * 256 * 14400
    assert said(trial.printed) == said(pasted(tmp_path, trial)) == "state True torch.bfloat16 True True True False"


def test_cuda_graphs_replay_the_compiled_model(tmp_path, monkeypatch):
    source = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).cuda()
optimizer, x = torch.optim.SGD(model.parameters()), torch.ones(64, 64, device="cuda")
for _ in range(8):
    model(x).sum().backward(), optimizer.step(), optimizer.zero_grad()
"""
    monkeypatch.chdir(tmp_path)
    applied = recorded(tmp_path, source, "--fix", "cuda-graphs")
    pasted(tmp_path, tried(tmp_path, source + LINGER, {"cuda-graphs": None}))
    for names in (applied, recorded(tmp_path, (tmp_path / "job.py").read_text())):
        assert "cudaGraphLaunch" in names and "triton_" in names


def test_launches_no_longer_wait(tmp_path):
    source = """
import time, torch
torch.cuda._sleep(1), torch.cuda.synchronize()
torch.cuda._sleep(1_000_000_000)
print(torch.cuda.current_stream().query())
"""
    for flags, is_done in (((), "True"), (("--fix", "async-launch"), "False")):
        done = kprof("run", *flags, script(tmp_path, source), cwd=tmp_path, env={"CUDA_LAUNCH_BLOCKING": "1"})
        assert done.stdout.strip() == is_done
