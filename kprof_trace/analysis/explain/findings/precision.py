"""Matrix products and convolutions run in more bits than the hardware is fast at."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kprof_trace.analysis.explain.candidates import Candidate, Evidence, short, with_faster_work
from kprof_trace.analysis.explain.graph.part_graph import PartGraph
from kprof_trace.analysis.explain.rule import Context, Finding, Rule, Text
from kprof_trace.knowledge import costs, hardware
from kprof_trace.knowledge.categories import Category
from kprof_trace.model.columns import Column, Rows, groups
from kprof_trace.model.fields import Field
from kprof_trace.model.timeline import Device

_TENSOR_CORE_SHARE = 0.5  # of the tensor cores' theoretical speed-up, that a kernel is assumed to gain
_LEAST_SPEED_UP = 2  # of 16 bits over float32, on any GPU with tensor cores
_FLOAT32_SHARE_OF_PEAK = 0.6
_SLOWEST_FUNCTION = 4  # in float32, over a plain sum of as many bytes
_LARGE_BYTES = 256 << 10  # below this, much of an operator's time is the call
_MIN_FLOPS_PER_BYTE = 4
_MIN_KERNEL_NS = 5_000  # no kernel is assumed to get shorter than this
_FLOAT64, _FLOAT32, _SOME_FLOAT32 = "float64", "float32", "some float32"


@dataclass
class Precision(Evidence):
    has_tf32: bool = False  # and it is faster than float32
    lacks_bfloat16: bool = False
    is_listed: bool = False  # the GPU's peaks are known


class PrecisionRule(Rule[Precision]):
    id = "precision"
    kind = "compute"
    fix = "autocast"
    supersedes = ("low-utilization",)

    def detect(self, graph: PartGraph) -> Iterator[Candidate[Precision]]:
        """Without shapes, a kernel's name may still show its precision."""
        index, work, part = graph.host.index, graph.work, graph.host.part
        by_name = part.convert_texts(costs.precision_in_name, work.name)
        precision = np.where(work.precision > 0, work.precision, by_name)
        for number, members in groups(work.device):
            device, is_gpu = index.rank.device(index.device_names[number]), work.task[members[0]] >= 0
            doubles, floats = (members[precision[members] == part.pool.intern(name)] for name in ("fp64", "fp32"))
            yield from _to_float32(graph, doubles, members, device if is_gpu else None)
            # Tensor cores do nothing for a product that waits for memory, such as one with a single row.
            floats = floats[(work.flops[floats] < 0) | (work.flops[floats] > _MIN_FLOPS_PER_BYTE * work.bytes[floats])]
            if is_gpu and len(floats) and hardware.has_tensor_cores(device):
                halves = np.isin(
                    precision[members], [part.pool.intern(name) for name in ("fp16", "bf16", "fp8", "fp4")]
                )
                yield from _to_tensor_cores(graph, floats, device, is_mixed=bool(halves.any()))

    def fix_of(self, found: Finding[Precision], context: Context) -> str | None:
        return {_FLOAT32: self.fix, _SOME_FLOAT32: "tf32" if found.evidence.has_tf32 else None}.get(found.subject)

    def describe(self, found: Finding[Precision], context: Context) -> Text:
        seen = found.evidence
        evidence = f"{seen.took('kernel' if context.gpus else 'operator')}, chiefly in {short(seen.example)}."
        if found.subject == _FLOAT64:
            return Text(
                "The job computes in float64",
                evidence,
                "Use float32, unless the results need more. Tensors that come from NumPy are float64 by default.",
                assumes="the products run at the usual rate for float32, and other float64 work is twice as fast",
                code="model, x = model.float(), x.float()",
            )
        assumes = (
            "they gain half of the tensor cores' theoretical speed-up" if seen.is_listed else "they run twice as fast"
        )
        tf32 = 'torch.set_float32_matmul_precision("high")'
        if found.subject == _SOME_FLOAT32:
            advice = "The job's other products are in 16 bits or fewer. Cast these too"
            advice += ", or allow TF32 for them." if seen.has_tf32 else "."
            title = "Some float32 matmuls leave the tensor cores idle"
            return Text(title, evidence, f"{advice} Check the accuracy.", assumes, code=tf32 if seen.has_tf32 else None)
        advice = "Use 16 bits, with a GradScaler for training." if seen.lacks_bfloat16 else "Use 16 bits."
        if seen.has_tf32:
            advice += f" {tf32} gains less, but changes less."
        code = f'with torch.autocast("cuda", torch.{"float16" if seen.lacks_bfloat16 else "bfloat16"}): ...'
        title = "Float32 matmuls leave the tensor cores idle"
        return Text(title, evidence, f"{advice} Check the accuracy.", assumes, code=code if context.is_torch else None)


def _to_tensor_cores(graph: PartGraph, chosen: Rows, device: Device, is_mixed: bool) -> Iterator[Candidate[Precision]]:
    gpu, work, major = hardware.gpu_of(device), graph.work.take(chosen), hardware.compute_capability(device)[0]
    seen = Precision(
        has_tf32=gpu.tf32 > 1.5 * gpu.fp32 if gpu else major >= 8, lacks_bfloat16=not gpu.bf16 if gpu else major == 7
    )
    speed_up: float = _LEAST_SPEED_UP
    if gpu and gpu.fp32:
        seen.is_listed = True
        peak = gpu.tf32 if is_mixed and seen.has_tf32 else gpu.fp16
        speed_up = max(peak / gpu.fp32 * _TENSOR_CORE_SHARE, min(peak / gpu.fp32, 1.5))
    memory_bound_ns = work.bytes / 2 / (graph.host.index.hints.peak_bandwidth(device) or np.inf) * 1e9
    floor = np.maximum(memory_bound_ns, _MIN_KERNEL_NS) / work.time
    return with_faster_work(
        graph, chosen, np.clip(floor, 1 / speed_up, 1), seen, _SOME_FLOAT32 if is_mixed else _FLOAT32
    )


def _without_slow_paths(graph: PartGraph, chosen: Rows) -> Column:
    """On a CPU a few functions, such as GELU, can take tens of times as long in float64 as in float32."""
    work = graph.work.take(chosen)
    is_elementwise = (work.category == Category.ELEMENTWISE) & (work.bytes >= _LARGE_BYTES)
    if not is_elementwise.any():
        return np.ones(len(work))
    ns_per_byte = work.time / np.maximum(work.bytes, 1)
    slowest = _SLOWEST_FUNCTION * np.quantile(ns_per_byte[is_elementwise], 0.25)
    return np.where(is_elementwise, slowest / 2 / ns_per_byte, 1)


def _to_float32(graph: PartGraph, products: Rows, every: Rows, gpu: Device | None) -> Iterator[Candidate[Precision]]:
    """Other float64 work moves twice the bytes. A product's gain depends on how many float64 units the GPU has."""
    work, part = graph.work, graph.host.part
    dtypes = work.take(every).field(part, Field.INPUT_DTYPES)
    is_double = part.map_texts(dtypes, lambda listed: listed.startswith('["double"'), bool)
    is_list = part.map_texts(dtypes, lambda listed: listed.startswith('["TensorList"'), bool)
    if 2 * work.time[every[is_double]].sum() > work.time[every].sum():  # torch records no dtype for a list
        is_double |= is_list
    chosen = np.union1d(products, every[is_double]) if len(products) else products
    factor, is_product = np.full(len(chosen), 0.5), np.isin(chosen, products)
    if gpu is None:
        factor = np.minimum(factor, _without_slow_paths(graph, chosen))
    else:
        factor[is_product] = 1 / 16 if hardware.is_slow_at_float64(gpu) else 0.5
        if peak := graph.host.index.hints.peak_flops(gpu, "fp32"):
            at_peak = work.flops[chosen] / (peak * _FLOAT32_SHARE_OF_PEAK) * 1e9 / work.time[chosen]
            factor = np.where(is_product & (at_peak > 0), np.clip(at_peak, factor / 4, 1), factor)
        factor = np.maximum(factor, np.minimum(_MIN_KERNEL_NS / work.time[chosen], 1))
    return with_faster_work(graph, chosen, factor, Precision(), _FLOAT64)
