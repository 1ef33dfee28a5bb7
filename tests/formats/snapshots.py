"""Builds memory snapshots, laid out as torch.cuda.memory._snapshot describes. tests/gpu has torch's own."""

import pickle

BASE, SEGMENT = 0x7F0000000000, 20 << 20
MODULES, OPTIM = "/env/site-packages/torch/nn/modules/", "/env/site-packages/torch/optim/"


def frames(*places):
    return [{"filename": file, "line": line, "name": name} for file, line, name in places]


SETUP = frames((MODULES + "linear.py", 9, "__init__"), ("train.py", 3, "<module>"))
FORWARD = frames((MODULES + "linear.py", 20, "forward"), ("train.py", 7, "<module>"))
UPDATE = frames((OPTIM + "adam.py", 40, "step"), ("train.py", 9, "<module>"))
ZERO = frames((OPTIM + "optimizer.py", 50, "zero_grad"), ("train.py", 10, "<module>"))


class Allocator:
    """One segment, from which each block takes the first gap that fits."""

    def __init__(self):
        self.entries, self.blocks = [], {}
        self.log("segment_alloc", BASE, SEGMENT, [])

    def log(self, action, address, size, stack):
        where = {"device_free" if action == "oom" else "addr": address}
        time = 1_700_000_000_000_000 + len(self.entries) // 2
        self.entries.append({"action": action, **where, "size": size, "stream": 0, "time_us": time, "frames": [*stack]})

    def allocate(self, size, stack=()):
        address = BASE
        for start, (length, _) in sorted(self.blocks.items()):
            if start - address < size:
                address = start + length
        self.blocks[address] = size, stack
        self.log("alloc", address, size, stack)
        return address

    def free(self, address, stack=()):
        size = self.blocks.pop(address)[0]
        self.log("free_requested", address, size, stack), self.log("free_completed", address, size, stack)

    def pickled(self, kept=slice(None), protocol=4):
        blocks, reached = [], BASE
        for address, (size, stack) in sorted(self.blocks.items()):
            blocks += [{"size": address - reached, "state": "inactive"}] * (address > reached)
            blocks.append({"size": size, "requested_size": size, "state": "active_allocated", "frames": [*stack]})
            reached = address + size
        segment = {"device": 1, "address": BASE, "total_size": SEGMENT, "blocks": blocks}
        return pickle.dumps({"segments": [segment], "device_traces": [[], self.entries[kept]]}, protocol)


def training(steps=5, leak=0, fails=False):
    """Two parameters of 1,024 and 2,048 bytes, Adam, and 51,200 bytes of activations, and 5,120 more in backward."""
    job = Allocator()
    job.allocate(1024, SETUP), job.allocate(2048, SETUP)
    for step in range(steps):
        saved = job.allocate(51200, FORWARD)
        if leak:
            job.allocate(leak, frames(("train.py", 8, "<module>")))
        passing, gradients = job.allocate(5120), [job.allocate(2048), job.allocate(1024)]
        job.free(saved), job.free(passing)
        for size in (1024, 1024, 2048, 2048) * (not step):
            job.allocate(size, UPDATE)
        job.free(job.allocate(512, UPDATE), UPDATE)
        for gradient in gradients:
            job.free(gradient, ZERO)
    if fails:
        job.log("oom", 4096, SEGMENT, FORWARD)
    return job
