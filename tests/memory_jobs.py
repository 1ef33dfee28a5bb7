"""Real training jobs whose memory is known from their tensors, and the changes whose peaks `explain` predicts."""

import contextlib
import gc
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import kprof_trace as kp


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        layers = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
        self.body = nn.Sequential(*layers, nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))

    def forward(self, x):
        return torch.relu(x + self.body(x))


class Net(nn.Module):
    def __init__(self, kind, width, checkpoints):
        super().__init__()
        self.checkpoints = checkpoints
        if kind == "transformer":
            self.first, self.last = nn.Embedding(500, width), nn.Linear(width, 500)
            blocks = (nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True) for _ in range(4))
        else:
            self.first = nn.Conv2d(3, width, 3, padding=1)
            self.last = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))
            blocks = (Residual(width) for _ in range(4))
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return self.last(x)


class HalfAdam(torch.optim.Optimizer):
    """Keeps Adam's two averages in 16 bits."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for tensor in self.param_groups[0]["params"]:
            if not (state := self.state[tensor]):
                state |= {name: torch.zeros_like(tensor, dtype=torch.bfloat16) for name in ("mean", "square")}
            state["mean"].mul_(0.9).add_(tensor.grad, alpha=0.1)
            state["square"].mul_(0.99).addcmul_(tensor.grad, tensor.grad, value=0.01)
            tensor.addcdiv_(state["mean"], state["square"].sqrt().add_(1e-8), value=-1e-3)


OPTIMIZERS = {
    "sgd": lambda tensors: torch.optim.SGD(tensors, 0.01),
    "momentum": lambda tensors: torch.optim.SGD(tensors, 0.01, momentum=0.9),
    "adamw": torch.optim.AdamW,
    "adamw-one-by-one": lambda tensors: torch.optim.AdamW(tensors, foreach=False),
    "half": HalfAdam,
}


@dataclass(frozen=True)
class Job:
    kind: str = "transformer"
    optimizer: str = "adamw"
    device: str = "cpu"
    batch: int = 16
    width: int = 128
    checkpoints: bool = False
    autocast: bool = False
    microbatches: int = 1
    steps: int = 3

    changed = replace

    def training(self):
        """Yield before the first step, and after each: the bytes of the parameters and of the optimizer's state."""
        model = Net(self.kind, self.width // (1 if self.kind == "transformer" else 4), self.checkpoints).to(self.device)
        optimizer = OPTIMIZERS[self.optimizer](model.parameters())
        for step in range(self.steps + 1):
            for _ in range(self.microbatches * bool(step)):
                with torch.autocast(self.device, torch.bfloat16, self.autocast):
                    loss = model(self._batch()).float().square().mean()
                loss.backward()
            if step:
                optimizer.step(), optimizer.zero_grad()
            state = (one for own in optimizer.state.values() for one in own.values() if one.device.type == self.device)
            yield sum(one.nbytes for one in model.parameters()), sum(one.nbytes for one in state)

    def _batch(self):
        if self.kind == "transformer":
            return torch.zeros(self.batch, 64, dtype=torch.long, device=self.device)
        return torch.ones(self.batch, 3, 32, 32, device=self.device)

    def recorded(self, path, in_window=True, **options):
        """Return the true sizes of the parameters and the state, and on a GPU torch's own peak in the recording."""
        gc.collect()
        steps = self.training()
        for _ in range(2 * in_window):
            next(steps)
        with kp.record(path, memory=True, **options), self._peak() as peak:
            next(steps) if not in_window else None
            for sizes in steps:  # noqa: B007
                kp.step()
        return *sizes, peak[0]

    def profiled(self, path, in_window=True):
        """The same with torch's profiler."""
        gc.collect()
        steps = self.training()
        for _ in range(2 * in_window):
            next(steps)
        with torch.profiler.profile(profile_memory=True, record_shapes=True) as profile, self._peak() as peak:
            *_, sizes = steps
        profile.export_chrome_trace(str(path))
        return *sizes, peak[0]

    @contextlib.contextmanager
    def _peak(self):
        found = [None]
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        yield found
        if self.device == "cuda":
            found[0] = torch.cuda.max_memory_allocated()

    def memory(self, path):
        name = "GPU 0" if self.device == "cuda" else "CPU"
        return next(row for row in kp.summarize(path).to_dict()["memory"] if row["device"] == name)

    def left_behind(self, path):
        """Return the roles of what other tests of this process have not dropped."""
        gc.collect()
        with kp.record(path, memory=True):
            torch.ones(1, device=self.device)
        return self.memory(path)["roles"]

    def highest(self, path):
        """Return the most that each role ever held."""
        table, prefix = kp.load(path).table("counters"), "CPU memory: " if self.device == "cpu" else "memory: "
        found = {}
        for name, value in zip(table["name"], table["value"], strict=True):
            if name.startswith(prefix):
                role = name.removeprefix(prefix).split()[0]
                found[role] = max(found.get(role, 0), value)
        return found

    def measured_peak(self, path):
        return self.recorded(path)[2] or self.memory(path)["peak_bytes"]

    def predictions(self, path):
        self.recorded(path)
        return {row["change"]: row for row in kp.explain(path).to_dict()["memory_what_if"]}


def check_roles(job, path, in_window):
    left = job.left_behind(path)
    parameters, state, peak = job.recorded(path, in_window)
    highest, row = job.highest(path), job.memory(path)
    found = [highest.get(role, 0) - left[role] for role in ("parameters", "gradients", "optimizer")]
    assert found == pytest.approx([parameters, parameters, state], rel=0.02)
    assert sum(row["roles"].values()) == row["peak_bytes"] == (peak or row["peak_bytes"]) and not row["roles_inferred"]


def check_predictions(job, path):
    predicted = job.predictions(path)
    for change, changed in {
        "half-batch": job.changed(batch=job.batch // 2),
        "checkpointing": job.changed(checkpoints=True),
        "16-bit-optimizer": job.changed(optimizer="half"),
    }.items():
        assert predicted[change]["peak_bytes"] == pytest.approx(changed.measured_peak(path), rel=0.1), change
    assert predicted["half-batch"]["batch_size"] == job.batch // 2 and predicted["checkpointing"]["added_ns_per_step"]
