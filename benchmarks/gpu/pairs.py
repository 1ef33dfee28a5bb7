"""Jobs with one planted fault each. Every function takes whether the fault is fixed, and returns one step."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu import models

Step = Callable[[], Any]


def _training(
    made: models.Model, autocast: bool = True, optimizer: Any = torch.optim.AdamW, **options: Any
) -> Callable[[], torch.Tensor]:
    model, loss_of_batch = made
    update = optimizer(model.cuda().train().parameters(), 1e-5, **(options or {"fused": True}))

    def step() -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast, cache_enabled=False):
            loss = loss_of_batch()
        loss.backward()
        update.step()
        update.zero_grad()
        return loss.detach()

    return step


def _within(context: Callable[[], Any], step: Step) -> Step:
    def wrapped() -> None:
        with context():
            step()

    return wrapped


def _attention(model: Callable[..., models.Model], fixed: bool) -> Step:
    return _training(model(attention="sdpa" if fixed else "eager"))


def _math_attention(fixed: bool) -> Step:
    return _within(contextlib.nullcontext if fixed else partial(sdpa_kernel, SDPBackend.MATH), _training(models.bert()))


def _optimizer(kind: Any, foreach: bool, width: int, fixed: bool) -> Step:
    options = {"fused": True} if fixed else {"foreach": foreach}
    return _training(models.llama(4, 1024 if width > 1024 else 64, width), optimizer=kind, **options)


def _precision(model: Callable[[], models.Model], before: str, after: str, fixed: bool) -> Step:
    mode = after if fixed else before
    train = _training(model(), autocast=mode == "autocast")

    def step() -> None:
        torch.set_float32_matmul_precision("high" if mode == "tf32" else "highest")
        train()

    return step


def _float64(fixed: bool) -> Step:
    return _training(models.perceptron(8192, 2048, 4, torch.float32 if fixed else torch.float64), autocast=False)


def _copies(before: str, after: str, megabytes: int, fixed: bool) -> Step:
    mode, train = after if fixed else before, _training(models.perceptron(16384, 4096, 3))
    batch = torch.ones(megabytes << (19 if mode == "half" else 20), dtype=torch.uint8, pin_memory=mode != "pageable")
    targets, stream = itertools.cycle([torch.empty_like(batch, device="cuda") for _ in range(2)]), torch.cuda.Stream()

    def step() -> None:
        if mode == "prefetched":
            torch.cuda.current_stream().wait_stream(stream)
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream if mode == "prefetched" else None):
            next(targets).copy_(batch, non_blocking=mode != "pageable")
        train()

    return step


def _busy(seconds: float) -> None:
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def _around(fault: str, fixed: bool) -> Step:
    """A job that keeps the GPU busy, but for what it does after each step."""
    model, loss_of_batch = models.bert(layers=3)
    train = _training((model, loss_of_batch))

    def step() -> None:
        loss = train()
        if fault == "sync":
            _ = fixed or loss.item()
            for _ in range(12):
                _busy(0.0003), loss.add_(1)
        elif not fixed and fault == "allocator":
            torch.cuda.empty_cache()
        elif not fixed and fault == "logging":
            _ = [(one.detach().std().item(), one.detach().abs().mean().item()) for one in model.parameters()]
        elif not fixed and fault == "host-work":
            _busy(0.03)

    return step


def _anomaly(fixed: bool) -> Step:
    return _within(partial(torch.autograd.set_detect_anomaly, not fixed), _training(models.bert()))


def _graphed(step: Step) -> Step:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(), step()
    with torch.cuda.graph(graph):
        step()
    return lambda: (graph.replay(), step)  # the graph works in the step's tensors, so they must stay alive


def _launches(fixed: bool) -> Step:
    step = _training(models.perceptron(256, 256, 12), fused=True, capturable=True)
    return _graphed(step) if fixed else step


def _recapture(fixed: bool) -> Step:
    step = _training(models.perceptron(8192, 2048, 4), fused=True, capturable=True)
    replay = _graphed(step)

    def capture_again() -> None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        graph.replay()

    return replay if fixed else capture_again


def _compiled(made: Callable[[], models.Model], fixed: bool) -> Step:
    model, loss_of_batch = made()
    if fixed:
        model.compile()
    return _training((model, loss_of_batch))


def _autotuning(fixed: bool) -> Step:
    model = nn.Sequential(*(nn.Conv2d(64, 64, 3, padding=1) for _ in range(4)))
    model = model.to("cuda", torch.bfloat16, memory_format=torch.channels_last)
    images = torch.randn(32, 128, 512, 64, device="cuda", dtype=torch.bfloat16)
    widths = itertools.count(200 + fixed, 2)  # the two sides share cuDNN's cache, so they must share no shape

    @torch.no_grad()
    def step() -> None:
        torch.backends.cudnn.benchmark = not fixed
        model(images[:, :, : next(widths)].contiguous().permute(0, 3, 1, 2))

    return step


def _generation(fixed: bool) -> Step:
    config = transformers.GPT2Config(n_layer=2, vocab_size=4096, bos_token_id=0, eos_token_id=0, pad_token_id=0)
    model, prompt = transformers.GPT2LMHeadModel(config).cuda().eval(), torch.randint(1, 1000, (32, 256), device="cuda")
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "use_cache": fixed}
    return partial(model.generate, prompt, attention_mask=torch.ones_like(prompt), **options)


class _Records(torch.utils.data.Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(0.002)
        return torch.ones(64)


def _input(fixed: bool) -> Step:
    batches = iter(torch.utils.data.DataLoader(_Records(), 16, num_workers=6 * fixed, pin_memory=True))
    train = _training(models.bert())
    return lambda: (next(batches).cuda(non_blocking=True), train())


def _everything(fixed: bool) -> Step:
    """The job as people first write it, and with each of the findings fixed."""
    return _training(models.bert(attention="sdpa" if fixed else "eager"), autocast=fixed, fused=fixed or None)


# Each name is the finding's id, and then after a dot what tells the pair from others.
PAIRS: dict[str, Callable[[bool], Step]] = {
    "attention.bert": partial(_attention, models.bert),
    "attention.gpt2": partial(_attention, models.gpt2),
    "attention.llama": partial(_attention, models.llama),
    "attention.vit": partial(_attention, models.vit),
    "attention.math": _math_attention,
    "optimizer.foreach": partial(_optimizer, torch.optim.AdamW, True, 4096),
    "optimizer.loop": partial(_optimizer, torch.optim.AdamW, False, 4096),
    "optimizer.small": partial(_optimizer, torch.optim.AdamW, False, 256),
    "precision.bert": partial(_precision, models.bert, "float32", "autocast"),
    "precision.llama": partial(_precision, models.llama, "float32", "autocast"),
    "precision.resnet": partial(_precision, models.resnet, "float32", "autocast"),
    "precision.from-tf32": partial(_precision, models.vit, "tf32", "autocast"),
    "precision.float64": _float64,
    "layout": lambda fixed: _training(models.resnet(layout=torch.channels_last if fixed else torch.contiguous_format)),
    "alignment": lambda fixed: _training(models.gpt2(words=50304 if fixed else 50257)),
    "pageable-copy": partial(_copies, "pageable", "pinned", 128),
    "serial-copy": partial(_copies, "pinned", "prefetched", 256),
    "copy-volume": partial(_copies, "pinned", "half", 2048),
    "sync": partial(_around, "sync"),
    "allocator": partial(_around, "allocator"),
    "logging": partial(_around, "logging"),
    "host-work": partial(_around, "host-work"),
    "anomaly-mode": _anomaly,
    "launch-bound": _launches,
    "graph-recapture": _recapture,
    "autotuning": _autotuning,
    "growing-work": _generation,
    "input": _input,
    "all": _everything,
    "elementwise.llama": partial(_compiled, models.llama),
    "elementwise.gpt2": partial(_compiled, models.gpt2),
}
