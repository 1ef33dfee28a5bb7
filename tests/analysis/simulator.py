"""A job of hosts, streams and ranks that runs step by step in simulated time, and writes what Kineto would.

It shares nothing with the package: a prediction is checked by running the changed program here.
"""

import re
from collections import defaultdict

from tests.support import kernel, span, step, write

CALL, DELAY, GAP, WAKE_UP, HAND_OVER = 5, 4, 1, 3, 20  # microseconds
MAIN, AUTOGRAD = 41, 42


class Rank:
    """A program is a generator that calls these methods, and yields from `all_reduce`."""

    def __init__(self, number, what_if, records):
        self.number, self.what_if, self.records = number, what_if, records
        self.now, self.thread, self.events, self.ids = 0, MAIN, [], 0
        self.free = defaultdict(lambda: -GAP)  # when each stream's work so far is done
        self.gate = defaultdict(int)  # what its next work must wait for besides
        self.step_start, self.done_at = 0, [0]

    def scaled(self, name, time):
        for pattern, factor in self.what_if.items():
            time *= factor if re.search(pattern, name) else 1
        return time

    def call(self, name, until=0, record=None, **facts):
        self.ids += 1
        end = max(self.now, until) + (WAKE_UP if until else CALL)
        self.events.append(span(name, self.now, end - self.now, "cuda_runtime", tid=self.thread, correlation=self.ids))
        if record and self.records:
            self.events.append(
                span(record, self.now, end - self.now, "cuda_sync", 0, facts["stream"], correlation=self.ids, **facts)
            )
        self.now = end + 1

    def python(self, name, time):
        time = self.scaled(name, time)
        self.events.append(span(name, self.now, time, "user_annotation", tid=self.thread))
        self.now += time

    def operator(self, name, action, *arguments):
        start = self.now
        self.now += 4
        result = action(*arguments)
        self.events.append(span(name, start, self.now - start, tid=self.thread))
        self.now += 2
        return result

    def _ready(self, stream):
        self.call("cudaLaunchKernel")
        return max(self.now - 1 + DELAY, self.free[stream] + GAP, self.gate[stream] + GAP)

    def _run(self, name, start, end, stream, launch, **facts):
        self.events.append(kernel(name, start, end - start, launch, stream, **facts))
        self.free[stream] = end

    def launch(self, name, time, stream=7, operator="aten::mm"):
        start = self.operator(operator, self._ready, stream)
        self._run(name, start, start + self.scaled(name, time), stream, self.ids)

    def all_reduce(self, time, stream=20):
        start = self.operator("c10d::allreduce_", self._ready, stream)
        last = yield start
        self._run("ncclKernel_AllReduce", start, last + self.scaled("ncclKernel_AllReduce", time), stream, self.ids)

    def wait_stream(self, waiting, awaited):
        self.call("cudaEventRecord")
        facts = {"stream": waiting, "wait_on_stream": awaited, "wait_on_cuda_event_record_corr_id": self.ids}
        self.gate[waiting] = max(self.gate[waiting], self.free[awaited])
        self.call("cudaStreamWaitEvent", record="Stream Wait Event", **facts)

    def item(self, stream=7):
        self.operator(
            "aten::item", lambda: self.call("cudaStreamSynchronize", self.free[stream], "Stream Sync", stream=stream)
        )

    def copy(self, name, time, size, stream=7):
        """A pageable copy holds its call until it is done."""

        def action():
            start = max(self.now + DELAY, self.free[stream] + GAP)
            end = start + self.scaled(name, time)
            self.call("cudaMemcpyAsync", end * ("Pageable" in name))
            self._run(name, start, end, stream, self.ids, cat="gpu_memcpy", bytes=size)

        self.operator("aten::to", action)

    def synchronize(self):
        self.call("cudaDeviceSynchronize", max(self.free.values()), "Context Sync", stream=-1)

    def backward(self, program):
        self.operator("aten::ones_like", lambda: None)
        self.now, self.thread = self.now + HAND_OVER, AUTOGRAD
        start = self.now
        yield from program
        self.events.append(
            span("autograd::engine::evaluate_function: MmBackward0", start, self.now - start, tid=AUTOGRAD)
        )
        self.now, self.thread = self.now + HAND_OVER, MAIN

    def step(self):
        self.events.append(step(len(self.done_at), self.step_start, self.now - self.step_start))
        self.step_start = self.now
        self.done_at.append(max(self.now, *self.free.values()))


class Run:
    def __init__(self, program, ranks=1, what_if=None, records=True):
        self.ranks = [Rank(number, what_if or {}, records) for number in range(ranks)]
        programs, last = [program(rank) or iter(()) for rank in self.ranks], None
        while None not in (arrivals := [self._advance(one, last) for one in programs]):
            last = max(arrivals)
        self.span_ns = 1000 * max(event["ts"] + event["dur"] for rank in self.ranks for event in rank.events)
        self.step_ns = 1000 * sum(rank.done_at[-1] / max(len(rank.done_at) - 1, 1) for rank in self.ranks) / ranks

    @staticmethod
    def _advance(program, last):
        try:
            return next(program) if last is None else program.send(last)
        except StopIteration:
            return None

    def save(self, folder, **members):
        size = len(self.ranks)
        return [
            write(
                folder / f"{rank.number}.json",
                rank.events,
                distributedInfo={"rank": rank.number, "world_size": size},
                **members,
            )
            for rank in self.ranks
        ]
