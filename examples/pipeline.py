"""A pipeline with one stage on each rank, on the CPU. With two microbatches, a third of its time is a bubble.

    torchrun --nproc-per-node 2 -m kprof_trace run --all-ranks --steps 3:9 -o pipe.pftrace examples/pipeline.py
    kprof explain pipe.pftrace

Try --microbatches 8, and then --layers 2 6 for stages that are not balanced.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

WIDTH, BATCH, STEPS = 384, 4096, 12

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--microbatches", type=int, default=2)
parser.add_argument("--layers", type=int, nargs="+", default=[4], help="of each stage, or one number for all")
arguments = parser.parse_args()

torch.set_num_threads(1)
dist.init_process_group("gloo")
rank, stages = dist.get_rank(), dist.get_world_size()
layers = arguments.layers[rank % len(arguments.layers)]
model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(layers)))
stage = PipelineStage(model, rank, stages, torch.device("cpu"))
schedule = ScheduleGPipe(stage, arguments.microbatches, loss_fn=nn.functional.mse_loss)
optimizer, batch, times = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(BATCH, WIDTH), []
for _ in range(STEPS):
    start = time.perf_counter()
    optimizer.zero_grad()
    inputs = [batch] if rank == 0 else []
    schedule.step(*inputs, target=batch if rank == stages - 1 else None)
    optimizer.step()
    times.append(time.perf_counter() - start)
if rank == 0:
    print(f"A step takes {1000 * statistics.median(times[3:]):.0f} ms.")
dist.destroy_process_group()
