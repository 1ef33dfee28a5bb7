"""The findings about ranks, on simulated GPUs. Each saving is checked by running the fixed job."""

import random

import pytest

import kprof_trace as kp
from tests.analysis.parallel_jobs import UPDATE, Collective, Compute, Exchange, Job, backward, pipeline
from tests.support import Seen

ACCUMULATES = "torch::autograd::AccumulateGrad"


def explained(job, folder, **options):
    report = kp.explain(job.save(folder / "traces", **options)).to_dict()
    return report, {
        found["id"]: found for found in report["findings"] if found["kind"] not in ("trace", "sync", "step")
    }


def stages(loads, microbatches, schedule="1f1b", copies=1, slow=lambda rank, number: 1, **options):
    everyone = tuple(range(len(loads) * copies))

    def program(rank, number):
        stage, copy = divmod(rank, copies)
        own = pipeline(everyone[copy::copies], stage, microbatches, loads[stage] * slow(rank, number), schedule)
        alike = everyone[stage * copies :][:copies]
        own += [Collective("allreduce", alike, 10**6, 100)] * (copies > 1)
        return [*own, Collective("allreduce", everyone, 1, 20), UPDATE]

    return Job(program, len(everyone), **options)


@pytest.mark.parametrize(
    ("count", "microbatches", "schedule", "copies", "options"),
    [
        (4, 2, "gpipe", 1, {"style": "kernel", "nodes": False}),
        (4, 8, "1f1b", 1, {}),
        (3, 4, "1f1b", 2, {}),
        (2, 1, "gpipe", 3, {"nodes": False}),
        (4, 6, "1f1b", 1, {"style": "nothing", "nodes": False}),
    ],
)
def test_a_bubble_has_its_share_and_what_more_microbatches_save(
    tmp_path, count, microbatches, schedule, copies, options
):
    job, fixed = (stages([40_000] * count, n, schedule, copies, **options) for n in (microbatches, 4 * microbatches))
    report, found = explained(job, tmp_path)
    assert list(found) == ["pipeline-bubble"]
    bubble = found["pipeline-bubble"]
    share = float(bubble["title"].split("%")[0].split()[-1]) / 100
    assert share == pytest.approx((count - 1) / (microbatches + count - 1), abs=0.015)
    assert f"{count} stages" in bubble["evidence"] and f" {microbatches} microbatch" in bubble["evidence"]
    assert bubble["saving_ns_per_step"] == pytest.approx(job.step_ns - fixed.step_ns, rel=0.1)
    assert "pipeline" in report["verdict"] and bubble["ranks"] == list(range(count * copies))
    assert all(row["wait_ns_per_step"] < 100_000 for row in kp.summarize(tmp_path / "traces").to_dict()["stragglers"])


def test_unbalanced_stages_lead_and_blame_no_rank(tmp_path):
    job, fixed = stages([30_000, 30_000, 30_000, 70_000], 16), stages([40_000] * 4, 16)
    found = explained(job, tmp_path)[1]
    assert list(found) == ["pipeline-bubble"]
    assert found["pipeline-bubble"]["advice"].startswith("Move layers from stage 3")
    assert "64 microbatches would save" in found["pipeline-bubble"]["advice"]
    assert found["pipeline-bubble"]["saving_ns_per_step"] == pytest.approx(job.step_ns - fixed.step_ns, rel=0.05)


def test_a_small_bubble_is_no_finding_but_the_verdict_does_not_deny_it(tmp_path):
    report, found = explained(stages([80_000] * 4, 32), tmp_path)
    assert not found and "Nothing waits" not in report["verdict"]
    assert report["communication"]["waiting"] == pytest.approx(3 / 35, abs=0.01)


def test_a_slow_gpu_in_one_copy_of_a_pipeline_is_the_straggler(tmp_path):
    job = stages([80_000] * 3, 24, copies=2, slow=lambda rank, number: 1.5 if rank == 3 else 1)
    found = explained(job, tmp_path)[1]
    assert {name: one["ranks"] for name, one in found.items()} == {"straggler": [3]}
    assert kp.summarize(tmp_path / "traces").to_dict()["stragglers"][0]["rank"] == 3


@pytest.mark.parametrize("style", ["records", "nothing"])
@pytest.mark.parametrize("count", [2, 4])
def test_ring_attention_is_no_pipeline_however_uneven(tmp_path, count, style):
    def program(rank, number):
        ring = Exchange(((rank + 1) % count,), ((rank - 1) % count,))
        blocks = [one for turn in range(count) for one in (ring, Compute(9000 if turn <= rank else 100))]
        return [Compute(2000), *blocks, backward(3000), UPDATE]

    assert "pipeline-bubble" not in explained(Job(program, count, style=style), tmp_path)[1]


def test_one_rank_of_a_pipeline_gets_no_advice_on_gradients(tmp_path):
    stages([40_000] * 4, 2).save(tmp_path)
    (found,) = [one for one in kp.explain(tmp_path / "1.json").to_dict()["findings"] if one["id"] == "communication"]
    assert "every rank's trace" in found["advice"] and "Overlap" not in found["advice"]


def test_the_overview_shows_a_bubble_as_waiting_between_the_two_passes(tmp_path):
    merged = kp.merge(stages([40_000] * 2, 1, steps=2).save(tmp_path / "traces"))
    row = [one for one in Seen(merged.save(tmp_path / "all.pftrace")).overview if one.row[-1] == "Rank 0"]
    long = [(one.name, round(one.dur / 1e6)) for one in row if one.dur > 1e6]
    assert long == [("forward", 40), ("waiting for ranks", 120), ("backward", 80)] * 2


def data_parallel(layout, microbatches=4, ranks=(0, 1), **options):
    """`layout` gives a microbatch's program, from whether it is the last."""

    def program(rank, number):
        return [*(one for at in range(microbatches) for one in layout(at == microbatches - 1)), UPDATE]

    return Job(program, len(ranks), **options)


def buckets(count, node=ACCUMULATES, dtype="Float"):
    return [backward(2000), Collective("allreduce", (0, 1), 3_000_000, 1000, node, dtype)] * count


def test_gradients_that_are_reduced_for_every_microbatch(tmp_path):
    job = data_parallel(lambda last: [Compute(3000), *buckets(3)])
    fixed = data_parallel(lambda last: [Compute(3000), *(buckets(3) if last else [backward(2000)] * 3)])
    found = explained(job, tmp_path)[1]
    assert list(found) == ["gradient-sync", "communication"]
    assert "4 microbatches and 12 reductions, where 3 would do" in found["gradient-sync"]["evidence"]
    assert found["gradient-sync"]["saving_ns_per_step"] == pytest.approx(job.step_ns - fixed.step_ns, rel=0.02)
    found = explained(fixed, tmp_path)[1]
    assert list(found) == ["communication"] and "no_sync" not in str(found)


def activations(node=""):
    return Collective("allreduce", (0, 1), 3_000_000, 1000, node, "BFloat16")


@pytest.mark.parametrize("nodes", [True, False])
@pytest.mark.parametrize(
    ("microbatches", "layout"),
    [
        (1, [Compute(6000), *buckets(6)]),
        (4, [Compute(1000), activations()] * 2 + [backward(2000), activations("CopyToRegionBackward")] * 2),
        (4, [Compute(1000), activations()] * 2 + [backward(2000), activations("MmBackward0")] * 2),
        (4, [Compute(3000), *buckets(1), UPDATE]),
        (4, [Compute(3000), backward(6000), Collective("allreduce", (0, 1), 1, 1000)]),
    ],
    ids=["equal buckets", "tensor parallel", "tensor parallel in a built-in node", "an update each", "a logged loss"],
)
def test_other_repeated_reductions_are_needed(tmp_path, microbatches, layout, nodes):
    found = explained(data_parallel(lambda last: layout, microbatches, nodes=nodes), tmp_path)[1]
    assert "gradient-sync" not in found and "communication" in found


def test_advice_leaves_out_16_bits_that_are_in_use(tmp_path):
    for dtype in ("Float", "BFloat16"):
        job = data_parallel(lambda last, dtype=dtype: [Compute(3000), *buckets(3, dtype=dtype)], 1)
        assert ("16 bits" in explained(job, tmp_path)[1]["communication"]["advice"]) == (dtype == "Float")


def sharded(gathers_again, microbatches=1, forward_scatters=False, **options):
    def collective(name, node=""):
        return Collective(name, (0, 1), 1_000_000 * (1 + (name != "allgather")), 800, node)

    ahead = [collective("allgather"), Compute(1000), *[collective("reducescatter")] * forward_scatters]
    back = [collective("allgather", "MmBackward0")] * gathers_again
    back += [backward(2000), collective("reducescatter", "MmBackward0")]
    return data_parallel(lambda last: ahead * 5 + back * 5, microbatches, **options)


@pytest.mark.parametrize("nodes", [True, False])
def test_parameters_that_are_gathered_twice(tmp_path, nodes):
    job, fixed = sharded(True, nodes=nodes), sharded(False, nodes=nodes)
    found = explained(job, tmp_path)[1]
    assert list(found) == ["regather", "communication"] and "about 40 MB more memory" in found["regather"]["advice"]
    assert found["regather"]["saving_ns_per_step"] == pytest.approx(job.step_ns - fixed.step_ns, rel=0.02)
    assert list(explained(fixed, tmp_path)[1]) == ["communication"]
    assert list(explained(sharded(True, forward_scatters=True, nodes=nodes), tmp_path)[1]) == ["communication"]


def test_sharded_accumulation_has_both_findings_and_sequence_parallelism_neither(tmp_path):
    assert list(explained(sharded(True, 2, forward_scatters=True), tmp_path)[1]) == ["communication"]
    found = explained(sharded(True, 3), tmp_path)[1]
    assert "whole gradients, about 40 MB" in found["gradient-sync"]["caveat"] and "40 MB" in found["regather"]["advice"]


def pairs(times, elements=25_000_000, late=0):
    """Each pair of ranks reduces in its own time, and then all meet."""

    def program(rank, number):
        pair = Collective("allreduce", (rank // 2 * 2, rank // 2 * 2 + 1), elements, times[rank // 2], ACCUMULATES)
        meeting = Collective("allreduce", tuple(range(2 * len(times))), 1, 20)
        return [Compute(3000), backward(6000 + late * (rank == 1)), pair, meeting, UPDATE]

    return Job(program, 2 * len(times))


def test_a_link_is_slow_beside_its_peers(tmp_path):
    job, fixed = pairs([2500, 10_000, 2500]), pairs([2500] * 3)
    found = explained(job, tmp_path, hosts="abcdef")[1]["slow-link"]
    assert found["ranks"] == [2, 3] and "10 GB/s" in found["evidence"] and "40 GB/s" in found["evidence"]
    assert found["saving_ns_per_step"] == pytest.approx(job.step_ns - fixed.step_ns, rel=0.02)
    # Only the slow pair crosses the network.
    assert "slow-link" not in explained(pairs([400, 2500, 400]), tmp_path, hosts="aabcdd")[1]


def test_a_link_is_slow_beside_nvlink_only_with_sound_evidence(tmp_path):
    found = explained(pairs([10_000]), tmp_path, hosts="aa")[1]["slow-link"]
    assert "10 GB/s" in found["evidence"] and "NVLink between these GPUs carries 450 GB/s" in found["evidence"]
    assert "slow-link" not in [one["id"] for one in kp.explain(tmp_path / "traces/0.json").to_dict()["findings"]]
    for job, hosts in [
        (pairs([10_000]), "ab"),
        (pairs([10_000]), None),
        (pairs([10_000], elements=100_000), "aa"),
        (pairs([400], late=10_000), "aa"),
    ]:
        assert "slow-link" not in explained(job, tmp_path, hosts=hosts)[1]


@pytest.mark.parametrize("seed", range(6))
def test_a_rank_that_is_late_once_is_named_with_its_step(tmp_path, seed):
    chance = random.Random(seed)
    count, steps = chance.choice([2, 4]), chance.choice([5, 12, 60])
    late = chance.randrange(count), chance.randrange(2, steps)

    def program(rank, number):
        time = chance.uniform(9700, 10_300) + 15_000 * ((rank, number) == late)
        return [Compute(time), Collective("allreduce", tuple(range(count)), 1000, 50), UPDATE]

    found = explained(Job(program, count, steps), tmp_path)[1]
    assert list(found) == ["straggler"]
    assert found["straggler"]["title"] == "The other ranks wait for rank {} once, in step {}".format(*late)
    assert found["straggler"]["saving_ns"] == pytest.approx(15e6, rel=0.1)
    assert found["straggler"]["saving_ns_per_step"] is None


def test_a_stage_that_is_late_once_is_named_too(tmp_path):
    job = stages([80_000] * 3, 24, steps=6, slow=lambda rank, number: 2.5 if (rank, number) == (1, 3) else 1)
    found = explained(job, tmp_path)[1]
    assert [one["title"] for one in found.values()] == ["The other ranks wait for rank 1 once, in step 3"]


def test_one_late_step_does_not_hide_a_steady_straggler(tmp_path):
    def program(rank, number):
        time = 10_000 + 3000 * (rank == 1) + 30_000 * ((rank, number) == (2, 4))
        return [Compute(time), Collective("allreduce", (0, 1, 2, 3), 1000, 50), UPDATE]

    found = kp.explain(Job(program, 4, 8).save(tmp_path)).to_dict()["findings"]
    assert [one["title"].partition("for ")[2] for one in found] == ["rank 2 once, in step 4", "", "rank 1"]
    assert found[1]["id"] == "slow-step" and found[1]["ranks"] == [2]


def test_a_step_that_is_long_on_every_rank_blames_none(tmp_path):
    def program(rank, number):
        return [Compute(40_000 if number == 4 else 10_000 + rank), Collective("allreduce", (0, 1), 1000, 50), UPDATE]

    assert not {"straggler", "imbalance"} & set(explained(Job(program, 2, 8), tmp_path)[1])


def test_two_ranks_that_are_each_late_once_are_both_named(tmp_path):
    def program(rank, number):
        time = 10_000 + 15_000 * ((rank, number) in [(0, 5), (2, 18)])
        return [Compute(time), Collective("allreduce", (0, 1, 2), 1000, 50), UPDATE]

    found = kp.explain(Job(program, 3, 24).save(tmp_path)).to_dict()["findings"]
    late = sorted(one["title"].partition("for ")[2] for one in found if one["id"] == "straggler")
    assert late == ["rank 0 once, in step 5", "rank 2 once, in step 18"]


@pytest.mark.parametrize("offset", [-7000, 3000])
def test_a_pure_pipeline_is_aligned_by_its_messages(tmp_path, offset):
    job = Job(lambda rank, number: [*pipeline((0, 1, 2), rank, 4, 40_000), UPDATE], 3, steps=5)
    right = explained(job, tmp_path, hosts="abc")[1]["pipeline-bubble"]
    for rank, events in enumerate(job.events):
        for event in events:
            event["ts"] += 100_000 + rank * offset
    found = explained(job, tmp_path, hosts="abc")[1]
    assert list(found) == ["pipeline-bubble"]
    assert found["pipeline-bubble"]["saving_ns_per_step"] == pytest.approx(right["saving_ns_per_step"], rel=0.01)


def test_steps_that_not_every_rank_recorded_are_left_out(tmp_path):
    job = stages([40_000] * 3, 4, steps=6)
    right = explained(job, tmp_path)[1]["pipeline-bubble"]
    report, found = explained(job, tmp_path, keep=lambda rank, event: rank != 1 or event["ts"] >= job.step_ends[1][1])
    assert list(found) == ["pipeline-bubble"] and "steps_not_shared" in str(report["notes"])
    assert found["pipeline-bubble"]["saving_ns_per_step"] == pytest.approx(right["saving_ns_per_step"], rel=0.02)


def test_a_whole_copy_of_a_pipeline_gives_the_bubble_when_a_rank_is_missing(tmp_path):
    job, fixed = (stages([40_000] * 3, microbatches, copies=2) for microbatches in (4, 16))
    (job.save(tmp_path / "traces") / "3.json").unlink()
    (found,) = [one for one in kp.explain(tmp_path / "traces").to_dict()["findings"] if one["id"] == "pipeline-bubble"]
    assert found["saving_ns_per_step"] == pytest.approx(job.step_ns - fixed.step_ns, rel=0.1)
