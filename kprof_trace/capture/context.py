"""What the parts of one recording share: its options, its clock, its notes, and what they learn for its header."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kprof_trace.capture import workload
from kprof_trace.capture.buffer.own import Buffer
from kprof_trace.capture.gaps import Gaps
from kprof_trace.capture.host_clock import HostClock
from kprof_trace.capture.options import RecordOptions
from kprof_trace.capture.pauses import Pauses
from kprof_trace.capture.process import handlers
from kprof_trace.capture.process.uncompiled import nothing
from kprof_trace.capture.raw_files import RawFiles
from kprof_trace.model import args
from kprof_trace.model.event_costs import EventCosts
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.reasons import Reason
from kprof_trace.model.timeline import Device, new_recording_id
from kprof_trace.model.tracks import Track, thread_track
from kprof_trace.util.choices import Engine
from kprof_trace.util.text import valid_unicode

if TYPE_CHECKING:
    from kprof_trace.passes.enrich.graphs.captures import Capture

MOST_THREAD_NAMES = 200  # in a buffer's metadata


@dataclass(frozen=True, kw_only=True)
class Stop:
    """Why collecting stops. With nothing set, it is a flush."""

    is_last: bool = False  # no part will follow
    signal: str | None = None  # the name of the one that caused it, or of a call such as os._exit
    is_stuck: bool = False  # the main thread is in native code, and the watchdog is saving
    after_exception: bool = False
    is_cut: bool = False  # nobody asked for this flush: the journal has grown large
    is_mid_step: bool = False  # such a cut, while the job runs on

    @property
    def may_wait(self) -> bool:
        """Whether there is time to wait for devices and other ranks."""
        return self.signal is None

    @property
    def is_fatal(self) -> bool:
        """Whether the job will not run another line."""
        return self.is_last and self.signal is not None

    @property
    def may_be_last(self) -> bool:
        """Whether the job may end before another save. If so, whatever is still open is saved too."""
        return self.is_last or self.signal is not None


class Machine(NamedTuple):
    """What is known of this machine and this process when a runtime's collectors are chosen."""

    may_have_gpu: bool = False  # that the runtime could use
    is_importing: bool = False  # the job is in the middle of importing the runtime

    def may_delay_kineto(self, options: RecordOptions) -> bool:
        """Kineto starts the GPU's driver, so where there is one it waits for the job, unless it was chosen by name."""
        return self.may_have_gpu and options.engine == Engine.AUTO

    def delays_kineto_until_model(self, options: RecordOptions) -> bool:
        """A script that is still importing torch may yet choose its GPUs. By its first model it has."""
        return self.may_delay_kineto(options) and options.asks_for_kineto and self.is_importing


def recorded_by(device: Device, engine: str) -> Device:
    """Say among a GPU's properties which engine timed its work."""
    return replace(device, properties=args.to_json(_properties(device) | {"recorded by": engine}))


def _properties(device: Device) -> dict[str, Any]:
    return dict(args.parse_json(device.properties or "{}"))


@dataclass
class Context:
    options: RecordOptions
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    clock: HostClock = field(default_factory=HostClock)
    devices: dict[str, Device] = field(default_factory=dict)
    gpus: tuple[Device, ...] = ()  # all that our collector of GPU work may record, whether the job uses them or not
    thread_names: dict[int, str] = field(default_factory=dict)  # by tid; the first name seen stays
    raw_files: RawFiles = field(default_factory=RawFiles)
    gpu_gaps: Gaps = field(default_factory=Gaps)
    pauses: Pauses = field(default_factory=Pauses)
    replay_numbers: Iterator[int] = field(default_factory=itertools.count)
    captures: dict[int, Capture] = field(default_factory=dict)  # of the graphs that the next part replays
    recording: str = field(default_factory=new_recording_id)
    buffer: Buffer | None = None
    event_costs: EventCosts = field(default_factory=EventCosts)
    children_before: int = field(default_factory=workload.children_cpu_ns)  # and that of our own, such as a compiler

    stopped_at_unix: int = 0  # when the collectors were last told to stop
    machine: Machine = field(default_factory=Machine)
    collectors: dict[type, Any] = field(default_factory=dict)  # each by its class, so that one can use another

    # The session sets these. `exclusive` keeps saves and signals out while a collector works inside the job's own call.
    # `between_steps` runs an action that blocks the job, and counts its time towards neither step.
    exclusive: Callable[[], AbstractContextManager[None]] = nullcontext
    between_steps: Callable[[Callable[[], None]], None] = nothing
    on_process_group: Callable[[], None] = nothing

    def children_cpu_ns(self) -> int:
        return workload.children_cpu_ns() - self.children_before

    @contextmanager
    def own_children(self) -> Iterator[None]:
        """Do not count the processes that end in this block, such as our compilers, as the job's."""
        jobs = self.children_cpu_ns()
        try:
            yield
        finally:
            self.children_before += self.children_cpu_ns() - jobs

    def register(self, device: Device) -> Device:
        """Add to what other collectors have said of a device, and return the whole."""
        known = self.devices.get(device.name, device)
        properties = _properties(known) | _properties(device)
        self.devices[device.name] = whole = replace(
            device,
            properties=args.to_json(properties) if properties else "",
            peak_bytes_per_s=device.peak_bytes_per_s or known.peak_bytes_per_s,
            fit=device.fit or known.fit,
        )
        return whole

    def add_costs(self, measured: EventCosts) -> None:
        self.event_costs = self.event_costs.updated(measured)
        self.publish()

    def publish(self, **changes: Any) -> None:
        """Update the buffer's metadata, which is all that a reader of the buffer knows besides its records."""
        if buffer := self.buffer:
            living = {thread.native_id or 0: valid_unicode(thread.name) for thread in threading.enumerate()}
            names = list(self.thread_names.items())[-MOST_THREAD_NAMES:] + list(living.items())[-MOST_THREAD_NAMES:]
            notes = tuple((note.reason, note.count, note.detail) for note in self.diagnostics.freeze())
            costs = tuple(self.event_costs.known().items())
            buffer.update(thread_names=tuple(dict(names).items()), notes=notes, event_costs=costs, **changes)

    def catch_up(self, seconds: float) -> None:
        """Bring the buffer's file up to date, and wait at most this long for that."""
        if buffer := self.buffer:
            self.publish()
            buffer.catch_up(seconds)

    @contextmanager
    def relying_on_torch(self, purpose: str) -> Iterator[None]:
        """Guard a block, or as a decorator a function, that uses private names which a later torch may lack."""
        try:
            yield
        except Exception as error:
            handlers.reraise_if_the_jobs(error)
            self.diagnostics.add(Reason.TORCH_FEATURE_MISSING, detail=f"{purpose} ({error})")

    def name_thread(self, thread: threading.Thread) -> int:
        """Remember a thread's name, and return its tid."""
        # After a fork, Python before 3.13 keeps the parent's number.
        tid = threading.get_native_id() if thread.ident == threading.get_ident() else thread.native_id or 0
        self.thread_names.setdefault(tid, valid_unicode(thread.name))
        return tid

    def track_of(self, tid: int, suffix: str = "") -> Track:
        if tid not in self.thread_names:
            self.thread_names[tid] = _native_name(tid)
        return thread_track(tid, self.thread_names.get(tid, ""), suffix)


def _native_name(tid: int) -> str:
    """Return the name that a library gave its thread, such as pt_autograd_0. Others have the process's."""
    try:
        name, inherited = (Path(f"/proc/self/{task}comm").read_text(errors="replace") for task in (f"task/{tid}/", ""))
    except OSError:  # it has ended
        return ""
    return "" if name == inherited else name.strip()
