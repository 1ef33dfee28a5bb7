"""Short names of kernels: what they keep, how like ones differ, and that all reports agree on them."""

import random
import re
import time

import pytest

import kprof_trace as kp
from kprof_trace.knowledge.kernel_names import ShortNames, demangled, matches, short_name
from kprof_trace.util.text import abridged_apart
from tests.support import kernel, launch, span, write

LAMBDA = "at::native::{}(at::TensorIteratorBase&)::{{lambda()#1}}::operator()() const::{{lambda({})#1}}"
TENSILE = "Cijk_Alik_Bljk_BBS_BH_UserArgs_MT256x32x64_MI16x16x1_SN_GSU{}_WG32_8_1"
SCALE = "_ZN3ops5scaleIDF16bLi256EEEvPT_.kd"


def elementwise(functor, width=4):
    return f"void at::native::vectorized_elementwise_kernel<{width}, {functor}, std::array<char*, 3ul> >(int)"


def add(dtype, width=4):
    return elementwise(f"at::native::CUDAFunctor_add<{dtype}>", width)


def unrolled_copy(dtype):
    """The launcher's own lambda has types too, and they are not those of the data."""
    inner = LAMBDA.format("direct_copy_kernel_cuda", dtype)
    own = "int, bool" if dtype == "c10::BFloat16" else "int"
    return f"void elementwise_kernel<128, gpu_kernel_impl<{inner}>(Iter&)::{{lambda({own})#1}}>(int)"


def cutlass(rows):
    tile = f"cute::tuple<cute::C<{rows}>, cute::C<64>, cute::C<32> >"
    return f"void cutlass::device_kernel<flash::enable_sm90_or_later<flash::Attend<{tile}, 2> > >(Params)"


SYMBOLS = {
    "_Z4fillPfi": "fill(float*, int)",
    SCALE: "ops::scale<__bf16, 256>(__bf16*)",
    "_ZN3ops12_GLOBAL__N_14castIDF16_Lb1ELin2EEEvPKT_": (
        "ops::(anonymous namespace)::cast<_Float16, true, -2>(_Float16 const*)"
    ),
    "_ZN2ck3runINS_3SeqIJLi8ELi4EEEENS1_IJLi2EEEELNS_4ModeE1EEEvT0_": (
        "ck::run<ck::Seq<8, 4>, ck::Seq<2>, (ck::Mode)1>(ck::Seq<2>)"
    ),
    "_Z4eachIZ4siluR4IterEUlfE0_EvT_": "each<silu(Iter&)::{lambda(float)#2}>(silu(Iter&)::{lambda(float)#2})",
    "_Z5applyIXadL_Z4relufEEEvv": "apply<&relu(float)>()",
    "_ZN3ops4normIfEENSt9enable_ifIXgtLi1ELi0EEvE4typeEv": "ops::norm<float>()",
    "_ZN3ops4normIXplLi1ELi2EE4TileEEvv": "ops::norm<Tile>()",
    "_Zebra": "_Zebra",
}
SHORT = {
    "void vllm::rms_norm_kernel<c10::BFloat16, 8>(float*)": "rms_norm_kernel",
    "void <unnamed>::warp_sum<float, (int)6, (bool)0>(T1 *)": "warp_sum",
    "std::enable_if<((8)>(0))&&a::b<float>::ok, void>::type lib::fused_norm<float, 8>(float*)": "fused_norm",
    "void deep_ep::internode::dispatch<8>(int*)": "internode::dispatch",
    "void cut_off<float, ns::Long<1, ": "cut_off",
    SCALE: "scale",
    "loop_fusion.kd": "loop_fusion",
    add("float"): "add in vectorized_elementwise",
    elementwise(LAMBDA.format("silu_kernel", "float")): "silu in vectorized_elementwise",
    elementwise("AUnaryFunctor<float, float, float, ns::MulFunctor<float> >"): "Mul scalar in vectorized_elementwise",
    "void reduce_kernel<512, 1, ReduceOp<float, at::MeanOps<float>, unsigned int> >(int)": "Mean in reduce",
    "void multi_tensor_apply_kernel<TensorListMetadata<2>, UnaryOpFunctor<float>, Sqrt<float> >(int)": (
        "Sqrt in multi_tensor_apply"
    ),
    cutlass(128): "Attend",
    "void cutlass::Kernel2<cutlass_80_sgemm_64x64_nn>(cutlass_80_sgemm_64x64_nn::Params)": "cutlass_80_sgemm_64x64_nn",
    "_ZN7ck_tile6kentryILi1ENS_7NormFwdIDF16bEEEEvv": "NormFwd",
    TENSILE.format(1): "GEMM bf16 TN MT256x32x64",
    "sm90_xmma_gemm_f16f16_f16f32_f32_tn_n_tilesize64x64x32_warpgroupsize1x1x1_execute_kernel": (
        "sm90_xmma_gemm_f16f16_tn_n_64x64x32"
    ),
    "kernel_cutlass_kernel_RowNorm_object_at__tensorptrf32gmem_0": "RowNorm",
    "ncclDevKernel_AllGather_RING_LL(Storage<4096ul>)": "nccl AllGather_RING_LL",
}


@pytest.mark.parametrize("symbol", SYMBOLS)
def test_demangling(symbol):
    assert demangled(symbol) == SYMBOLS[symbol]


@pytest.mark.parametrize("name", SHORT)
def test_a_short_name_keeps_what_the_kernel_does(name):
    assert short_name(name) == short_name(SHORT[name]) == SHORT[name]


@pytest.mark.parametrize("name", ["", "aten::mm", "Memcpy HtoD (Host -> Device)", "triton_poi_fused_add_0", "a < b"])
def test_other_names_stay_whole(name):
    assert short_name(name) == name


@pytest.mark.parametrize(
    "details",
    [
        {add("c10::Half"): "f16", add("float", 2): "f32, arg1=2", add("float"): "f32, arg1=4"},
        {elementwise(LAMBDA.format("exp_kernel_cuda", a)): b for a, b in (("float", "f32"), ("double", "f64"))},
        {unrolled_copy("c10::BFloat16"): "bf16", unrolled_copy("float"): "f32"},
        {cutlass(128): "128x64x32", cutlass(64): "64x64x32"},
        {TENSILE.format(1): "GSU1", TENSILE.format(4): "GSU4"},
        {"void mat_q<(quant)8>(int)": "quant=8", "void mat_q<(quant)12>(int)": "quant=12"},
        {"a::do_it(int)": "a", "b::do_it(int)": "b"},
        {"do_it(int)": "param1=i32", "do_it(float)": "param1=f32"},
        {"do_it(int)": "#1", "do_it(int*)": "#2"},
    ],
)
def test_like_kernels_are_told_apart_by_what_differs(details):
    for order in (list(details), list(details)[::-1]):
        short = ShortNames(order)
        assert {name: short(name) for name in order} == {name: f"{short_name(name)}, {details[name]}" for name in order}


def test_a_pattern_matches_what_is_shown():
    for pattern in ("_ZN3ops", "scale<__bf16, 256", "^scale$", "scale, bf16"):
        assert matches(re.compile(pattern), SCALE)
    assert not matches(re.compile("scale, f32"), SCALE)


@pytest.mark.parametrize("width", [16, 22, 36])
def test_a_narrow_column_keeps_names_apart(width):
    names = [f"cutlass_80_tensorop_s1688gemm_{a}_{b}_nn_align4_and_more" for a in ("64x64", "64x32") for b in (3, 4)]
    cut = abridged_apart([*names, "direct_copy in unrolled_elementwise_kernel, f32"], width)
    assert len(set(cut.values())) == len(cut)
    assert max(map(len, cut.values())) <= width
    assert list(cut.values())[-1].endswith(", f32")


def test_every_report_has_the_same_name_for_a_kernel(tmp_path, monkeypatch):
    """The second kernel is hidden behind the first, so it is not on the critical path."""
    monkeypatch.setenv("COLUMNS", "200")
    events = [span("aten::add", 0, 20), launch(1, 1), launch(9, 2), kernel(add("float"), 30, 9000, 1)]
    path = write(tmp_path / "a.json", [*events, kernel(add("double"), 40, 5, 2, stream=8)])
    name = "add in vectorized_elementwise, f32"
    summary = kp.summarize(path, filter=name)
    assert [row["name"] for row in summary.to_dict()["kernels"]] == [add("float")]
    for report in (
        summary,
        kp.summarize(path, by="kernel"),
        kp.explain(path, details=True),
        kp.compare(path, path, filter="float"),
    ):
        assert f"  {name}  " in str(report)
    assert f"matches 1 event: {name}" in str(kp.explain(path, what_if={name: 0.5}))
    assert kp.summarize(path, ops=True).to_dict()["ops"][0]["kernels"][0]["name"] == name
    assert kp.summarize(kp.load(path).select(short_names=True)).to_dict()["kernels"][0]["name"] == name


def test_shortening_a_trace_keeps_its_categories(tmp_path):
    trace = kp.load(write(tmp_path / "a.json", [kernel("void cub::DeviceCompact<cub::ReduceByKey>(int)", 0, 5)]))
    before, after = (kp.summarize(one, by="category").to_dict() for one in (trace, trace.select(short_names=True)))
    assert after["groups"] == before["groups"]


def test_a_finding_names_a_kernel_as_the_tables_do(tmp_path):
    reduce = "void ncclDevKernel_AllReduce<{}>(int)".format
    events = [launch(1, 1), launch(9, 2), kernel(reduce("float"), 30, 9000, 1), kernel(reduce("int"), 9040, 5, 2)]
    [found] = kp.explain(write(tmp_path / "a.json", events)).to_dict()["findings"]
    assert "nccl AllReduce, f32" in found["evidence"]


def test_no_name_crashes_or_hangs():
    chance, samples = random.Random(0), [*SYMBOLS, *SHORT]
    pieces = [*"<>(),:{}[]&*# \n\0é\ud800_0159EIJLNSTXZ", "::", "S0_", "T_", "Ul", "Dp", "Li1E", "void ", "lambda"]

    def mutated():
        name = chance.choice(samples)
        for _ in range(chance.randrange(4)):
            place = chance.randrange(len(name) + 1)
            name = (
                name[:place]
                + chance.choice(pieces) * chance.choice([0, 1, 1, 70])
                + name[place + chance.randrange(3) :]
            )
        return name

    doubling = "_Z1f1AIiE" + "".join(f"S_IS{n}_S{n}_E" for n in "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ")
    starts = ["_Z", "_Z1fI", "void f<", "void elementwise<", "Cijk_Alik_Bljk_", "a_xmma_"]
    huge = [start + piece * 30_000 for start in starts for piece in ("P", "9", "1aI", "a<", "(", "a::", "A_", "(a")]
    names = {doubling, *huge, *(mutated() for _ in range(1500))}
    start = time.process_time()
    short = ShortNames(names)
    assert len(set(map(short, names))) == len(names)
    assert time.process_time() - start < 20
    assert len(demangled(doubling)) < 50_000
