"""Peak bandwidth and compute of common GPUs. A name that could mean several models with different peaks gets none."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kprof_trace.model.args import parse_json
from kprof_trace.model.timeline import Device

# All but the first two copy their figures from datasheets.
SOURCES = {
    "A": "AMD: ROCm/ROCm e396b489, docs/conceptual/gpu-arch/mi300.md",
    "D": "the bandwidth that NVIDIA's driver reports in Nsight Systems files",
    "L": "Lightning-AI/pytorch-lightning 0099032b, fabric/utilities/throughput.py",
    "S": "stas00/ml-engineering 744d01e, compute/accelerator/README.md",
    "T": "torch 2.13, _inductor/analysis/device_info.py",
    "W": "public copies of NVIDIA's GeForce whitepapers, for float32 accumulation",
    "R": "resellers' and cloud providers' product pages, and public tables of specifications",
}


class Gpu(NamedTuple):
    """Bandwidth is in GB/s and compute in dense TFLOP/s, with 0 where the model lacks it or we have no figure."""

    name: str
    pattern: str
    sources: str
    bandwidth: float
    fp32: float
    tf32: float = 0
    fp16: float = 0
    bf16: float = 0
    fp8: float = 0
    fp4: float = 0
    multiprocessors: int = 0  # fewer than this is a partition or another edition
    memory: tuple[int, int] = (0, 10**6)  # in GB, where only that tells two models apart

    @property
    def flops(self) -> Mapping[str, float]:
        precisions = ("fp32", "tf32", "fp16", "bf16", "fp8", "fp4")
        return {name: getattr(self, name) * 1e12 for name in precisions if getattr(self, name)}


GPUS = (
    Gpu("V100 SXM2", r"V100-SXM2", "LD", 898, 15.7, 0, 125, multiprocessors=80),
    Gpu("V100 PCIe", r"V100-PCIE", "LR", 900, 14, 0, 112, multiprocessors=80),
    Gpu("V100S", r"V100S-PCIE", "LR", 1134, 16.4, 0, 130, multiprocessors=80),
    Gpu("T4", r"\bT4$", "LR", 320, 8.1, 0, 65, multiprocessors=40),
    Gpu("A10", r"\bA10$", "LR", 600, 31.2, 62.5, 125, 125, multiprocessors=72),
    Gpu("A40", r"\bA40$", "LR", 696, 37.4, 74.8, 149.7, 149.7, multiprocessors=84),
    Gpu("A100 40 GB", r"\bA100.*40GB$", "LSD", 1555, 19.5, 156, 312, 312, multiprocessors=108),
    Gpu("A100 40 GB", r"\bA100-PG", "LSD", 1555, 19.5, 156, 312, 312, multiprocessors=108, memory=(39, 45)),
    Gpu("A100 80 GB SXM", r"\bA100-SXM4?-80GB$", "TSD", 2039, 19.5, 156, 312, 312, multiprocessors=108),
    Gpu("A100 80 GB SXM", r"\bA100-PG", "TSD", 2039, 19.5, 156, 312, 312, multiprocessors=108, memory=(79, 90)),
    Gpu("A100 80 GB PCIe", r"\bA100.(80GB.PCIe|PCIe.80GB)$", "TSD", 1935, 19.5, 156, 312, 312, multiprocessors=108),
    Gpu("L4", r"\bL4$", "LTR", 300, 30.3, 60, 121, 121, 242, multiprocessors=58),
    Gpu("L40", r"\bL40$", "LR", 864, 90.5, 90.5, 181, 181, 362, multiprocessors=142),
    Gpu("L40S", r"\bL40S$", "SR", 864, 91.6, 183, 362, 362, 733, multiprocessors=142),
    Gpu("H100 SXM", r"\bH100.(80GB HBM3|SXM5?(.80GB)?)$", "LSD", 3350, 66.9, 494.7, 989.4, 989.4, 1979, 0, 132),
    Gpu("H100 PCIe", r"\bH100.PCIe(.80GB)?$", "LS", 2000, 51.2, 378, 756, 756, 1513, multiprocessors=114),
    Gpu("H200 SXM", r"\bH200( SXM)?$", "S", 4800, 67, 494.5, 989, 989, 1979, multiprocessors=132),
    # Its name may give the memory of its CPU.
    Gpu("GH200 96 GB", r"\bGH200 (96|120|480)GB( HBM3)?$", "S", 4000, 67, 494.5, 989, 989, 1979, 0, 132, (0, 120)),
    Gpu("GH200 144 GB", r"\bGH200 144GB? HBM3e$", "S", 4800, 67, 494.5, 989, 989, 1979, multiprocessors=132),
    Gpu("H20", r"\bH20$", "R", 4000, 44, 74, 148, 148),
    Gpu("B200", r"\bB200$", "S", 8000, 80, 1125, 2250, 2250, 4500, 9000, multiprocessors=148),
    Gpu("B300", r"\bB300( SXM6( [AP]C)?)?$", "SR", 8000, 80, 1125, 2250, 2250, 4500, multiprocessors=148),
    Gpu("GB200", r"\bGB200$", "S", 8000, 80, 1250, 2500, 2500, 5000, 10000, multiprocessors=148),
    Gpu("GB300", r"\bGB300$", "SR", 8000, 80, 1250, 2500, 2500, 5000, 15000, multiprocessors=148),
    Gpu("RTX 3090", r"RTX 3090$", "LW", 936, 35.6, 35.6, 71.2, 71.2),
    Gpu("RTX 4090", r"RTX 4090$", "LWD", 1008, 82.6, 82.6, 165.2, 165.2, 330.3),
    Gpu("RTX 5090", r"RTX 5090$", "W", 1792, 104.8, 104.8, 209.5, 209.5, 419),
    Gpu("MI210", r"\bMI210$", "T", 1600, 45.3, 0, 181, 181),
    # A process sees each of their two dies as a device. The source has no float32 rate for their matrix cores.
    Gpu("MI250X, one die", r"\bMI250X$", "S", 1640, 0, 0, 191.5, 191.5),
    Gpu("MI250, one die", r"Instinct MI250$", "S", 1640, 0, 0, 181, 181),
    Gpu("MI300A", r"\bMI300A( Accelerator)?$", "T", 5300, 122.6, 490.3, 980.6, 980.6, 1961.2, multiprocessors=228),
    Gpu("MI300X", r"\bMI300X( VF| OAM)?$", "AT", 5300, 163.4, 653.7, 1307.4, 1307.4, 2614.9, multiprocessors=304),
    Gpu("MI325X", r"\bMI325X( VF| OAM)?$", "SR", 6000, 163.4, 653.7, 1307, 1307, 2610, multiprocessors=304),
    Gpu("MI350X", r"\bMI350X( VF| OAM)?$", "TS", 8000, 144.2, 0, 2309.6, 2309.6, 4614, multiprocessors=256),
    Gpu("MI355X", r"\bMI355X( VF| OAM)?$", "S", 8000, 157.3, 0, 2500, 2500, 5000, multiprocessors=256),
)
# GB/s in each direction, for the models whose boards join every pair of GPUs. Any other has at least its PCIe.
# The figures are from stas00/ml-engineering 0030e63f, network/README.md.
_NVLINK = {r"A100-(SXM|PG)": 300, r"H100.(80GB HBM3|SXM)|\bH200( SXM)?$": 450, r"\bG?B[23]00\b": 900}


@functools.lru_cache(maxsize=256)
def gpu_of(device: Device) -> Gpu | None:
    properties = parse_json(device.properties or "{}")
    memory, multiprocessors = (_number(properties, key) for key in ("totalGlobalMem", "numSms"))
    for gpu in GPUS:
        is_full_gpu = not 0 < multiprocessors < gpu.multiprocessors
        has_its_memory = gpu.memory[0] <= memory / 1e9 < gpu.memory[1]
        if is_full_gpu and has_its_memory and re.search(gpu.pattern, device.model.strip(), re.IGNORECASE):
            return gpu
    return None


def compute_capability(device: Device) -> tuple[float, float]:
    """Return the major and the minor version, with 0 for unknown. AMD's GPUs report their gfx version here."""
    properties = parse_json(device.properties or "{}")
    return _number(properties, "computeMajor"), _number(properties, "computeMinor")


def has_tensor_cores(device: Device) -> bool:
    """NVIDIA has them from compute capability 7 on, but not in GTX cards. AMD's have since MI100 and RDNA 3."""
    if re.search(r"GTX|Quadro [KMP]\d|MI[256]\d\b|RX [56]\d{2,3}\b|Vega|Radeon VII", device.model):
        return False
    by_name = re.search(r"RTX|Instinct|\bG?[ABHLTV]\d{1,3}[A-Z]?\b", device.model)
    return bool(gpu_of(device) or compute_capability(device)[0] >= 7 or by_name)


def is_amd(device: Device) -> bool:
    return re.search(r"AMD|Instinct|Radeon|\bMI\d|gfx\d", device.model) is not None


def is_slow_at_float64(device: Device) -> bool:
    """GPUs that are made for graphics or inference run float64 at a 32nd or a 64th of the float32 rate."""
    by_name = re.search(r"GeForce|RTX|Radeon|\b(T4|L4|L40S?|A10G?|A40|G?B300)\b", device.model)
    return bool(by_name) or compute_capability(device) in ((7, 5), (8, 6), (8, 9), (12, 0))


def pinned_bytes_per_s(device: Device) -> float:
    """Return a cautious rate for copies of pinned memory: three quarters of sixteen lanes of PCIe 4, or of PCIe 3.

    Data centres' GPUs have PCIe 4 or better from Ampere on, which also brought bfloat16.
    """
    gpu, major = gpu_of(device), compute_capability(device)[0]
    return 24e9 if (gpu.bf16 if gpu else major >= 8) else 12e9


class Link(NamedTuple):
    name: str
    bytes_per_s: float  # in each direction, for one GPU


def link_between(devices: Sequence[Device]) -> Link | None:
    """Return the link that joins any two of these GPUs, if they are in one machine and their model settles it."""
    gpu, *others = set(map(gpu_of, devices))
    if gpu is None or others or is_amd(devices[0]):
        return None
    rate = next((rate for pattern, rate in _NVLINK.items() if re.search(pattern, devices[0].model.strip())), None)
    return Link("NVLink", rate * 1e9) if rate else Link("PCIe", pinned_bytes_per_s(devices[0]))


def _number(properties: object, key: str) -> float:
    value = properties.get(key) if isinstance(properties, dict) else None
    return value if isinstance(value, int | float) and 0 < value < 2**63 else 0
