"""Cases with known right answers, which are kept beside the public traces."""

import sys

import pytest

from tests.support import public, run


@pytest.mark.parametrize("area", ["bound", "control", "event", "gate", "ranks", "serving", "waste"])
def test_every_case_is_answered_rightly(area):
    run(sys.executable, public("../tools/score.py"), "--area", area)
