"""A language model's batches: their steps, tokens a second and limits, and how they are compared."""

import itertools
import json

import pytest

import kprof_trace as kp
from kprof_trace.knowledge.serving import batch_of
from tests.passes.servers import H100_BYTES_PER_S, Server, layer, summary
from tests.support import Seen, kprof, python, span


@pytest.mark.parametrize(
    ("label", "batch"),
    [
        ("execute_context_2(300)_generation_5(5)", (300, 5, 7, -1)),
        ("execute_context_1(888_788544)_generation_0(0)", (888, 0, 1, -1)),
        ("execute_32_context_0(sq0sk0sqsq0sqsk0)_generation_32(sq32sk55086sqsq32sqsk55086)", (0, 32, 32, 55086)),
        ("step[EXTEND bs=15 toks=15360]", (15360, 0, 15, -1)),
        ("step[DECODE bs=4]", (0, 4, 4, -1)),
        ("step[DECODE bs=4 g_sq=12 g_sk=900 g_sqsq=36 g_sqsk=2700]", (0, 12, 4, 900)),
        ("step[MIXED bs=6 c=2 g=4 c_sq=100 c_sk=150 g_sq=4 g_sk=50]", (100, 4, 6, 200)),
        ("step[MIXED bs=6]", (-1, -1, 6, -1)),
        ("execute_context_0(0)_generation_0(0)", None),
        ("step[IDLE bs=0]", None),
        (f"execute_context_1({10**30})_generation_0(0)", None),
    ],
)
def test_labels(label, batch):
    assert batch_of(label) == batch


def test_steps_and_phases_are_timed_by_the_gpu_and_survive_saving_and_filters(tmp_path):
    server = Server().capture(layer(32)).prefill(4096, slower=20).decode(32, layer(32))
    server.batch("step[DECODE bs=16]", layer(32), wait=300).batch("step[MIXED bs=3]", eager=layer(9))
    server.events[-1]["dur"] = 400_000  # the range outlasts its work
    saved = kp.load(server.save(tmp_path / "in.json")).save(tmp_path / "out.pftrace")
    report = summary(saved)
    assert [(row["step"], row["time_ns"], row["kernels"]) for row in report["steps"]] == [
        (0, 2_000_000, 4),
        (1, 100_000, 4),
        (2, 100_000, 4),
        (3, 100_000, 4),
    ]
    figures = [
        [row[key] for key in ("phase", "steps", "tokens", "time_ns", "tokens_per_s", "gap_ns")]
        for row in report["phases"]
    ]
    assert figures == [
        ["prefill", 1, 4096, 2_000_000, pytest.approx(2_048_000), 0],
        ["decode", 2, 48, 200_000, pytest.approx(240_000), 305_000],
        ["mixed", 1, None, 100_000, None, 0],
    ]
    prefill = report["phases"][0]
    assert prefill["percent_of_peak_flops"] == pytest.approx(100 * 2 * 4096**3 / 2e-3 / 989.5e12, rel=1e-3)
    assert prefill["limit"] == "compute" and prefill["omits_attention"]
    assert [row["tokens"] for row in kp.summarize(kp.load(saved).select(steps=[2])).to_dict()["phases"]] == [16]
    thinned = kp.summarize(kp.load(saved).select(min_duration_ns=20_000)).to_dict()["phases"][0]
    assert (thinned["tokens_per_s"], thinned["busy_share"], thinned["limit"]) == (prefill["tokens_per_s"], None, None)


def test_decoding_reads_the_weights_and_the_cached_tokens_and_not_the_whole_pool(tmp_path):
    label = "execute_32_context_0(sq0sk0sqsq0sqsk0)_generation_32(sq32sk20000sqsq32sqsk20000)"
    path = Server().capture(layer(32) * 3).batch(label, layer(32) * 3).save(tmp_path / "in.json")
    (decode,) = summary(path)["phases"]
    weights, cache = 3 * 4096 * 4096 * 2, 20_000 * 3 * 2 * 8 * 128 * 2
    assert (decode["weight_bytes"], decode["cache_bytes"], decode["limit"]) == (weights, cache, "bandwidth")
    assert decode["percent_of_bandwidth"] == pytest.approx(100 * (weights + cache) / 300e-6 / H100_BYTES_PER_S)
    assert "34.5% of the memory bandwidth" in " ".join(kprof("summary", path).stdout.split())
    (blind,) = summary(Server().batch(label, layer(32)).save(tmp_path / "in.json"))["phases"]
    assert (blind["tokens"], blind["percent_of_bandwidth"], blind["limit"]) == (32, None, None)


def test_a_range_inside_another_is_one_batch_and_one_that_the_profiler_cut_is_none(tmp_path):
    server = Server().batch("step[DECODE bs=8]", layer(8))
    server.events.append(span("execute_8_context_0(sq0sk0)_generation_8(sq8sk99)", 900, 105, "user_annotation"))
    del server.batch("step[DECODE bs=8]", eager=layer(8)).events[-2]
    report = summary(server.save(tmp_path / "in.json"))
    assert [(row["steps"], row["tokens"], row["time_ns"]) for row in report["phases"]] == [(1, 8, 100_000)]


def test_ranks_that_share_a_model_do_not_double_its_tokens(tmp_path):
    paths = [
        Server().decode(8, layer(8)).save(tmp_path / f"{rank}.json", distributedInfo={"rank": rank}) for rank in (0, 1)
    ]
    assert [(row["rank"], row["tokens"]) for row in summary(*paths)["phases"]] == [(0, 8), (1, 8)]


def served(path, prefills=2, decodes=12, prompt=4096, prefill=1.0, decode=1.0, wait=0):
    server = Server()
    for number in range(prefills):
        server.prefill(prompt, slower=prefill * prompt / 200 + 0.01 * (number % 2))
    for number in range(decodes):
        server.decode(32, layer(32), slower=decode + 0.002 * (number % 3), wait=wait)
    return server.save(path)


@pytest.mark.parametrize(
    ("after", "verdict", "phase", "change"),
    [
        ({"prefills": 6, "decodes": 6, "prompt": 8192}, "passed", None, 0),
        ({"prefills": 1, "decodes": 30, "decode": 1.3}, "failed", "decode", 30),
        ({"prefill": 1.2, "decode": 0.5}, "failed", "prefill", 20),
        ({"wait": 50}, "inconclusive", None, 0),
        ({"prefills": 0}, "passed", "decode", 0),
        ({"decode": 0.5}, "passed", "decode", -50),
    ],
)
def test_the_gate_judges_each_token_whatever_the_mix_of_phases(tmp_path, after, verdict, phase, change):
    paths = served(tmp_path / "a.json"), served(tmp_path / "b.json", **after)
    gate = json.loads(kprof("compare", *paths, "--fail-above", "5", "--json", status=None).stdout)["gate"]
    assert (gate["metric"], gate["verdict"], phase and gate["phase"]) == ("token", verdict, phase)
    assert gate["change_percent"] == pytest.approx(change, abs=0.2)
    assert "Time for each token" in kprof("compare", *paths).stdout


def test_sides_with_no_phase_in_common_do_not_pass(tmp_path):
    paths = served(tmp_path / "a.json", prefills=0), served(tmp_path / "b.json", decodes=0)
    done = kprof("compare", *paths, "--fail-above", "5", status=None)
    assert done.returncode and "Record the same phase on both sides" in " ".join(done.stdout.split())


def test_a_job_marks_its_own_batches_with_arguments(tmp_path):
    with kp.record(tmp_path / "run.pftrace"):
        for tokens in ({"prefill_tokens": 100}, {"decode_tokens": 4}, {"decode_tokens": 3}, {"decode_tokens": "many"}):
            with kp.annotate("batch", **tokens):
                sum(range(1000))
    report = summary(tmp_path / "run.pftrace")
    assert [(row["phase"], row["steps"], row["tokens"]) for row in report["phases"]] == [
        ("prefill", 1, 100),
        ("decode", 2, 7),
    ]


GENERATE = """
import torch, transformers, kprof_trace as kp
torch.manual_seed(0)
sizes = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=4)
llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=200, **sizes)).eval()
t5 = transformers.T5ForConditionalGeneration(
    transformers.T5Config(vocab_size=200, d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0)
).eval()
prompt, length = torch.randint(3, 200, (2, 12)), dict(max_new_tokens=5, min_new_tokens=5)
calls = {
    "greedy": lambda: llama.generate(prompt, **length),
    "beams": lambda: llama.generate(prompt, num_beams=3, **length),
    "uncached": lambda: llama.generate(prompt, use_cache=False, **length),
    "chunks": lambda: llama.generate(prompt, prefill_chunk_size=8, **length),
    "encoder": lambda: t5.generate(prompt, **length),
    "speculative": lambda: llama.generate(prompt[:1], prompt_lookup_num_tokens=3, **length),
}
members = set(vars(llama))
for name, call in calls.items():
    with kp.record(f"{name}.pftrace"):
        recorded = call()
    assert torch.equal(recorded, call()) and set(vars(llama)) <= members
llama.register_forward_hook(lambda *_: kp.step())
with kp.record("window.pftrace", steps="2:5"):
    llama.generate(prompt, max_new_tokens=8, min_new_tokens=8)
"""


def test_generate_has_phases_with_no_flags(tmp_path):
    pytest.importorskip("transformers")
    python(tmp_path, GENERATE)

    def phases(name):
        return [(row["phase"], row["steps"], row["tokens"]) for row in summary(tmp_path / f"{name}.pftrace")["phases"]]

    for name in ("greedy", "beams", "uncached", "encoder"):
        assert phases(name) == [("prefill", 1, 24), ("decode", 4, 8)], name
    assert phases("chunks") == [("prefill", 2, 24), ("decode", 4, 8)] and phases("speculative") == []
    assert phases("window") == [("decode", 2, 4)]  # the window's edges cut two more
    report = summary(tmp_path / "greedy.pftrace")
    decode, weights = report["phases"][1], 2 * (4 * 64 * 64 + 3 * 64 * 96) + 200 * 64
    assert len(report["steps"]) == 5 and decode["weight_bytes"] == pytest.approx(4 * weights * 4, rel=0.001)
    assert decode["cache_bytes"] == pytest.approx((13 + 14 + 15 + 16) * 2 * 2 * 2 * 64 * 4, rel=0.01)
    ranges = Seen(tmp_path / "greedy.pftrace").named("decode")
    assert sum(one.dur for one in ranges) == decode["time_ns"] and ranges[0].args == {"decode_tokens": 2}


def test_the_gate_does_not_pass_a_script_whose_other_work_grew(tmp_path):
    def generating(name, preprocessing):
        server = Server().batch("preprocess", eager=layer(8), slower=preprocessing)
        for _ in range(6):
            server.batch("pass", layer(8))
            server.events[-1]["args"]["decode_tokens"] = 8
        return server.save(tmp_path / name)

    before = generating("a.json", 1)
    gates = [kp.compare(before, generating("b.json", time), fail_above=5).to_dict()["gate"] for time in (1, 3)]
    assert [(gate["verdict"], gate["hidden_slowdown"]) for gate in gates] == [
        ("passed", None),
        ("inconclusive", "between batches"),
    ]


@pytest.mark.parametrize(
    ("label", "slower", "verdict", "hidden"),
    [
        ("execute_context_1(2000)_generation_32(32)", 2, "failed", None),
        ("execute_context_1(200)_generation_200(200)", 1, "inconclusive", "unjudged phase"),
        ("step[MIXED bs=9]", 1, "inconclusive", "unjudged phase"),
    ],
)
def test_the_gate_does_not_pass_mixed_batches_unseen(tmp_path, label, slower, verdict, hidden):
    def mixed(name, label, slower):
        server = Server()
        for _ in range(5):
            server.decode(8, layer(8)).batch(label, layer(8), slower=20 * slower)
        return server.save(tmp_path / name)

    paths = mixed("a.json", "execute_context_1(2000)_generation_8(8)", 1), mixed("b.json", label, slower)
    gate = kp.compare(*paths, fail_above=5).to_dict()["gate"]
    assert (gate["verdict"], gate["hidden_slowdown"]) == (verdict, hidden)


@pytest.mark.parametrize(("slower", "stall", "hidden"), [(1.08, 0, "slowest rank"), (1, 200, "between batches")])
def test_the_mean_token_hides_neither_a_slow_rank_nor_rare_stalls(tmp_path, slower, stall, hidden):
    for side, rank in itertools.product("ab", (0, 1)):
        server, is_planted = Server(), (side, rank) == ("b", 1)
        for number in range(9):
            server.decode(
                8, layer(8), slower=slower if is_planted else 1, wait=stall * (is_planted and number % 3 == 2)
            )
        server.save(tmp_path / side / f"{rank}.json", distributedInfo={"rank": rank})
    gate = kp.compare(tmp_path / "a", tmp_path / "b", fail_above=5).to_dict()["gate"]
    assert (gate["verdict"], gate["hidden_slowdown"]) == ("inconclusive", hidden)


def test_batches_that_capture_or_are_cut_stay_out_of_the_rates(tmp_path):
    server = Server().capture(layer(8)).decode(8, layer(8), slower=50)
    server.events[-1] |= {"ts": 990, "dur": 45}  # the first batch holds the capture
    for _ in range(5):
        server.decode(8, layer(8))
    path = server.decode(8, layer(8)[:2]).save(tmp_path / "in.json")
    keys = "steps", "left_out_steps", "tokens_per_s", "weight_bytes"
    assert [summary(path)["phases"][0][key] for key in keys] == [5, 1, pytest.approx(80_000), 5 * 2 * 4096**2]
    cut = kp.summarize(path, window=":5280us").to_dict()["phases"][0]
    assert cut["weight_bytes"] == cut["steps"] * 2 * 4096**2 and cut["steps"] == 2


def test_a_weight_on_the_left_an_unseen_cache_and_impossible_shapes(tmp_path):
    def phase(shapes):
        server = Server().batch("pass", eager=[("aten::mm", shapes, "gemm", 10)])
        server.events[-1]["args"] |= {"decode_tokens": 8, "cached_tokens": 4000}
        return summary(server.save(tmp_path / "in.json"))["phases"][0]

    found = phase([[4096, 1024], [1024, 8]])
    assert (found["weight_bytes"], found["cache_bytes"], found["limit"]) == (2 * 4096 * 1024, None, "bandwidth")
    found = phase([[8, 8192], [8192, 8192]])
    assert found["above_peak"] and (found["percent_of_peak_flops"], found["limit"]) == (None, None)


def test_explain_keeps_the_prefill_and_saves_the_gap_in_every_step(tmp_path):
    server = Server().prefill(2048, slower=30)
    for _ in range(20):
        server.decode(8, layer(8), slower=4, wait=400)
    found = kp.explain(server.save(tmp_path / "in.json")).to_dict()
    assert [one["id"] for one in found["findings"]] == ["host-work"]
    assert found["findings"][0]["saving_ns_per_step"] == pytest.approx(20 * 400_000 / 21, rel=0.05)
