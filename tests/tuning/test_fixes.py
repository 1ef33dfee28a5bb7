"""Each fix takes effect with no edit, and pasting its code has the same effect."""

import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kprof_trace.tuning import edits
from kprof_trace.tuning.agent import source
from kprof_trace.tuning.fixes import FIXES
from kprof_trace.tuning.protocol import Facts
from tests.support import ROOT, kprof, script
from tests.tuning.trials import code_of, pasted, said, tried

CONVNET = """
import gc as collector, torch
from torch import nn
from torch.utils.data import DataLoader

def train(net, loader):
    options = {"foreach": True, "lr": 0.01}
    optimizer = torch.optim.AdamW(
        net.parameters(),  # é
        **options,
    )
    for epoch in range(1):
        for batch in loader:
            with torch.autograd.detect_anomaly():
                out = net(batch)
                out.float().sum().backward()
                print("state", optimizer.defaults["fused"], loader.num_workers, torch.is_anomaly_enabled(), out.dtype,
                      torch.get_num_threads(), net[0].weight.is_contiguous(),
                      collector.get_freeze_count() > 1000, flush=True)
            optimizer.step()

torch.set_num_threads(1)
train(nn.Sequential(nn.Conv2d(3, 4, 3)), DataLoader(torch.ones(8, 3, 8, 8), 2))
"""
ON_CPU = {"loader-workers": 2, "threads": 3} | dict.fromkeys(
    ["fused-optimizer", "anomaly-off", "gc-freeze", "channels-last", "autocast", "malloc"]
)
FIXED = "state True 2 False torch.bfloat16 3 False True"


@pytest.fixture(autouse=True)
def _in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_fixes_of_a_cpu_job_and_their_code(tmp_path):
    trial = tried(tmp_path, CONVNET, ON_CPU)
    assert said(trial.printed) == said(pasted(tmp_path, trial)) == FIXED
    assert trial.edits.keys() == ON_CPU.keys() and [len(step) for step in trial.values] == [1, 1]


def test_kprof_run_applies_them_and_says_which_did_nothing(tmp_path):
    names = ",".join(f"{name}={number}" if number else name for name, number in ON_CPU.items())
    done = kprof("run", "--fix", names, "--fix", "SDPA", script(tmp_path, CONVNET), cwd=tmp_path)
    assert said(done.stdout) == FIXED and done.stderr.count("had no effect") == 1 and "fix sdpa" in done.stderr


def test_under_trainer_the_code_goes_into_its_arguments(tmp_path):
    job = """
import torch, transformers as hf
class State(hf.TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, optimizer, train_dataloader, **__):
        print("state", optimizer.defaults["fused"], train_dataloader.num_workers,
              model.config._attn_implementation, flush=True)
gpt = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, attn_implementation="eager"))
arguments = hf.TrainingArguments("out", max_steps=3, optim="adamw_torch", report_to="none", save_steps=1)
hf.Trainer(gpt, arguments, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}] * 32, callbacks=[State()]).train()
"""
    trial = tried(tmp_path, job, {"fused-optimizer": None, "loader-workers": 2, "sdpa": None})
    assert not (tmp_path / "out").exists()
    assert said(trial.printed) == said(pasted(tmp_path, trial)) == "state True 2 sdpa"


def test_under_lightning(tmp_path):
    job = """
import lightning, torch
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([torch.nn.Linear(2, 2)])
    def training_step(self, batch):
        out = self.layers[0](batch)
        print("state", self.optimizers().defaults["fused"], torch.is_anomaly_enabled(), out.dtype, flush=True)
        return out.sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
module = Module()
trainer = lightning.Trainer(max_steps=3, detect_anomaly=True, enable_progress_bar=False)
trainer.fit(module, torch.utils.data.DataLoader(torch.ones(8, 2)))
"""
    trial = tried(tmp_path, job, dict.fromkeys(["fused-optimizer", "anomaly-off", "autocast"]))
    assert not (tmp_path / "lightning_logs").exists()
    assert said(trial.printed) == said(pasted(tmp_path, trial)) == "state True False torch.bfloat16"


def test_in_inference_a_step_is_a_call_of_the_model_and_its_outputs_are_kept(tmp_path):
    job = """
import torch, types
class Net(torch.nn.Linear):
    def forward(self, x):
        return {"out": x * 0 + self.weight.sum() * 0 + torch.compiler.is_compiling()}
pipeline = types.SimpleNamespace(net=Net(4, 4))
with torch.no_grad():
    while True:
        pipeline.net(torch.ones(100, 100))
"""
    trial = tried(tmp_path, job, {"compile": None})
    assert code_of(trial) == {"compile": "pipeline.net.compile()"} and trial.facts.step_end == "model"
    assert [set(step) for step in trial.values] == [{1}, {1}] and 20 < len(trial.values[0]) <= 256


def test_workers_see_a_dataset_that_changes_between_epochs(tmp_path):
    job = """
import torch
data = [0]
loader = torch.utils.data.DataLoader(data)
for data[0] in range(3):
    print(*map(int, loader))
"""
    assert kprof("run", "--fix", "loader-workers=1", script(tmp_path, job), cwd=tmp_path).stdout == "0\n1\n2\n"


def test_two_workers_are_predicted_to_halve_the_loading():
    assert FIXES["loader-workers"].reachable_share(Facts("optimizer"), 0.9, 2) == pytest.approx(0.55)


def test_workers_would_repeat_an_iterable_dataset(tmp_path):
    job = """
import torch, kprof_trace as kp
class Stream(torch.utils.data.IterableDataset):
    __iter__ = lambda self: iter(range(9))
for _ in torch.utils.data.DataLoader(Stream()):
    kp.step()
"""
    assert tried(tmp_path, job, {"loader-workers": 2}).edits == {}


ARGUMENTS = st.lists(st.sampled_from(["1", "(2)", "*[3]", "'),é'", "dict(a=(1))"]), max_size=2)
KEYWORDS = st.lists(st.sampled_from(["a=(1)", "fused=False", "**{'b': 2}", "**{'fused': 0}"]), max_size=2, unique=True)


@given(ARGUMENTS, KEYWORDS, st.sampled_from(["", "\n  ", "  # note )\n  ", "\r\n"]), st.sampled_from(["", ","]))
def test_a_call_however_written_gets_its_keyword(tmp_path_factory, arguments, keywords, gap, comma):
    keywords = keywords[:1] if sum("fused" in one for one in keywords) > 1 else keywords
    text = f"result = f({gap}{f', {gap}'.join(arguments + keywords)}{comma * bool(arguments + keywords)}{gap})\n"
    (path := tmp_path_factory.mktemp("call") / "job.py").write_bytes(text.encode())

    def called(code):
        exec(code, names := {"f": lambda *given, **named: (given, named)})
        return names["result"]

    file, (given_, named) = source._File(str(path)), called(text)
    call = source.Call(file, next(node for node in ast.walk(file.tree) if isinstance(node, ast.Call)))
    own = sorted(call.with_keywords({"fused": True}, named), key=lambda edit: edit.start)
    assert called(edits._applied(text.encode(), own, 0, len(text.encode()))) == (given_, named | {"fused": True})


def test_a_lone_generator_gets_brackets(tmp_path):
    file = source._File(str(script(tmp_path, "f(x for x in y)")))
    own = source.Call(file, file.tree.body[0].value).with_keywords({"fused": True}, {})
    assert [one.code for one in edits.snippets(own)] == ["f((x for x in y), fused=True)"]


def test_the_manual_lists_every_fix():
    manual = (ROOT / "docs" / "tune.md").read_text()
    assert [name for name in FIXES if f"| `{name}` |" not in manual] == []
