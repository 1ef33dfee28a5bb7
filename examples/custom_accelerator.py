"""Put an accelerator with its own clock on the timeline, beside the host's ranges."""

import time

import kprof_trace as kp


def npu_clock() -> int:
    """Stand in for the device's timer, which starts elsewhere and runs 50 ppm fast."""
    return round(time.perf_counter_ns() * 1.00005) - 7_000_000_000


def run(seconds: float) -> tuple[int, int]:
    start = npu_clock()
    time.sleep(seconds)
    return start, npu_clock()


with kp.record("npu.pftrace") as recording:
    recording.add(kp.DeviceEvent("NPU:0", properties={"name": "Example NPU"}, peak_bytes_per_s=8e9))
    for layer in range(3):
        recording.add(kp.ClockSample("NPU:0", npu_clock(), time.perf_counter_ns()))
        with kp.annotate(f"layer {layer}"):
            load = kp.CopyEvent("NPU:0", "load weights", *run(0.001), bytes=4 << 20)
            gemm = kp.KernelEvent("NPU:0", "gemm", *run(0.003), bytes=12 << 20, flops=2 << 30)
            recording.add(kp.GraphEvent([load, gemm], deps=[[], [0]], name="linear"))
        recording.step()
