"""Finds the host's time that goes into capturing CUDA or HIP graphs."""

from __future__ import annotations

import numpy as np

from kprof_trace.analysis.explain.graph.host import HostThreads, Spans, joined
from kprof_trace.analysis.explain.graph.tasks import Tasks
from kprof_trace.knowledge import blocking, runtimes
from kprof_trace.model.columns import Rows
from kprof_trace.model.kinds import Kind
from kprof_trace.passes.enrich import compilations


def find(host: HostThreads, tasks: Tasks) -> Spans:
    """Return the captures, the calls that make and destroy graphs, and the allocator's calls before a capture."""
    part = host.part
    calls = part.in_time_order(host.of_kinds(Kind.RUNTIME))
    begins = part.named(calls, runtimes.BEGINS_CAPTURE.match)
    managing = part.named(calls, runtimes.MANAGES_GRAPH.match)
    return joined(
        _capturing(host, calls, begins), host.spans(np.append(managing, _freeing(host, tasks, calls, begins)))
    )


def _capturing(host: HostThreads, calls: Rows, begins: Rows) -> Spans:
    """Return each capture's span on its own thread, and on autograd's, which launch into it too."""
    part, events = host.part, host.part.events
    ends = compilations.next_on_thread(part, begins, part.named(calls, runtimes.ENDS_CAPTURE.match))
    begins, ends = begins[ends >= 0], ends[ends >= 0]
    threads = [host.thread[begins], *(np.full(len(begins), thread) for thread in host.backward_threads)]
    return joined(*((host.point(one, events.start[begins]), host.point(one, events.end[ends])) for one in threads))


def _freeing(host: HostThreads, tasks: Tasks, calls: Rows, begins: Rows) -> Rows:
    """Return the calls between the last launch and a capture, with which torch.cuda.graph empties torch's cache."""
    part, start, issued = host.part, host.part.events.start, np.sort(tasks.issued)
    allocating = part.named(calls, blocking.allocates)
    following = compilations.next_on_thread(part, allocating, begins)
    allocating, following = allocating[following >= 0], following[following >= 0]
    return allocating.compress(np.searchsorted(issued, start[allocating]) == np.searchsorted(issued, start[following]))
