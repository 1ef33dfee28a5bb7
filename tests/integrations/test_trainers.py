"""The callbacks, in the real trainers."""

import importlib
import sys
import time
from collections import Counter
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import kprof_trace as kp
from kprof_trace.integrations import training
from tests.support import ROOT, Seen, rows, run, script

PHASES = ("load batch", "forward", "backward", "optimizer")


class Samples(Dataset):
    def __init__(self, count, delay=0.0):
        self.count, self.delay = count, delay

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.delay)
        return {"x": torch.full((8,), index / self.count), "labels": torch.ones(1)}


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.fails_after = None

    def forward(self, x, labels):
        if self.fails_after is not None:
            self.fails_after -= 1
            assert self.fails_after >= 0, "the job's own"
        return {"loss": (self.layers(x) - labels).square().mean()}


def with_transformers(folder, make_callbacks, samples, fails_after=None, evaluates=False, **options):
    import transformers

    from kprof_trace.integrations.transformers import KprofCallback

    torch.manual_seed(0)
    model = Regression()
    model.fails_after = fails_after
    every_two = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    arguments = transformers.TrainingArguments(
        folder / "out",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=3,
        num_train_epochs=2,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **(every_two if evaluates else {"save_strategy": "no"}),
        **options,
    )
    callbacks = make_callbacks(KprofCallback)
    transformers.Trainer(model, arguments, train_dataset=samples, eval_dataset=Samples(2), callbacks=callbacks).train()
    return model


def with_lightning(
    folder, make_callbacks, samples, fails_after=None, evaluates=False, name="lightning", manual=False, **options
):
    lightning = importlib.import_module("lightning.pytorch" if name == "lightning" else name)
    callback = importlib.import_module(f"kprof_trace.integrations.{name}").KprofCallback

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.automatic_optimization = Regression(), not manual

        def training_step(self, batch, index):
            loss = self.model(**batch)["loss"]
            if manual:
                self.manual_backward(loss)
                for optimizer in self.optimizers() if index % 3 == 2 else ():
                    optimizer.step()
                    optimizer.zero_grad()
            return loss

        def validation_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            parts = self.model.layers[::2] if manual else [self]
            return [torch.optim.SGD(part.parameters(), 0.1) for part in parts]

    torch.manual_seed(0)
    task = Task()
    task.model.fails_after = fails_after
    lightning.Trainer(
        default_root_dir=folder / "out",
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=1 if manual else 3,
        callbacks=make_callbacks(callback),
        logger=False,
        enable_checkpointing=evaluates,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    ).fit(task, DataLoader(samples), DataLoader(Samples(2)) if evaluates else None)
    return task.model


both = pytest.mark.parametrize("train", [with_transformers, with_lightning])
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("trainers")]


def phases_by_step(path):
    trace = kp.load(path)
    found = {int(number): Counter() for number in trace.table("steps")["step"]}
    for row in rows(trace.table("ranges")):
        if row["step"] is not None:
            found[row["step"]][row["name"]] += 1
    return found


@both
def test_a_step_is_one_update_and_has_its_phases_and_training_is_unchanged(tmp_path, train):
    path = tmp_path / "new" / "run.pftrace"
    recorded = train(tmp_path, lambda callback: [callback(path)], Samples(7))
    plain = train(tmp_path, lambda _: [], Samples(7))
    assert all(map(torch.equal, recorded.parameters(), plain.parameters()))
    found = phases_by_step(path)
    # Seven batches in threes leave one over in each epoch.
    assert [step["forward"] for step in found.values()] == [3, 3, 1] * 2
    assert all(step["backward"] == step["forward"] and step["optimizer"] == 1 for step in found.values())
    assert all(step["load batch"] for step in found.values())

    seen = Seen(path)
    assert [one.args["global_step"] for one in seen.named("forward")] == [0, 0, 0, 1, 1, 1, 2, 3, 3, 3, 4, 4, 4, 5]
    phases = sorted((one.ts, one.ts + one.dur, one.name) for one in seen.slices if one.name in PHASES)
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(phases))
    for operator, phase in (("aten::linear", "forward"), ("AddmmBackward0", "backward")):
        inside = {name for one in seen.named(operator) for start, end, name in phases if start <= one.ts < end}
        assert inside == {phase}
    by_range = kp.summarize(path, by="range").to_dict()["groups"]
    assert sum(row["total_ns"] for row in by_range if row["path"][-1:] == ["optimizer"]) > 0


@both
def test_slow_input_is_found_and_evaluating_and_saving_are_not_taken_for_it(tmp_path, train):
    path = tmp_path / "run.pftrace"
    train(tmp_path, lambda callback: [callback(path)], Samples(6, delay=0.03), evaluates=True)
    seen = Seen(path)
    assert (len(seen.named("forward")), len(seen.named("evaluate")), len(seen.named("checkpoint"))) == (12, 2, 2)
    others = seen.named("evaluate") + seen.named("checkpoint")
    for load in seen.named("load batch"):
        assert all(load.ts + load.dur <= one.ts or one.ts + one.dur <= load.ts for one in others)
    assert sum(load.dur for load in seen.named("load batch")) >= 12 * 0.03e9
    assert "input" in [finding["kind"] for finding in kp.explain(path).to_dict()["findings"]]


@both
def test_a_long_run_is_recorded_in_part(tmp_path, train, monkeypatch):
    monkeypatch.setattr(training, "DEFAULT_STEPS", 2)
    for options, steps in (({}, [0, 1]), ({"steps": "1:4"}, [1, 2, 3]), ({"flush_every": 2}, [0, 1, 2, 3, 4, 5])):
        train(tmp_path, lambda callback, options=options: [callback(tmp_path / "a.pftrace", **options)], Samples(9))
        found = phases_by_step(tmp_path / "a.pftrace")
        assert {number: step["forward"] for number, step in found.items()} == dict.fromkeys(steps, 3)
    train(tmp_path, lambda callback: [callback(tmp_path / "off.pftrace", enabled=False)], Samples(3))
    assert not (tmp_path / "off.pftrace").exists()


@both
def test_a_run_that_raises_is_saved_and_does_not_hinder_the_next(tmp_path, train):
    from accelerate import Accelerator

    backward = Accelerator.backward
    with pytest.raises(AssertionError, match="the job's own"):
        train(tmp_path, lambda callback: [callback(tmp_path / "a.pftrace")], Samples(9), fails_after=4)
    with kp.record() as own:
        kp.mark("mine")
    train(tmp_path, lambda callback: [callback(tmp_path / "b.pftrace")], Samples(3))
    assert "mine" in own.trace.table("events")["name"] and Accelerator.backward is backward
    assert list(phases_by_step(tmp_path / "a.pftrace")) == [0]
    assert [step["backward"] for step in phases_by_step(tmp_path / "b.pftrace").values()] == [3, 3]


def test_a_wrong_option_fails_when_the_callback_is_made():
    from kprof_trace.integrations.lightning import KprofCallback

    with pytest.raises(kp.TraceError, match="steps"):
        KprofCallback("a.pftrace", steps="soon")


def test_manual_optimization_under_lightnings_other_name_and_beside_its_profiler(tmp_path):
    from pytorch_lightning.profilers import SimpleProfiler

    profiler, path = SimpleProfiler(), tmp_path / "a.pftrace"
    with_lightning(
        tmp_path, lambda made: [made(path)], Samples(6), name="pytorch_lightning", manual=True, profiler=profiler
    )
    counts = [(step["training step"], step["backward"], step["optimizer"]) for step in phases_by_step(path).values()]
    assert counts == [(3, 3, 2)] * 4
    assert len(profiler.recorded_durations["optimizer_step"]) == 8 and "start" not in vars(profiler)


def test_each_rank_has_a_file(tmp_path):
    job = """
    from pathlib import Path
    from tests.integrations.test_trainers import Samples, with_lightning, with_transformers

    with_transformers(Path(), lambda made: [made("transformers/a.pftrace")], Samples(12), ddp_backend="gloo")
    with_lightning(Path(), lambda made: [made("lightning/a.pftrace")], Samples(12), strategy="ddp", devices=2)
    """
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    run(*launcher, "--nproc-per-node", 2, script(tmp_path, job), cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})
    for folder in (tmp_path / "transformers", tmp_path / "lightning"):
        assert sorted(path.name for path in folder.iterdir()) == ["a.rank0.pftrace", "a.rank1.pftrace"]
        summary = kp.summarize(folder).to_dict()
        assert [(row["rank"], row["step"]) for row in summary["steps"]] == [(r, s) for r in (0, 1) for s in range(4)]
        assert any(row["name"] == "allreduce" and row["wait_ns"] is not None for row in summary["collectives"])
