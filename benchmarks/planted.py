"""Real CPU jobs, each with a planted fault: `python -m benchmarks.planted NAME planted|fixed OUT`."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn

import kprof_trace as kp

STEPS = 12
# Each job, and the kind of finding that `explain` should report for it.
KINDS = {"loader": "input", "stalls": "input", "python": "host", "gc": "gc", "tiny": "launch", "recompile": "compile"}
KINDS |= {"straggler": "straggler"}


class _Samples(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, seconds: Callable[[int], float]) -> None:
        self._seconds = seconds

    def __len__(self) -> int:
        return STEPS + 3

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(self._seconds(index))
        return torch.ones(512, 512)


def _batches(name: str, fixed: bool) -> Iterator[torch.Tensor]:
    if name == "loader":  # the fix is workers
        samples, workers = _Samples(lambda _: 0.04), 2 * fixed
    else:
        samples, workers = _Samples(lambda index: 0.15 * (name == "stalls" and not fixed and index % 4 == 0)), 0
    return iter(torch.utils.data.DataLoader(samples, batch_size=None, num_workers=workers))


def _fault(name: str, fixed: bool, rank: int) -> Callable[[int], Any]:
    """Return what each step does besides training."""
    values = torch.ones(5000)
    if name == "tiny":
        return lambda _: values.sqrt().sum() if fixed else sum(values[index].sqrt() for index in range(len(values)))
    if name == "recompile":
        scale = torch.compile(lambda x: x.sin() * 2, backend="aot_eager", dynamic=fixed)
        return lambda step: scale(torch.ones(8 + step // 4))
    if name == "gc":
        heap = [[number] for number in range(500_000)]
        return lambda _: len(heap) if fixed else gc.collect()

    def report(_: int) -> None:
        with kp.annotate("report metrics"):
            time.sleep(0.04 * (not fixed and (name, rank) in (("python", 0), ("straggler", 1))))

    return report


def train(rank: int, name: str, fixed: bool, path: str, port: int = 0) -> None:
    torch.set_num_threads(1)
    model: nn.Module = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 64))
    if port:
        dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=2)
        model = nn.parallel.DistributedDataParallel(model)
    optimizer, batches, fault = torch.optim.SGD(model.parameters(), 0), _batches(name, fixed), _fault(name, fixed, rank)

    def step(number: int) -> None:
        fault(number)
        model(next(batches)).sum().backward()
        optimizer.step()
        kp.step()

    for _ in range(3):
        step(0)
    with kp.record(path, all_ranks=bool(port)):
        for number in range(STEPS):
            step(number)
    if port:
        dist.destroy_process_group()


def main(name: str, fixed: bool, path: str) -> None:
    if name == "straggler":
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        torch.multiprocessing.start_processes(train, (name, fixed, path, store.port), nprocs=2, start_method="fork")
    else:
        train(0, name, fixed, path)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2] == "fixed", sys.argv[3])
