"""Records tinygrad, by turning its own profiler on and watching what it launches."""

from __future__ import annotations

import bisect
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tinygrad import device, helpers
from tinygrad.engine import realize

from kprof_trace.capture.collectors.base import Collector
from kprof_trace.capture.collectors.tinygrad.inspector import Inspector
from kprof_trace.capture.context import Context, Stop
from kprof_trace.capture.journal.base import Journal
from kprof_trace.capture.process import handlers
from kprof_trace.capture.process.patches import Patches
from kprof_trace.formats.tinygrad.profile import Profile, Span, parse, plain_name
from kprof_trace.formats.tinygrad.reader import HOST_TIMED, ProfileDrawer, backend, is_copy, note_untimed, split_lane
from kprof_trace.model.fields import Field, Mark
from kprof_trace.model.kinds import Kind
from kprof_trace.model.part import Part
from kprof_trace.model.reasons import Reason

# Far above Kineto's correlation ids, so that a query on those cannot mix the two.
_FIRST_LAUNCH_ID = 1 << 40


@dataclass
class _Launch:
    time: int
    tid: int
    device: str
    name: str
    keys: tuple[str, str]  # of the call and of its program: backends stamp one or the other
    bytes: int
    flops: int
    metadata: dict[str, Any]  # more arguments for its kernel


class _MemoryLog(list[Any]):
    """Stands in for tinygrad's list of allocations, and reads its running total at each one."""

    def __init__(self, original: list[Any], forward: bool) -> None:
        super().__init__()
        self.totals: list[tuple[str, int, int]] = []
        self._original, self._forward = original, forward

    def __len__(self) -> int:
        return len(self._original)  # tinygrad numbers its buffers by this

    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + self._original

    def append(self, event: Any) -> None:
        self.totals.append(
            (event.device, time.perf_counter_ns(), helpers.GlobalCounters.mem_used_per_device[event.device])
        )
        if self._forward:
            self._original.append(event)


class TinygradCollector(Collector):
    provides = ("kernels",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._patches = Patches()
        self._was_profiling = helpers.PROFILE.value  # if so, its lists are the user's too, and stay whole
        self._memory = _MemoryLog(device.Buffer.profile_events, bool(self._was_profiling))
        self._launches: list[_Launch] = []
        self._graphs: dict[int, Any] = {}
        self._events: list[Any] = []
        self._lengths: list[int] = []
        self._shown: set[str] = set()
        self._since, self._is_calibrating = 0, False
        self._launch_id = _FIRST_LAUNCH_ID
        self._inspector = Inspector(context) if context.options.ops or context.options.looks_into_kernels else None

    def start(self, journal: Journal) -> None:
        self._lengths = [len(events) for events in _event_lists()]
        self._patches.wrap(realize, "track_stats", self._on_call)
        if self._inspector:
            self._inspector.attach(self._patches)
        self._patches.set(device.Buffer, "profile_events", self._memory)
        helpers.PROFILE.value = self._was_profiling or 1
        self.resume()

    def resume(self) -> None:
        self._since = time.perf_counter_ns()

    def can_be_cut(self, *, between_steps: bool) -> bool:
        """A flush waits for tinygrad's devices."""
        return False

    def stop(self, why: Stop) -> None:
        opened = [device.Device[name] for name in sorted(device.Device._opened_devices)]
        if why.may_wait:
            for runtime in opened:
                runtime.synchronize()
            # A hardware graph reports a replay only when the next one starts.
            while self._graphs:
                self._graphs.popitem()[1].collect_timestamps()
        self._events = self._take_events()
        if self._events and why.may_wait:
            self._is_calibrating = True
            self._events += self._calibrate(opened)
            self._is_calibrating = False

    def read(self) -> Part:
        context = self.context
        events, self._events = self._events, []
        launches, self._launches = self._launches, []
        profile = parse(events, context.diagnostics)
        profile.points = [point for point in profile.points if point.name != "exec"]  # our launches say more
        drawer = ProfileDrawer(profile, context.diagnostics)
        # The first replay of an older graph reports the one before it.
        profile.graphs = [
            g for g in profile.graphs if any(drawer.host_time(e.lane, e.end or 0) > self._since for e in g[0])
        ]
        self._match_launches(profile, launches, drawer)
        totals, self._memory.totals = self._memory.totals, []
        for total in totals:
            drawer.draw_memory(*total)
        drawer.draw(context.replay_numbers, self._shown)
        self._shown |= profile.registrations.keys()
        context.devices.update(drawer.devices)
        return drawer.builder.build(context.diagnostics).retimed(context.clock.from_perf_counter)

    def close(self) -> None:
        if self._lengths:
            helpers.PROFILE.value = self._was_profiling
        self._lengths = []
        self._patches.undo()

    def _take_events(self) -> list[Any]:
        taken = []
        for index, events in enumerate(_event_lists()):
            taken += events[self._lengths[index] :]
            if not self._was_profiling:
                del events[self._lengths[index] :]
            self._lengths[index] = len(events)
        return taken

    def _calibrate(self, opened: list[Any]) -> list[Any]:
        """Measure each device's clock, and leave no sign of the kernels that doing so runs."""
        counters = {
            name: value
            for name, value in vars(helpers.GlobalCounters).items()
            if name.startswith(("global_", "kernel_"))
        }
        launched, allocated = len(self._launches), len(self._memory.totals)
        for runtime in opened:
            if backend(runtime.device) not in HOST_TIMED:
                runtime._at_profile_finalize()
        for name, value in counters.items():
            setattr(helpers.GlobalCounters, name, value)
        del self._launches[launched:], self._memory.totals[allocated:]
        # Some backends register when they are opened, which may have been before the recording.
        found = [e for e in device.Compiled.profile_events if isinstance(e, device.ProfileDeviceEvent)]
        self._take_events()
        used = {launch.device for launch in self._launches}
        on_host = [device.ProfileDeviceEvent(name) for name in used if backend(name) == "CPU"]
        return [event for event in found if split_lane(event.device)[0] in used] + on_host

    def _on_call(self, original: Callable[..., Any], execution: Any, call: Any, started: Any, *rest: Any) -> Any:
        try:
            if not (self._inspector and self._inspector.is_copying):
                self._log_launches(execution, call, int(started * 1000))
        except Exception as error:
            handlers.reraise_if_the_jobs(error)
            if not self.context.diagnostics.count(Reason.SOURCE_FAILED):
                self.context.diagnostics.add(Reason.SOURCE_FAILED, detail=f"tinygrad's estimates: {error!r}")
        return original(execution, call, started, *rest)

    def _log_launches(self, execution: Any, call: Any, started: int) -> None:
        variables = execution.var_vals
        tid = self.context.name_thread(threading.current_thread())
        kernels = realize.get_call_kernels(call)
        if call.src[0].arg == "graph":
            kernels = [kernel for inner in call.src[0].src[0].src for kernel in realize.get_call_kernels(inner)]
            runtime = realize.get_graph_runtime(call.src[0])
            if hasattr(runtime, "collect_timestamps"):
                self._graphs[id(runtime)] = runtime
        labels = [plain_name(_name_of(kernel)) for _, kernel, *_ in kernels]
        inspected: list[dict[str, Any]] = [{}] * len(kernels)
        if self._inspector and not self._is_calibrating:
            computing = [None if is_copy(label) else own[1] for label, own in zip(labels, kernels, strict=True)]
            inspected = self._inspector.on_run(call, computing, execution)
        # Releases after 0.14 add a third item.
        for (name, kernel, *_), label, metadata in zip(kernels, labels, inspected, strict=True):
            program, estimates = kernel.src[0], realize.estimate_uop(kernel)
            size, flops = (int(realize.sym_infer(amount, variables)) for amount in (estimates.mem, estimates.ops))
            if label == "copy":
                size //= 2  # a copy that runs as a kernel counts its bytes twice, as read and as written
            self._launches.append(
                _Launch(started, tid, name, label, (kernel.key.hex(), program.key.hex()), size, flops, metadata)
            )

    def _match_launches(self, profile: Profile, launches: list[_Launch], drawer: ProfileDrawer) -> None:
        """Give each timed kernel its launch, and with that its estimates."""
        by_key: dict[tuple[str, str], list[_Launch]] = defaultdict(list)
        for launch in launches:
            for alias in (*launch.keys, launch.name):
                by_key[launch.device, alias].append(launch)
        runs: dict[tuple[str, str], list[Span]] = defaultdict(list)
        for span in sorted(profile.all_spans(), key=lambda span: span.start):
            name = split_lane(span.lane)[0]
            if span.key is not None:
                runs[name, span.key if (name, span.key) in by_key else span.name].append(span)
        for key, spans in runs.items():
            candidates = by_key.get(key, [])
            times = [launch.time for launch in candidates]
            for index, span in enumerate(spans if candidates else ()):
                # Where timings are missing, the ones that remain are each of the latest launch.
                latest = bisect.bisect_right(times, drawer.host_time(span.lane, span.start)) - 1
                self._join(span, candidates[index if len(spans) == len(times) else max(latest, 0)], drawer)
        launched = Counter(launch.device for launch in launches if not is_copy(launch.name))
        timed = Counter(name for (name, _), spans in runs.items() for span in spans if not is_copy(span.name))
        note_untimed(self.context.diagnostics, launched, timed, "hcq_compile" in vars(realize))

    def _join(self, span: Span, launch: _Launch, drawer: ProfileDrawer) -> None:
        self._launch_id += 1
        span.args[Field.LAUNCH_ID] = self._launch_id
        if is_copy(span.name):
            span.size = span.size or launch.bytes or None
        else:
            span.args |= {
                "bytes": launch.bytes,
                "flops": launch.flops,
                Mark.ESTIMATED: "by tinygrad",
                **launch.metadata,
            }
        track = self.context.track_of(launch.tid)
        values = {"name": span.name, "device": launch.device, Field.LAUNCH_ID: self._launch_id}
        span.launch_row = drawer.builder.add(
            track, Kind.RUNTIME, "exec", launch.time, launch.time, values, category="tinygrad_runtime"
        )


def _name_of(call: Any) -> str:
    program = call.src[0]
    if program.op.name == "COPY":
        return "copy between devices"
    return str(getattr(call.arg, "name", None) or getattr(program.arg, "name", program.arg))


def _event_lists() -> tuple[list[Any], list[Any]]:
    return helpers.cpu_events, device.Compiled.profile_events
