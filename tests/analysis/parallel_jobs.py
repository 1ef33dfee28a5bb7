"""Jobs of many GPUs that run in simulated time, and write what Kineto would. Times are in microseconds.

It shares nothing with the package: a prediction is checked by running the changed job here. Each rank has one stream,
and its host launches a whole step and then waits for it.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from tests.support import kernel, launch, span, step, write

MESSAGE, ELEMENTS, H100 = 40, 4_000_000, "NVIDIA H100 80GB HBM3"
NODE = "autograd::engine::evaluate_function: "


class Compute(NamedTuple):
    time: float
    node: str = ""  # of autograd, in a backward pass


class Exchange(NamedTuple):
    sends: tuple = ()  # the peers
    receives: tuple = ()


class Collective(NamedTuple):
    name: str
    ranks: tuple
    elements: int
    time: float
    node: str = ""
    dtype: str = "Float"


UPDATE = Compute(50, "update")


def backward(time):
    return Compute(time, "MmBackward0")


def pipeline(ranks, stage, microbatches, forward, schedule="1f1b"):
    """Return one stage's step as Megatron runs it. `forward` is the time of a whole batch's forward pass."""
    before, after = tuple(ranks[stage - 1 : stage]) if stage else (), tuple(ranks[stage + 1 : stage + 2])
    ahead, back = Compute(forward / microbatches), backward(2 * forward / microbatches)
    warm_up = microbatches if schedule == "gpipe" else min(len(ranks) - stage - 1, microbatches)
    steady = microbatches - warm_up
    program = [Exchange(receives=before), ahead, Exchange(after)] * warm_up + [Exchange(receives=before)] * (steady > 0)
    for left in reversed(range(steady)):
        program += [ahead, Exchange(after, after), back, Exchange(before, before if left else ())]
    program += [Exchange(receives=after), back, Exchange(before)] * warm_up
    return [one for one in program if one != Exchange()]


class Job:
    """`style` says what describes a message: its "kernel", the host's "records" of a batch, or "nothing"."""

    def __init__(self, program, ranks, steps=4, style="records", nodes=True):
        self.style, self.nodes, self.events = style, nodes, [[] for _ in range(ranks)]
        self.messages = []  # each one's sending rank and kernel's launch id, and its receiving ones
        self._posted, self._counts = defaultdict(dict), Counter()
        self.step_ends = defaultdict(list)
        running = [self._run(rank, program, steps) for rank in range(ranks)]
        for _ in range(20_000):
            running = [one for one in running if next(one, None)]
        assert not running, "the job hangs"
        self.step_ns = 1000 * (self.step_ends[0][-1] - self.step_ends[0][0]) / (steps - 1)

    def save(self, folder, hosts=None, keep=lambda rank, event: True):
        folder.mkdir(exist_ok=True)
        for rank, events in enumerate(self.events):
            write(
                folder / f"{rank}.json",
                [event for event in events if keep(rank, event)],
                distributedInfo={"rank": rank, "world_size": len(self.events)},
                deviceProperties=[{"id": rank, "name": H100}],
                **({"host_name": hosts[rank]} if hosts else {}),
            )
        return folder

    def _meet(self, rank, keys, time, launch_id):
        """Post to each key, wait until all of its ranks have, and return the last arrival."""
        numbered = []
        for key, size in keys:
            self._counts[rank, key] += 1
            numbered.append(((key, self._counts[rank, key]), size))
            self._posted[numbered[-1][0]][rank] = time, launch_id
        while any(len(self._posted[key]) < size for key, size in numbered):
            yield True
        for ((kind, *ends), number), _ in numbered:
            if kind == "message" and ends[0] == rank:
                self.messages.append(tuple((end, self._posted[(kind, *ends), number][end][1]) for end in ends))
        return max(time for key, _ in numbered for time, _ in self._posted[key].values())

    def _run(self, rank, program, steps):
        events, now, free, launch_id = self.events[rank], 1000, 0, 0
        everyone = {"Group size": len(self.events), "Process Group Name": "0", "dtype": "BFloat16"}
        for number in range(steps):
            began = now
            for one in program(rank, number):
                launch_id, called, facts = launch_id + 1, now, {}
                start, operator = max(now + 12, free + 1), "aten::mm"
                if isinstance(one, Compute):
                    name, end = "gemm_nt" if one.node else "gemm_tn", start + one.time
                    name, operator = ("sgd", "aten::_fused_sgd_") if one == UPDATE else (name, operator)
                elif isinstance(one, Collective):
                    last = yield from self._meet(rank, [(("collective", one.ranks), len(one.ranks))], start, launch_id)
                    name, operator, end = "ncclDevKernel_Generic", f"c10d::{one.name}_", last + one.time
                    facts = {"Collective name": one.name, "In msg nelems": one.elements, "dtype": one.dtype}
                    facts |= {"Group size": len(one.ranks), "Process Group Name": str(one.ranks)}
                else:
                    keys = [("message", rank, peer) for peer in one.sends]
                    keys += [("message", peer, rank) for peer in one.receives]
                    last = yield from self._meet(rank, [(key, 2) for key in keys], start, launch_id)
                    name, operator, end = "ncclDevKernel_SendRecv", None, last + MESSAGE
                    calls = [{"Collective name": "send", "Dst Rank": peer} for peer in one.sends]
                    calls += [{"Collective name": "recv", "Src Rank": peer} for peer in one.receives]
                    calls = [call | everyone | {"In msg nelems": ELEMENTS} for call in calls]
                    if self.style == "kernel" and len(calls) == 1:
                        facts, calls = calls[0], []
                    for at, call in enumerate(calls * (self.style != "nothing")):
                        events.append(span(f"c10d::{call['Collective name']}", now + 1 + at, 0.9))
                        events.append(span("record_param_comms", now + 1.1 + at, 0.5, **call))
                events += [launch(now + 6, launch_id, 2), kernel(name, start, end - start, launch_id, 7, rank, **facts)]
                events += [span(operator, now + 5, 4)] if operator else []
                now, free, node = now + 11, end, getattr(one, "node", "")
                if one == UPDATE:
                    events.append(span("Optimizer.step#SGD.step", called, 10, "user_annotation"))
                elif node and self.nodes:
                    events.append(span(NODE + node, called, 10))
            launch_id += 1
            events.append(launch(now, launch_id, max(free - now, 0) + 3, name="cudaDeviceSynchronize"))
            now = max(now, free) + 5
            events.append(step(number, began, now - began))
            self.step_ends[rank].append(now)
