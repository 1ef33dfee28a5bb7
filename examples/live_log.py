"""A job with no profiling in it, for `kprof run --live --mirror tinygrad live_log.py`, and then for `--only 3`."""

import torch

x, weight = torch.ones(256, 128), torch.ones(64, 128)
print((x @ weight.t()).softmax(-1).shape)
