"""Which kernels communicate."""

import pytest

import kprof_trace as kp
from tests.support import kernel, write

COMMUNICATION = [
    "void ep::internode::dispatch<4>(int4*)",
    "void uccl::internode_ll::combine<false, 3>(void*)",
    "void other::intranode::notify_dispatch<8>(int*)",
    "void moe::cached_notify<8>(int*)",
    "EpDispatchInterNodeKernel",
    "void hybrid_ep::dispatch_kernel<int>(int)",
    "triton_one_shot_all_reduce",
    "ncclDevKernel_Generic",
]
COMPUTE = [
    "small_reduce_kernel",
    "cub::BlockAllReduce",
    "softmax_warp_all_reduce",
    "triton_poi_fused__to_copy_all_gather_into_tensor_0",
    "triton_red_fused_add_all_reduce_mean_mul_rsqrt_1",
    "triton_poi_fused_all_to_all_single_index_2",
    "void flash::flash_fwd_splitkv_combine_kernel<int>(int)",
    "void cub::DispatchScan<int>(int)",
    "void step::combine<int>(int)",
    "void at::native::prep_dispatch(int)",
]


@pytest.mark.parametrize("name", COMMUNICATION + COMPUTE)
def test_a_kernels_kind_follows_its_name(tmp_path, name):
    summary = kp.summarize(write(tmp_path / "in.json", [kernel(name, 100, 400), kernel("gemm", 200, 1000, stream=9)]))
    (device,) = summary.to_dict()["devices"]
    assert (device["comm_ns"], device["overlap_ns"]) == ((400_000, 300_000) if name in COMMUNICATION else (0, 0))


def test_a_fused_kernel_is_no_evidence_of_clocks(tmp_path):
    ends = [1000, 2700, 3100, 5900, 9000, 9400]
    for rank in (0, 1):
        write(tmp_path / f"rank{rank}.json", [kernel(COMPUTE[1], end + 777 * rank, 50) for end in ends])
    ranks = kp.merge(tmp_path).table("ranks")
    assert (list(ranks["method"]), list(ranks["shift_ns"])) == (["reference", "none"], [0, 0])
