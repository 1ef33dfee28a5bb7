"""torch's memory snapshots."""

import gzip
import os
import pickle
import pickletools
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kprof_trace as kp
from tests.formats import snapshots
from tests.formats.snapshots import SEGMENT
from tests.support import Seen, kprof, need, run, write

ROLES = {"parameters": 3072, "gradients": 3072, "optimizer": 6144, "activations": 56320, "other": 0}


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("kept", [slice(None), slice(-47, None)], ids=["whole", "its last entries"])
def test_the_peak_has_its_roles_and_lines(tmp_path, protocol, kept):
    path = write(tmp_path / "dump.pickle.gz", gzip.compress(snapshots.training().pickled(kept, protocol)))
    found = kp.summarize(path).to_dict()
    (row,) = found["memory"]
    assert (row["device"], row["roles"], row["roles_inferred"]) == ("GPU 1", ROLES, True)
    assert (row["reserved_bytes"], row["fragmented_bytes"]) == (SEGMENT, SEGMENT - sum(ROLES.values()))
    assert {one["name"]: one["bytes"] for one in found["activations"]} == {
        "train.py(7): <module>": 51200,
        "(no line)": 5120,
    }


def test_perfetto_has_a_counter_for_each_role_and_the_file_keeps_them(tmp_path):
    saved = kp.load(write(tmp_path / "a.pickle", snapshots.training().pickled())).save(tmp_path / "a.pftrace")
    highest = {name[-1]: max(value for _, value in samples) for name, samples in Seen(saved).counters.items()}
    assert highest["memory allocated"] == sum(ROLES.values()) and highest["memory reserved"] == SEGMENT
    assert highest["memory: optimizer state (inferred)"] == 6144 and highest["memory: gradients (inferred)"] == 3072
    assert kp.summarize(saved).to_dict()["memory"][0]["roles"] == ROLES


def test_explain_speaks_of_memory_alone(tmp_path):
    report = kp.explain(write(tmp_path / "a.pickle", snapshots.training().pickled())).to_dict()
    assert report["verdict"].startswith("Memory on GPU 1 peaks at 68.6 kB") and not report["findings"]
    predicted = {row["change"]: row["peak_bytes"] for row in report["memory_what_if"]}
    assert predicted["half-batch"] == 68608 - 56320 // 2 and predicted["16-bit-optimizer"] == 68608 - 3072


def test_a_leak_and_a_failure(tmp_path):
    path = write(tmp_path / "a.pickle", snapshots.training(steps=8, leak=10240, fails=True).pickled())
    report = kp.explain(path).to_dict()
    failed, growth = report["findings"]
    assert (failed["id"], failed["line"], growth["line"]) == (
        "out-of-memory",
        "train.py(7): <module>",
        "train.py(8): <module>",
    )
    (row,) = report["out_of_memory"]
    assert (row["asked_bytes"], row["allocated_bytes"], row["device_free_bytes"]) == (SEGMENT, 9216 + 81920, 4096)
    assert "grows by 10.2 kB a step" in growth["title"] and "Fragmentation is not the cause" in failed["evidence"]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 7), st.integers(1, 40)), min_size=1, max_size=40), st.integers(0, 60))
def test_any_history_has_the_peak_of_the_entries_that_were_kept(tmp_path_factory, turns, forgotten):
    job, alive, levels = snapshots.Allocator(), {}, []
    for key, units in turns:
        first = len(job.entries)
        job.free(alive.pop(key)) if key in alive else alive.setdefault(
            key, job.allocate(512 * units, snapshots.FORWARD)
        )
        levels.append((first, sum(size for size, _ in job.blocks.values())))
    forgotten = min(forgotten, levels[-1][0])
    path = write(tmp_path_factory.getbasetemp() / "any.pickle", job.pickled(slice(forgotten, None)))
    (row,) = kp.summarize(path).to_dict()["memory"]
    at_first = [level for at, level in levels if at < forgotten][-1:]
    later = max(level for at, level in levels if at >= forgotten)
    assert row["peak_bytes"] in (later, max([later, *at_first])) and sum(row["roles"].values()) == row["peak_bytes"]


def test_a_snapshot_with_no_history_has_what_was_alive(tmp_path):
    job = snapshots.Allocator()
    job.allocate(4096), job.allocate(1024)
    report = kp.explain(write(tmp_path / "a.pickle", job.pickled(slice(0)))).to_dict()
    assert report["memory"][0]["roles"]["other"] == report["memory"][0]["peak_bytes"] == 5120
    assert not report["memory_what_if"]


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_that_names_code_is_refused_and_runs_none(tmp_path):
    path = write(tmp_path / "a.pickle", pickle.dumps({"segments": [Payload(tmp_path / "ran")]}))
    assert "a.pickle: is a pickle that names code" in kprof("explain", path, status=2).stderr
    assert not (tmp_path / "ran").exists()


def test_a_snapshot_that_is_cut_at_any_opcode_is_refused(tmp_path):
    whole = snapshots.training(steps=1).pickled()
    for _, _, at in list(pickletools.genops(whole))[8::17]:
        with pytest.raises(kp.TraceError, match=r"a\.pickle: is cut short"):
            kp.load(write(tmp_path / "a.pickle", whole[:at]))


def shared(entry):
    return pickle.dumps({"segments": [], "device_traces": [[entry] * 3_000_000]})


HEAD = b"\x80\x04}\x8c\x08segments"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: HEAD + b"]" * 20_000_000, "would expand"),
        (lambda: HEAD + b"]" + b"\x85" * 20_000_000, "would expand"),
        (lambda: HEAD + b"X\xff\xff\xff\xff", "cut short"),
        (lambda: HEAD + b"]r\xff\xff\xff\x7f", "damaged"),
        (lambda: shared({"action": "alloc", "addr": 1, "size": 1}), "would expand"),
        (lambda: pickle.dumps({"segments": [{"device": 0, "address": -1}]}), "bad segment"),
        (lambda: pickle.dumps({"segments": 3}), "no memory snapshot"),
        (lambda: pickle.dumps({"segments": []}), "nothing is allocated"),
    ],
)
def test_a_hostile_snapshot_is_refused_under_a_cap_on_memory_and_time(tmp_path, make, message):
    need("prlimit")
    command = ["prlimit", f"--as={1 << 30}", "--cpu=10", sys.executable, "-m", "kprof_trace", "convert"]
    assert message in run(*command, write(tmp_path / "a.pickle", make()), status=2).stderr
