"""Train a small transformer on two ranks, one of them slow, and record both: `make demo` runs this."""

import sys
import time

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn

import kprof_trace as kp

VOCABULARY, WIDTH, RANKS = 1000, 128, 2


def build_model() -> nn.Module:
    layer = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=512, batch_first=True)
    encoder = nn.TransformerEncoder(layer, num_layers=2)
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), encoder, nn.Linear(WIDTH, VOCABULARY))


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, loading_seconds: float = 0) -> None:
    with kp.annotate("load batch"):
        time.sleep(loading_seconds)
        tokens = torch.randint(VOCABULARY, (8, 65))
    with kp.annotate("forward", batch=len(tokens)):
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    with kp.annotate("backward"):
        loss.backward()
    with kp.annotate("update"):
        optimizer.step()
        optimizer.zero_grad()
    kp.counter("loss", loss)


def worker(rank: int, port: int, path: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=RANKS)
    model = nn.parallel.DistributedDataParallel(build_model())
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):  # the first steps are slow, and not typical
        train_step(model, optimizer)
    with kp.record(path, all_ranks=True) as recording:
        for _ in range(3):
            train_step(model, optimizer, loading_seconds=0.06 if rank == 1 else 0.002)
            recording.step()
    dist.destroy_process_group()


def main(path: str) -> None:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    torch.multiprocessing.spawn(worker, (store.port, path), nprocs=RANKS)
    print(kp.explain(path))
    print(f"\nDrop {path} onto https://ui.perfetto.dev, or run: {sys.executable} -m kprof_trace open {path}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "demo.pftrace")
