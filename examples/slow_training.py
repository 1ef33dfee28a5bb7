"""A training loop with a common fault, and no profiling code: docs/guide.md finds it, and `--workers 4` mends it."""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Records(Dataset):
    def __len__(self) -> int:
        return 4 * 20

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(0.03)  # as a read from a network's storage would
        return torch.full((128, 512), index / len(self))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, default=0)
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 512))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in DataLoader(Records(), batch_size=4, num_workers=parser.parse_args().workers):
        nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
