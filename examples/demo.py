"""Train a small transformer for a few steps, and record it: `make demo` runs this."""

import sys

import torch
from torch import nn

import kprof_trace as kp

VOCABULARY, WIDTH = 1000, 128


def build_model() -> nn.Module:
    layer = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=512, batch_first=True)
    encoder = nn.TransformerEncoder(layer, num_layers=2)
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), encoder, nn.Linear(WIDTH, VOCABULARY))


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    with kp.annotate("load batch"):
        tokens = torch.randint(VOCABULARY, (8, 65), device=next(model.parameters()).device)
    with kp.annotate("forward", batch=len(tokens)):
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    with kp.annotate("backward"):
        loss.backward()
    with kp.annotate("update"):
        optimizer.step()
        optimizer.zero_grad()
    kp.counter("loss", loss)


def main(path: str) -> None:
    model = build_model().to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW(model.parameters())
    train_step(model, optimizer)  # the first step is slow, and not typical
    with kp.record(path, memory=True) as recording:
        for _ in range(3):
            train_step(model, optimizer)
            recording.step()
    print(f"Open https://ui.perfetto.dev and drop {recording.path} onto it.")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "demo.pftrace")
