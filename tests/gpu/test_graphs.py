"""The work that a CUDA graph replays has the owners that it has when it runs eagerly."""

import pytest

import kprof_trace as kp
from tests.gpu.jobs import MATRIX, PRELUDE, job, recorded, serious_notes
from tests.support import kprof, rows, script

pytestmark = pytest.mark.gpu

MODELS = """
from torch import nn
import torch.nn.functional as F
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(256), nn.Linear(256, 768), nn.Linear(256, 256, bias=False)
    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).view(4, 16, 3, 4, 64).permute(2, 0, 3, 1, 4)
        with kp.annotate("attend"):
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.out(y.transpose(1, 2).reshape(4, 16, 256)).clone()
class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.side = nn.Linear(256, 4096), nn.Linear(256, 64), torch.cuda.Stream()
    def forward(self, x):
        self.side.wait_stream(torch.cuda.current_stream())
        left = self.left(x).relu()
        with torch.cuda.stream(self.side):
            right = self.right(x).relu()
        torch.cuda.current_stream().wait_stream(self.side)
        return left.sum() + right.sum()
x = torch.ones(4, 16, 256, device="cuda", dtype=torch.bfloat16)
def made(model):
    return model.to("cuda", torch.bfloat16)
"""
WORK = {
    "decoder": "model = made(nn.Sequential(Block(), Block())); work = torch.no_grad()(lambda: model(x))",
    "two streams": "model = made(Forked()); work = torch.no_grad()(lambda: model(x))",
    "training": """
model = made(nn.Sequential(Block(), nn.Linear(256, 8)))
optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
def work():
    optimizer.zero_grad()
    model(x).float().sum().backward()
    optimizer.step()
""",
}
# Step 1 is eager, and step 2 a replay.
BOTH = """
def capture():
    with torch.cuda.graph(graph): work()
def warm_up():
    with torch.cuda.stream(torch.cuda.Stream()): work()
    torch.cuda.synchronize()
graph = torch.cuda.CUDAGraph()
with kp.record("run.pftrace", modules=True, {options}):
    warm_up(), capture(), kp.step()
    work(), kp.step()
    graph.replay(), kp.step()
"""


def groups(trace, step, by):
    found = kp.summarize(trace.select(steps=[step]), by=by).to_dict()["groups"]
    return {
        tuple(row["path"]): (row["calls"], row["kernels"], row["flops"], row["bytes"], row["backward_ns"] > 0)
        for row in found
    }


@pytest.mark.parametrize(
    ("work", "options"),
    [
        ("decoder", "steps='1:3'"),
        ("decoder", "flush_every=1"),
        ("decoder", "engine='kineto'"),
        ("two streams", "steps='1:3'"),
        ("training", "steps='1:3'"),
    ],
)
def test_a_replay_has_the_owners_and_costs_of_the_eager_run(tmp_path, work, options):
    trace = recorded(tmp_path, PRELUDE + MODELS, WORK[work] + BOTH.format(options=options))
    assert [row["step"] for row in rows(trace.table("graphs"))] == [2] and serious_notes(trace) == []
    for by in ("operator", "shape", "module", "range", "category"):
        assert groups(trace, 2, by) == groups(trace, 1, by)
    assert () not in groups(trace, 2, "operator")
    flops = {
        row["name"]: row["flops"] for row in kp.summarize(trace.select(steps=[2]), by="operator").to_dict()["groups"]
    }
    if work != "training":
        assert flops["aten::addmm"] >= 2 * 64 * 256 * (2 * 768 if work == "decoder" else 4096 + 64)


@pytest.mark.parametrize("options", ["steps='1:3'", ""])
def test_a_replay_has_the_lines_of_its_capture(tmp_path, options):
    source = WORK["decoder"] + BOTH.format(options=f"stacks=True, {options}")
    trace = recorded(tmp_path, PRELUDE + MODELS, source)
    assert groups(trace, 2, "line") == groups(trace, 1, "line") and len(groups(trace, 2, "line")) == 3


def test_kprof_run_sees_the_graphs_that_torch_compile_captures_before_the_window(tmp_path):
    source = """
model = torch.compile(made(nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))), mode="reduce-overhead")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(7):
    optimizer.zero_grad(), model(x).sum().backward(), optimizer.step()
"""
    kprof("run", "--steps", "4:6", script(tmp_path, PRELUDE + MODELS + source), cwd=tmp_path, timeout=600)
    trace = kp.load(tmp_path / "job.pftrace")
    report = kp.summarize(trace, by="operator").to_dict()
    assert len(trace.table("graphs")["name"]) == 4 and serious_notes(trace) == []
    assert report["grouping"]["unowned_ns"] == 0
    # Each step has two products forward, and three backward: the input needs no gradient.
    products = sum(row["flops"] for row in report["groups"] if row["name"] in ("aten::mm", "aten::addmm"))
    assert products == pytest.approx(2 * 5 * 2 * 64 * 256 * 512, rel=0.01)
    assert any(row["name"].startswith("triton_") and row["backward_ns"] for row in report["groups"])


def test_graphs_of_the_same_kernels_are_told_apart_in_a_later_recording(tmp_path):
    source = """
        graphs = {rows: torch.cuda.CUDAGraph() for rows in (8, 16, 32)}
        with torch.cuda.graph(unseen := torch.cuda.CUDAGraph()): x[:4] @ x
        with kp.record("first.pftrace"):
            for rows, graph in graphs.items():
                with torch.cuda.graph(graph): x[:rows] @ x
        with kp.record("run.pftrace"):
            graphs[32].replay(), unseen.replay()
            (thread := threading.Thread(target=graphs[8].replay)).start(), thread.join()
        print(vars(torch.cuda.CUDAGraph)["replay"].__class__.__name__, torch.autograd.profiler._is_profiler_enabled)
    """
    assert job(tmp_path, MATRIX, source).stdout == "function False\n"
    kernels = rows(kp.load(tmp_path / "run.pftrace").table("kernels"))
    assert [row["flops"] for row in kernels] == [2 * 32 * 1024**2, None, 2 * 8 * 1024**2]


@pytest.mark.parametrize("engine", ["auto", "kineto"])
def test_a_graph_from_before_the_recording_takes_no_other_graphs_capture(tmp_path, engine):
    source = f"""
        old, *new = (torch.cuda.CUDAGraph() for _ in range(3))
        with torch.cuda.graph(old): x[:128] @ x
        with kp.record("run.pftrace", engine="{engine}"):
            for rows, graph in zip((8, 32), new):
                with torch.cuda.graph(graph): x[:rows] @ x
            old.replay(), new[0].replay()
    """
    trace = recorded(tmp_path, MATRIX, source)
    assert [row["flops"] for row in rows(trace.table("kernels"))][-2:] == [None, 2 * 8 * 1024**2]
    assert [note.detail for note in trace.notes if note.reason == "graph_in_doubt"] == ["its capture was not recorded"]
