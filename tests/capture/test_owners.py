"""Modules, lines, leaks and recompiles that are planted in real jobs."""

import inspect
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import kprof_trace as kp
from tests.support import Seen, needs_a_quiet_moment, python


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(64, width), nn.Linear(width, 64)

    def forward(self, x):
        return x + self.down(self.up(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block(4096 if n == 2 else 16) for n in range(4))

    def forward(self, x):
        x = checkpoint(self.layers[0], x, use_reentrant=False)
        x = self.layers[1](x)
        x = self.layers[2](x)
        return self.layers[3](x)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_owners.py({first + next(n for n, line in enumerate(lines) if text in line)}): {function.__name__}"


def groups(trace, by):
    return {row["name"]: row for row in kp.summarize(trace, by=by).to_dict()["groups"]}


@needs_a_quiet_moment
def test_a_fat_layer_leads_by_module(tmp_path):
    model, plain = Net(), vars(nn.Module)["_call_impl"]
    with kp.record(tmp_path / "a.pftrace", modules=True, flush_every=2), kp.annotate("epoch"):
        for _ in range(3):
            model.forward(torch.randn(256, 64, requires_grad=True)).sum().backward()
            kp.step()
    assert vars(nn.Module)["_call_impl"] is plain
    found = groups(tmp_path / "a.pftrace", "module")
    assert list(found)[1:3] == ["layers", "layers.2"]
    fat = found["layers.2.up"]
    assert (fat["calls"], fat["flops"]) == (3, 3 * 3 * 2 * 256 * 64 * 4096) and 0 < fat["backward_ns"] < fat["total_ns"]
    assert found["layers.0.up"]["flops"] == 3 * 4 * 2 * 256 * 64 * 16  # it is computed again
    assert list(groups(tmp_path / "a.pftrace", "range")) == ["epoch"]
    assert {one.parent for one in Seen(tmp_path / "a.pftrace").named("layers.2.up")} == {"layers.2"}


def test_a_fat_line_leads_and_a_leak_is_measured_and_named():
    weight, kept = torch.randn(512, 512, requires_grad=True), []

    def train():
        x = torch.ones(512, 512)
        y = x @ weight
        kept.append(y.detach()[:64].clone())
        y.sum().backward()

    with kp.record(stacks=True, memory=True) as recording:
        for _ in range(5):
            train()
            kp.step()
    assert sys.gettrace() is None
    found = kp.summarize(recording.trace, by="line").to_dict()
    first = found["groups"][0]
    assert first["name"].endswith(line_of(train, "@")) and first["flops"] == 5 * 2 * 2 * 512**3
    assert found["memory"][0]["growth_bytes_per_step"] == 64 * 512 * 4
    (leak,) = (row for row in found["memory_owners"] if row["growth_bytes_per_step"])
    assert leak["name"].endswith(line_of(train, "kept")) and leak["operator"] == "aten::clone"


def test_a_debuggers_hook_is_left_alone():
    def hook(*_):
        return None

    sys.settrace(hook)
    try:
        with kp.record(stacks=True) as recording:
            torch.ones(9, 9).sum()
        assert sys.gettrace() is hook
    finally:
        sys.settrace(None)
    assert any("test_owners.py" in name for name in groups(recording.trace, "line"))


def test_models_of_one_class_are_kept_apart():
    class Twin(nn.Sequential):
        pass

    first, second = Twin(nn.Linear(8, 8)), Twin(nn.Linear(8, 16))
    with kp.record(modules=True) as recording:
        nn.ReLU()(second(first(torch.ones(4, 8))))
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            first(torch.ones(3))
    found = groups(recording.trace, "module")
    assert {"Twin / 0", "Twin (2) / 0", "ReLU"} <= set(found)


def test_estimates_of_real_calls():
    table, rows, q = torch.ones(1000, 16), torch.arange(5), torch.ones(1, 2, 32, 8)
    with kp.record() as recording:
        table[rows], nn.functional.embedding(rows, table), torch.cat([table, table])
        nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    found = groups(recording.trace, "operator")
    assert [found[f"aten::{name}"]["bytes"] for name in ("index", "index_select", "cat")] == [640, 680, 256_000]
    assert found["aten::_scaled_dot_product_flash_attention_for_cpu"]["useful_flops"] == 2 * 2 * (32 * 33 // 2) * 16


def test_naming_modules_causes_no_graph_break_and_no_recompile(tmp_path):
    source = """
        import contextlib, sys, torch, kprof_trace as kp
        from torch import nn

        class Broken(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = nn.Linear(4, 4)
            def __call__(self, x):
                return super().__call__(x)
            def forward(self, x):
                print(end="")
                return self.inner(x)

        def build():
            hooked = nn.Linear(4, 4)
            hooked.register_forward_hook(lambda module, inputs, output: output + 1)
            in_place = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
            in_place.compile(backend=backend)
            return [in_place, *(torch.compile(m, backend=backend) for m in (nn.Sequential(hooked, Broken()), Broken()))]

        def backend(graph, inputs):
            print([node.op for node in graph.graph.nodes])
            return graph.forward

        def run(models):
            torch.manual_seed(0)
            print([model(torch.ones(4)).tolist() for model in models])

        torch.manual_seed(0)
        early = build()
        run(early)
        with kp.record("a.pftrace", modules=True) if sys.argv[1] == "on" else contextlib.nullcontext():
            late = build()
            run(early + late)
        run(early + late)
        print(dict(torch._dynamo.utils.counters["frames"]), sum(torch._dynamo.utils.counters["graph_break"].values()))
    """
    assert python(tmp_path, source, "on").stdout == python(tmp_path, source, "off").stdout
    assert "Broken" in groups(tmp_path / "a.pftrace", "module")


def test_a_recompile_has_its_step_and_reason_and_graphs_their_function(tmp_path):
    source = """
        import torch, kprof_trace as kp

        @torch.compile
        def activate(x):
            print(end="")
            return x.sin()

        activate(torch.ones(8))
        with kp.record("a.pftrace"):
            for step in range(4):
                activate(torch.ones(8, dtype=torch.float64 if step >= 2 else torch.float32))
                kp.step()
    """
    python(tmp_path, source)
    found = kp.summarize(tmp_path / "a.pftrace").to_dict()
    assert {(row["step"], row["is_recompile"]) for row in found["compilations"]} == {(2, True)}
    assert all(
        "dtype mismatch" in row["reason"] and row["function"].startswith("activate") for row in found["compilations"]
    )
    assert {row["name"] for row in found["graphs"]} == {"activate from line 6", "activate from line 6 (recompile 1)"}
    assert [(row["place"], "print" in row["reason"]) for row in found["graph_breaks"]] == [
        ("job.py(6): activate", True)
    ]


@pytest.mark.parametrize("engine", ["kineto", "native"])
@pytest.mark.parametrize("layers", [1, 2])
def test_the_product_that_checkpointing_breaks_off_has_no_flops(engine, layers):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(layers)))
    with kp.record(engine=engine) as recording:
        checkpoint(model, torch.ones(128, 256, requires_grad=True), use_reentrant=False).sum().backward()
    products = 3 * layers + layers - 1
    assert groups(recording.trace, "operator")["aten::mm"]["flops"] == products * 2 * 128 * 256 * 256


def test_memory_that_torch_will_not_record_is_noted():
    with kp.record(memory=True, threads=True) as recording:
        torch.ones(9).sum()
    assert kp.summarize(recording.trace).to_dict()["memory"] or "allocations" in recording.trace.notes[0].message


def test_a_compiled_model_is_one_module_and_giving_up_is_said(tmp_path):
    source = """
        import torch, kprof_trace as kp

        class Tiny(torch.nn.Module):
            def forward(self, x):
                return x.sin()

        torch._dynamo.config.recompile_limit = 1
        model = torch.compile(Tiny(), backend="eager")
        with kp.record("a.pftrace", modules=True):
            model(torch.ones(8)), model(torch.ones(8).double())
    """
    python(tmp_path, source)
    assert set(groups(tmp_path / "a.pftrace", "module")) - {"(no module)"} == {"Tiny"}
    found = kp.summarize(tmp_path / "a.pftrace").to_dict()["compilations"]
    assert [row["hit_limit"] for row in found] == [False, True]
