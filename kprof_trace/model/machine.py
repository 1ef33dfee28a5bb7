"""The counters in which a recording keeps the state of its machine."""

from __future__ import annotations

from enum import Enum

from kprof_trace.model.columns import Mask
from kprof_trace.model.part import Part
from kprof_trace.model.tracks import Role, Track, device_track, gpu_name

_GROUP = "Machine"


class Gauge(Enum):
    """Each has a track's name and unit, which are saved in traces. The member's own name is saved in buffers."""

    CORES = "cores allowed", "cores"
    QUOTA = "CPU quota", "cores"
    THROTTLED = "periods throttled by the quota", "%"
    USED = "CPU of this process", "cores"
    CHILDREN = "CPU of its child processes", "cores"
    OTHERS = "CPU of other processes", "cores"
    STOLEN = "CPU taken by the hypervisor", "cores"
    IDLE = "idle cores", "cores"
    BUSY_THREADS = "busy threads", "threads"
    WAITING = "threads waiting for a core", "threads"
    MAIN_RUNNING = "main thread on a core", "%"
    MAIN_WAITING = "main thread waiting for a core", "%"
    FAULTS = "page faults", "/s"
    MAJOR_FAULTS = "page faults that read the disk", "/s"
    RESIDENT = "resident memory", "bytes"
    MEMORY_LIMIT = "memory limit", "bytes"

    GPU_BUSY = "GPU utilization", "%", True
    SM_CLOCK = "SM clock", "MHz", True
    MEMORY_CLOCK = "memory clock", "MHz", True
    POWER = "power", "W", True
    TEMPERATURE = "temperature", "°C", True
    POWER_CAP = "throttled by the power cap", "", True
    HEAT = "throttled by heat", "", True
    POWER_BRAKE = "throttled by the power brake", "", True
    HARDWARE_SLOWDOWN = "throttled by a hardware slowdown", "", True
    CLOCK_SETTING = "throttled by a clock setting or policy", "", True
    OTHER_PROCESSES = "other processes", "processes", True

    def __init__(self, title: str, unit: str, is_of_gpu: bool = False) -> None:
        self.title, self.unit, self.is_of_gpu = title, unit, is_of_gpu

    def track(self, gpu: int = 0) -> Track:
        if self.is_of_gpu:
            return device_track(gpu_name(gpu), self.title, Role.COUNTER, self.unit)
        return Track(_GROUP, self.title, Role.COUNTER, unit=self.unit)


THROTTLES = (Gauge.HEAT, Gauge.POWER_BRAKE, Gauge.HARDWARE_SLOWDOWN, Gauge.POWER_CAP, Gauge.CLOCK_SETTING)
# A part in which one of these is always zero has no track for it.
SHOWN_IF_ANY = frozenset([Gauge.CHILDREN, Gauge.STOLEN, Gauge.MAJOR_FAULTS, Gauge.OTHER_PROCESSES, *THROTTLES])
_BY_TITLE = {gauge.title: gauge for gauge in Gauge}


def gauge_of(track: Track) -> Gauge | None:
    gauge = _BY_TITLE.get(track.name) if track.role == Role.COUNTER else None
    return gauge if gauge and (track.on_device if gauge.is_of_gpu else track.group == _GROUP) else None


def is_gauge(track: Track) -> bool:
    return gauge_of(track) is not None


def are_readings(part: Part) -> Mask:
    """Mark the counters' samples that are of the machine, and not the job's own."""
    return part.map_tracks(is_gauge, bool)[part.samples.track]
