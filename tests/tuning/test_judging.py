"""The statistics of trials, against simulated rounds."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kprof_trace.analysis.trials import gate, intervals, values
from kprof_trace.analysis.trials.rows import RoundRow, Status
from kprof_trace.tuning import search

SERIES = 1000


def verdict(chance, ratio, noise, most=30):
    rounds = []
    while len(rounds) < most and not (rounds and gate.is_clear(gate.interval_of(rounds), 5)):
        rounds.append(RoundRow(len(rounds), 1, 10**9, round(1e9 * ratio * chance.lognormvariate(0, noise))))
    return gate.judge(rounds, "step", 5, True).verdict


@pytest.mark.parametrize(
    ("ratio", "wanted", "least", "most"),
    [(1, "passed", 0.95, 1), (1.3, "failed", 0.99, 1), (1.05, "failed", 0, 0.05), (1.05, "passed", 0, 0.05)],
)
def test_the_gates_error_rates_hold_though_it_looks_after_every_round(ratio, wanted, least, most):
    chance = random.Random(1)
    assert least <= sum(verdict(chance, ratio, 0.045) == wanted for _ in range(300)) / 300 <= most


@pytest.mark.parametrize("noise", [0.01, 0.04, 0.15])
def test_a_useless_fix_is_kept_in_under_one_trial_of_twenty(noise):
    chance, kept = random.Random(2), 0
    for _ in range(SERIES):
        ratios = [chance.lognormvariate(0, noise)]
        while (status := search._verdict(ratios)) is None:
            ratios.append(chance.lognormvariate(0, noise))
        kept += status == Status.KEPT
    assert kept < SERIES / 20


def test_the_final_interval_covers_the_truth():
    chance = random.Random(3)
    found = (intervals.at_one_look([chance.lognormvariate(-1, 0.1) for _ in range(5)]) for _ in range(SERIES))
    assert sum(one.low < math.exp(-1) < one.high for one in found) == pytest.approx(0.95 * SERIES, abs=20)


@pytest.mark.parametrize(
    ("other", "error"),
    [
        ([[1.0], [0.0], [5.0]], 0),
        ([[1.0], [0.2]], 0.4),
        ([[1.0], [math.nan]], math.inf),
        ([[1.0, 1.0]], math.inf),
        ([], None),
    ],
)
def test_the_difference_of_two_runs(other, error):
    assert values.error([[1.0], [0.0], [5.0]], other) == error


@given(st.lists(st.lists(st.floats(width=32), max_size=4), max_size=4))
def test_a_run_never_differs_from_itself(run):
    assert values.error(run, run) in (0, None)
