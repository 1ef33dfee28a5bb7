"""The profiler's cost in invented traces, by arithmetic. Their times are in microseconds."""

from dataclasses import replace

import numpy as np
import pytest

import kprof_trace as kp
from kprof_trace.analysis.explain.graph import profiler_cost
from kprof_trace.analysis.explain.graph.host import HostThreads
from kprof_trace.analysis.explain.graph.survey import Survey
from kprof_trace.analysis.index import Index
from kprof_trace.model.columns import FOREVER
from kprof_trace.model.event_costs import EventCosts
from kprof_trace.model.notes import Diagnostics
from kprof_trace.model.timeline import RECORDER, Producer
from tests.support import span, step, write


def cost_of(folder, events, bounds=(0, 10_000), **of_rank):
    """Return the cost between each two bounds."""
    path = write(folder / "trace.json", [step(0, 0, 10_000), *events])
    ((rank, part),) = kp.load(path)._timeline.load()
    survey = Survey.of(rank, [part], Diagnostics(), was_saved_as_slow=False)
    host = HostThreads(Index(replace(rank, **of_rank), part), np.arange(len(part.events)), -FOREVER, survey)
    points = host.point(host.main, host.begin + (np.array(bounds) * 1000).astype(np.int64))
    return profiler_cost.of_intervals(host, (points[:-1], points[1:]))


def nested(gap, **args):
    """Return 100 operators, half of which begin this long after the one around them."""
    starts = range(100, 5100, 100)
    return [one for at in starts for one in (span("aten::t", at, 50, **args), span("aten::transpose", at + gap, 5))]


def live(**costs):
    return {"producer": RECORDER, "event_costs": EventCosts(**costs)}


def test_a_measured_cost_is_scaled_by_the_traces_yardstick(tmp_path):
    ranges = [span("mine", 6000 + at * 10, 5, "user_annotation") for at in range(10)]
    measured = live(operator_ns=400, nesting_gap_ns=500, range_ns=300)
    found = cost_of(tmp_path, [*nested(1), *ranges], **measured)
    assert found.ns.tolist() == [(100 * 400 * 2 + 10 * 300) * 1.2]
    assert found.is_measured


def test_an_imported_cost_follows_the_gaps_up_to_a_limit(tmp_path):
    shapes = {"Input Dims": [[2]]}
    quick, slow, shaped = (cost_of(tmp_path, events) for events in (nested(0.5), nested(20), nested(20, **shapes)))
    assert [found.ns.sum() for found in (quick, slow, shaped)] == [100 * 600, 100 * 1000, 100 * 2500]
    assert quick.error < slow.error
    assert not quick.is_measured


def test_frames_cost_their_price_and_a_share_of_the_bytecode_between_calls(tmp_path):
    frames = [
        span("job.py(1): f", 100, 1000, "python_function"),
        span("<built-in function sleep>", 100.5, 500, "python_function"),
    ]
    found = cost_of(tmp_path, frames, **live(frame_ns=100, interpreter_share=0.5))
    assert found.ns.tolist() == [
        2 * 100 * 1.2 + 0.5 * (500 + 1000)
    ]  # of the long gap, only a microsecond is taken for it


def test_a_cost_that_does_not_fit_goes_to_the_neighbours(tmp_path):
    bounds = (0, 99.9, 100, 100.1, 10_000)
    found = cost_of(tmp_path, [span("aten::t", 100, 0.05)], bounds, **live(operator_ns=1000))
    assert found.ns.sum() == 1200
    assert (found.ns <= np.diff(bounds) * 1000).all()


@pytest.mark.parametrize("producer", [Producer("chrome"), Producer("nsys", traces_any_language=True)])
def test_other_profilers_have_no_estimate(tmp_path, producer):
    assert cost_of(tmp_path, nested(1), producer=producer) is None
