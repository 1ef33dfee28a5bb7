"""Each finding about wasted work, with its saving by separate arithmetic, and a near miss that must not raise it."""

import pytest
import torch

import kprof_trace as kp
from benchmarks import wasted
from kprof_trace.knowledge.categories import category_of
from tests.analysis.invented import Job, ids
from tests.support import needs_a_quiet_moment

pytestmark = pytest.mark.usefixtures("free_profiler")
STEPS, STEP = 8, 400  # the CPU needs 400 µs for each, and runs ahead
GEMM = "ampere_bf16_s16816gemm_bf16_128x128_tn"


def gpu(name="NVIDIA A100-SXM4-80GB", **properties):
    return {"deviceProperties": [{"id": 0, "name": name, **properties}]}


def shapes(*dims, dtype="c10::BFloat16"):
    return {"Input Dims": list(dims), "Input type": [dtype] * len(dims)}


def job_of(calls_of_step, within=None):
    """Each call is an operator or None, a kernel, its time, and optionally a dict of arguments for each of the two."""
    job, free = Job(), 0
    for number, start in enumerate(job.steps([STEP] * STEPS)):
        calls = calls_of_step(number) if callable(calls_of_step) else calls_of_step
        if within:
            job.add(within, start + 30, STEP - 40, "user_annotation")
        for place, (operator, kernel, time, *arguments) in enumerate(calls):
            of_operator, of_kernel = [*arguments, {}, {}][:2]
            at = start + 5 + 30 * place
            if operator:
                job.add(operator, at, 20, **of_operator)
            call = "cudaMemcpyAsync" if "Memcpy" in kernel else "cudaLaunchKernel"
            free = job.run(kernel, at + 5, max(free, at + 15), time, call, **of_kernel)
    return job


def finding(tmp_path, wanted, job, **members):
    found = job.explain(tmp_path, **(members or gpu()))
    assert "healthy" not in found["verdict"]
    kp.load(job.save(tmp_path, **(members or gpu()))).save(tmp_path / "saved.pftrace")
    assert kp.explain(tmp_path / "saved.pftrace").to_dict()["findings"] == found["findings"]
    return next((one for one in found["findings"] if one["id"] == wanted), None)


def per_step(one):
    return one["saving_ns_per_step"] / 1000


def attention(first="aten::bmm", last="aten::bmm", with_shapes=False):
    dims = (
        (shapes([64, 1024, 64], [64, 64, 1024]), shapes([64, 1024, 1024], [64, 1024, 64])) if with_shapes else ({}, {})
    )
    between = [("aten::mul", "elementwise_kernel", 500), ("aten::_softmax", "cunn_SoftMaxForward", 1500)]
    return [(first, GEMM, 400, dims[0]), *between, (last, GEMM, 400, dims[1]), ("aten::mm", GEMM, 900)]


def test_attention(tmp_path):
    by_names = finding(tmp_path, "attention", job_of(attention()))
    assert per_step(by_names) == pytest.approx(2000) and "scaled_dot_product_attention(" in by_names["code"]
    fused = 2 * 2 * 64 * 1024 * 1024 * 64 / (312e12 / 2) * 1e6
    by_shapes = finding(tmp_path, "attention", job_of(attention(with_shapes=True)))
    assert per_step(by_shapes) == pytest.approx(2800 - fused, rel=0.01)
    by_kernels = finding(tmp_path, "attention", job_of([(None, *call[1:]) for call in attention()]))
    assert per_step(by_kernels) == pytest.approx(2000)
    routing = [(None, GEMM, 400), (None, "softmax_warp_forward", 300), (None, "gatherTopK", 300), (None, GEMM, 400)]
    assert not finding(tmp_path, "attention", job_of(routing))
    assert not finding(tmp_path, "attention", job_of(attention("aten::mm", "aten::mm")))  # a gate between two layers


def test_attentions_backward_pass_and_its_math_back_end(tmp_path):
    product, softmax = ("aten::bmm", GEMM, 400), ("aten::_softmax_backward_data", "cunn_SoftMaxBackward", 2000)
    found = finding(
        tmp_path, "attention", job_of([product, product, softmax, product, product, ("aten::mm", GEMM, 900)])
    )
    assert per_step(found) == pytest.approx(3600 - 1.25 * 1600) and "8 backward" in found["evidence"]
    job = job_of(attention())
    for number in range(STEPS):
        job.add("aten::_scaled_dot_product_attention_math", STEP * number + 2, 120)
    found = finding(tmp_path, "attention", job)
    assert "math back end" in found["title"] and found["fix"] is None


def test_optimizer(tmp_path):
    calls = [
        ("aten::mm", GEMM, 3000),
        *(
            (f"aten::_foreach_{name}", "multi_tensor_apply_kernel", 400)
            for name in ("mul_", "lerp_", "sqrt", "div_", "addcdiv_")
        ),
    ]
    found = job_of(calls, "Optimizer.step#AdamW.step").explain(tmp_path, **gpu())
    assert ids(found) == ["optimizer"] and per_step(found["findings"][0]) == pytest.approx(2000 - 400 * 7 / 4)
    assert "torch.optim.AdamW(" in found["findings"][0]["code"]
    assert [(row["category"], row["share"]) for row in found["categories"]] == [("matmul", 0.6), ("optimizer", 0.4)]
    assert not finding(tmp_path, "optimizer", job_of(calls, "Optimizer.step#Lion.step"))
    fused = [calls[0], ("aten::_fused_adamw_", "multi_tensor_apply_kernel<FusedAdamMathFunctor>", 2000)]
    assert not finding(tmp_path, "optimizer", job_of(fused, "Optimizer.step#AdamW.step"))


@pytest.mark.parametrize(
    ("kernel", "members", "saving"),
    [
        ("ampere_sgemm_128x64_nn", gpu(), 8000 * 7 / 8),
        ("ampere_sgemm_128x64_nn", gpu("NVIDIA RTX PRO 6000", computeMajor=12), 4000),
        ("Cijk_Ailk_Bljk_SB_MT64x64x16", gpu("AMD Instinct MI300X"), 6000),
        ("volta_dgemm_64x64_nn", gpu("NVIDIA GeForce RTX 3080"), 7500),
        ("maxwell_sgemm_128x64_nn", gpu("NVIDIA GeForce GTX 1080", computeMajor=6), 0),
        ("void implicit_convolve_sgemm<__half, 128>", gpu(), 0),
        ("sm80_xmma_gemm_f32f32_tf32f32_f32_nn", gpu(), 0),
    ],
)
def test_precision(tmp_path, kernel, members, saving):
    found = finding(tmp_path, "precision", job_of([(None, kernel, 8000)]), **members)
    assert (per_step(found) if found else 0) == pytest.approx(saving, rel=0.01)


def test_autocast_is_not_advised_where_it_is_in_use(tmp_path):
    found = finding(tmp_path, "precision", job_of([("aten::mm", GEMM, 4000), ("aten::mm", "ampere_sgemm_32x32", 2000)]))
    assert found["fix"] == "tf32" and "autocast" not in found["advice"] + found["code"]


def test_layout(tmp_path):
    convolution = ("aten::cudnn_convolution", "sm80_xmma_fprop_implicit_gemm_f16f16", 2000)
    converting = [("aten::miopen_convolution", "batched_transpose_32x32_half", 700), convolution]
    assert per_step(finding(tmp_path, "layout", job_of(converting))) == pytest.approx(700, rel=0.01)
    volumes = [
        ("aten::cudnn_convolution", "nchwToNhwcKernel", 700, shapes([2, 8, 64, 64, 64], [8, 8, 3, 3, 3])),
        convolution,
    ]
    assert "torch.channels_last_3d" in finding(tmp_path, "layout", job_of(volumes))["code"]
    assert not finding(tmp_path, "layout", job_of([("aten::copy_", "batched_transpose_32x32_half", 700), convolution]))


def test_alignment(tmp_path):
    def product(width, kernel, time):
        return job_of([("aten::mm", kernel, time, shapes([4096, 768], [768, width]))])

    found = finding(tmp_path, "alignment", product(50257, "cutlass_75_tensorop_bf16_s1688gemm_bf16_nn_align1", 5000))
    assert per_step(found) == pytest.approx(5000 - 2 * 4096 * 768 * 50257 / (0.6 * 312e6), rel=0.01)
    assert found["code"].startswith("width = 50304")
    assert not finding(tmp_path, "alignment", product(50257, GEMM, 1500))
    assert not finding(tmp_path, "alignment", product(50304, GEMM, 5000))
    unknown = finding(tmp_path, "alignment", job_of([(None, "cutlass_80_tensorop_f16_s16816gemm_f16_tn_align2", 5000)]))
    assert unknown["saving_ns"] is None


def copying(time, stream=7):
    where = {"cat": "gpu_memcpy", "bytes": 24_000 * time, "stream": stream}
    return job_of([("aten::copy_", "Memcpy HtoD (Pinned -> Device)", time, {}, where), ("aten::mm", GEMM, 3000)])


def test_copies(tmp_path):
    assert finding(tmp_path, "serial-copy", copying(2000))["saving_ns"] == pytest.approx(STEPS * 2_000_000, rel=0.01)
    assert not finding(tmp_path, "copy-volume", copying(2000))
    assert not finding(tmp_path, "serial-copy", copying(2000, stream=9))
    assert ids(copying(90_000).explain(tmp_path, **gpu())) == ["copy-volume"]


@pytest.mark.parametrize("inside", [True, False])
def test_autotuning(tmp_path, inside):
    job = Job()
    for at in job.steps([7200] * 4):
        job.add(
            "aten::cudnn_convolution" if inside else "benchmark", at, 6200, "cpu_op" if inside else "user_annotation"
        )
        for trial in (at + 10, at + 3100):
            job.call("cudaEventSynchronize", trial + 10, job.run("fprop", trial, trial + 12, 3000) + 5)
            job.call("cudaEventElapsedTime", trial + 3020, trial + 3022)
        job.call("cudaDeviceSynchronize", at + 6200, job.run("fprop", at + 6180, at + 6192, 1000) + 4)
    found = job.explain(tmp_path)
    assert ("autotuning" in ids(found)) == inside
    assert not inside or (ids(found), per_step(found["findings"][0])) == (["autotuning"], pytest.approx(6120, rel=0.01))


@pytest.mark.parametrize("blocks", [True, False])
def test_launch_blocking(tmp_path, blocks):
    job = Job()
    for start in job.steps([3000] * 4):
        for at in range(start, start + 3000, 150):
            job.run("gemm", at, at + 8, 100, "hipLaunchKernel", call_time=110 if blocks else 5)
    found = job.explain(tmp_path)
    assert (ids(found) == ["launch-blocking"]) == blocks and ("launch-blocking" in ids(found)) == blocks
    assert not blocks or per_step(found["findings"][0]) == pytest.approx(20 * 50, rel=0.05)


@pytest.mark.parametrize(("call", "wanted"), [("cudaHostAlloc", "pinned-allocation"), ("cudaMalloc", "allocator")])
def test_allocations(tmp_path, call, wanted):
    job = Job()
    for at in job.steps([4000] * 4):
        (
            job.call(call, at, at + 3000),
            job.call("cudaDeviceSynchronize", at + 3020, job.run("gemm", at + 3005, at + 3015, 980) + 2),
        )
    first = job.explain(tmp_path)["findings"][0]
    assert (first["id"], per_step(first)) == (wanted, 3000) and "empty_cache" not in first["advice"]


def test_slowdown(tmp_path):
    def job(time_of, rows_of=lambda _: 4096):
        return job_of(
            lambda number: [("aten::bmm", GEMM, time_of(number), shapes([8, rows_of(number), 4096], [8, 4096, 4096]))]
        )

    def slows(number):
        return 12_000 if number >= 4 else 8000

    assert finding(tmp_path, "slowdown", job(slows))["saving_ns"] == 4 * 4_000_000
    assert not finding(tmp_path, "slowdown", job(slows, lambda number: 6144 if number >= 4 else 4096))
    assert not finding(tmp_path, "slowdown", job(lambda number: 12_000 if number % 2 else 8000))


def test_growing_work(tmp_path):
    table = ("aten::add", "elementwise_kernel", 5, shapes([1, 1, 4096]))

    def generating(activations):
        def calls(number):
            rows = 64 * (number + 1)
            norm = ("aten::native_layer_norm", "layer_norm_kernel", 100, shapes(activations(rows)))
            return [("aten::mm", GEMM, 1000 + 500 * (number + 1), shapes([rows, 4096], [4096, 4096])), norm, table]

        return job_of(calls)

    found = finding(tmp_path, "growing-work", generating(lambda rows: [1, rows, 4096]))
    assert per_step(found) == pytest.approx(500 * (STEPS - 1) / 2, rel=0.01)
    assert not finding(tmp_path, "growing-work", generating(lambda rows: [rows, 1, 4096]))  # it is the batch that grows


@pytest.mark.parametrize("mask", [[8, 1, 256, 256], [1, 1, 256, 256]])
def test_padding(tmp_path, mask):
    lookup = ("aten::embedding", "indexSelectLargeIndex", 900, shapes([30000, 64], [8, 256]))
    found = finding(
        tmp_path, "padding", job_of([lookup, ("aten::add", "elementwise_kernel", 900, shapes([8, 4, 256, 256], mask))])
    )
    assert bool(found) == (mask[0] == 8)


def test_fixes_together_save_less_than_their_sum(tmp_path):
    """The CPU needs 400 µs a step, and either fix alone takes 400 µs from a step of 1,000."""
    converting = ("aten::cudnn_convolution", "nchwToNhwcKernel", 400)
    report = kp.explain(
        job_of([converting, ("ncclAllReduce", "ncclDevKernel_AllReduce", 400), ("aten::mm", GEMM, 200)]).save(tmp_path)
    )
    found = report.to_dict()
    assert [round(per_step(one), -1) for one in found["findings"]] == [400, 400]
    assert found["combined_saving_ns_per_step"] == pytest.approx(600_000, rel=0.02) and "Simulated together" in str(
        report
    )


def test_with_no_finding_it_says_where_the_time_goes(tmp_path):
    least = 2 * 8192**3 / 312e6
    report = kp.explain(job_of([("aten::mm", GEMM, 5000, shapes([8192, 8192], [8192, 8192]))]).save(tmp_path, **gpu()))
    assert report.to_dict()["roofline_step_ns"] == pytest.approx(least * 1000)
    text = " ".join(str(report).split())
    assert (
        "Nothing waits." in text and f"matmul 100% (at {least / 50:.0f}% of its peak)" in text and "Checked: " in text
    )
    (group,) = kp.summarize(tmp_path / "job.json", by="category").to_dict()["groups"]
    assert (group["name"], group["self_ns"]) == ("matmul", STEPS * 5_000_000)


@pytest.mark.parametrize(
    ("operator", "kernel", "category"),
    [
        ("", "Cijk_Alik_Bljk_BBS_BH_MT64x64x64", "matmul"),
        ("", "void flash::flash_bwd_dq_kernel<Traits>(Params)", "attention"),
        ("aten::convolution_backward", "volta_sgemm_64x64_nt", "convolution"),
        ("lib::fused_experts", "topk_softmax_gating", "routing"),
        ("", "triton_poi_fused_addmm_gelu_3", "elementwise"),
        ("", "void at::native::vectorized_layer_norm_kernel<float>(int)", "norm"),
        ("", "void at::native::reduce_kernel<512, MeanOps>(ReduceOp)", "reduction"),
        ("", "void rotary_embedding_kernel<half>(int)", "elementwise"),
        ("aten::embedding", "vectorized_gather_kernel", "embedding"),
        ("", "void fbgemm_gpu::_offsets_range_cuda_kernel<long>(long)", "other"),
        ("", "void at::native::elementwise_kernel<128, at::native::direct_copy_kernel_cuda>(int)", "copy"),
        ("", "my_kernel", "other"),
    ],
)
def test_categories(operator, kernel, category):
    assert category_of(operator, kernel).title == category


@needs_a_quiet_moment
@pytest.mark.parametrize("name", wasted.FINDINGS)
def test_a_real_model_has_the_finding_until_it_is_fixed(name):
    with torch.random.fork_rng([]):
        assert [name in ids(wasted.explained(wasted.job(name, fixed))) for fixed in (False, True)] == [True, False]


@pytest.mark.parametrize(("freeing", "is_found"), [(8000, True), (1000, False)])
def test_memory_that_a_cpu_job_gives_back_to_the_system(tmp_path, freeing, is_found):
    job = Job()
    for at in job.steps([20_000 + freeing] * STEPS):
        job.add("aten::mm", at, 20_000)
        job.add("Optimizer.zero_grad#SGD.zero_grad", at + 20_000, freeing, "user_annotation")
    found = job.explain(tmp_path)["findings"]
    assert [(one["id"], one["fix"]) for one in found] == [("allocator", "malloc")] * is_found
    assert [per_step(one) for one in found] == [pytest.approx(freeing, rel=0.01)] * is_found


def test_a_function_that_is_slow_in_float64_gains_more_than_twofold(tmp_path):
    job, square = Job(), shapes([512, 512], [512, 512], dtype="double")
    for at in job.steps([13_000] * STEPS):
        job.add("aten::mm", at, 4000, **square)
        for place in range(4):  # 6.3 MB in 150 µs
            job.add("aten::add", at + 4000 + 150 * place, 150, **square)
        job.add("aten::gelu", at + 4600, 8400, **shapes([512, 512], dtype="double"))
    (found,) = job.explain(tmp_path)["findings"]
    # GELU moves two thirds of a sum's bytes, in half the bits, at four times the cost for each.
    assert per_step(found) == pytest.approx(2000 + 300 + 8400 - 200, rel=0.03)


def test_fused_attention_must_still_read_the_keys_and_values(tmp_path):
    """With one query, each product reads 268 MB: 155 µs at 85% of 2,039 GB/s."""
    calls = [
        ("aten::bmm", GEMM, 400, shapes([256, 1, 64], [256, 64, 8192])),
        ("aten::_softmax", "cunn_SoftMaxForward", 90, shapes([256, 1, 8192])),
        ("aten::bmm", GEMM, 400, shapes([256, 1, 8192], [256, 8192, 64])),
    ]
    assert per_step(finding(tmp_path, "attention", job_of(calls * 2))) == pytest.approx(2 * (890 - 310), rel=0.03)


@pytest.mark.parametrize(("averaged", "code"), [([8, 8, 1024, 1024], "need_weights"), ([64, 1024, 64], "scaled_dot")])
def test_only_a_mean_of_the_weights_shows_multihead_attention(tmp_path, averaged, code):
    calls = attention(with_shapes=True)
    calls[2] += (shapes([64, 1024, 1024]),)
    job = job_of([*calls, ("aten::mean", "reduce_kernel", 100, shapes(averaged))])
    assert code in finding(tmp_path, "attention", job)["code"]


def test_a_slow_shape_is_found_among_an_operators_fast_ones(tmp_path):
    fast = "aten::mm", GEMM, 550, shapes([4096, 4096], [4096, 4096])  # 137 GFLOP, or 441 µs at the peak
    slow = "aten::mm", GEMM, 5000, shapes([2048, 8192], [8192, 4096])
    found = finding(tmp_path, "low-utilization", job_of([fast] * 10 + [slow]))
    assert per_step(found) == pytest.approx(5000 - 441 / 0.6, rel=0.02)


def float32(time):
    return "aten::mm", "ampere_sgemm_128x64_nn", time, shapes([4096, 4096], [4096, 4096], dtype="float")


def test_a_copy_that_is_hidden_still_takes_its_time_once_the_kernels_are_fast(tmp_path):
    copy = "aten::copy_", "Memcpy HtoD (Pinned -> Device)", 20_000, {}, {"cat": "gpu_memcpy", "bytes": 480_000_000}
    found = job_of([copy, *[float32(7500)] * 4]).explain(tmp_path, **gpu())
    assert set(ids(found)) == {"precision", "serial-copy"}
    assert found["combined_saving_ns_per_step"] == pytest.approx(30e6, rel=0.01)


def test_two_fixes_of_one_kernel_multiply(tmp_path):
    found = job_of(lambda step: [float32(8000 if step < 4 else 16_000)]).explain(tmp_path, **gpu())
    assert set(ids(found)) == {"precision", "slowdown"}
    assert found["combined_saving_ns"] == pytest.approx(STEPS * (12e6 - 1e6), rel=0.01)


@pytest.mark.parametrize(("other", "is_found"), [("aten::mul", True), ("aten::addmm", False)])
def test_small_products_are_no_chain_that_a_compiler_could_fuse(tmp_path, other, is_found):
    job = Job()
    for at in job.steps([2000] * STEPS):
        for place in range(100):
            job.add(other if place % 2 else "aten::relu", at + 20 * place, 10)
    assert ("small-operators" in ids(job.explain(tmp_path))) == is_found


def test_the_closure_of_an_optimizers_step_is_not_its_update():
    """Lightning runs the forward and the backward pass that way."""
    model = torch.nn.Linear(256, 256)
    optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(4096, 256)
    with kp.record() as recording:
        for _ in range(4):
            optimizer.step(lambda: model(x).sum().backward()), kp.step()
    shares = {row["category"]: row["share"] for row in kp.explain(recording.trace).to_dict()["categories"]}
    assert shares["matmul"] > shares["optimizer"] > 0
