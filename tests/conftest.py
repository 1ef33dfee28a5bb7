import importlib.util
import os
import signal
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Tests run side by side, and their models are tiny.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Inductor would otherwise compile and run a probe for each instruction set that the CPU reports.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# A shell ignores SIGINT in what it runs in the background, and the jobs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.pop("PYTHONUNBUFFERED", None)  # it would hide what is left in a job's buffers
os.environ["COLUMNS"] = "100"  # reports follow the terminal


@pytest.fixture(scope="session", autouse=True)
def _recorder_is_built():
    """Else the first recording would say that it builds the recorder, and tests compare what is said."""
    if importlib.util.find_spec("torch"):
        source = "from kprof_trace.capture.collectors.torch.native import build; build.library()"
        source += "; build.library(build.ALLOCATIONS)"
        subprocess.run([sys.executable, "-c", source], capture_output=True, check=False)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU: make test-gpu runs it on a real one, or on the stand-in")
    if item.get_closest_marker("computed_values") and "STANDIN_GPU" in os.environ:
        pytest.skip("needs computed values, and the stand-in's kernels compute nothing")
    if item.get_closest_marker("standin") and "STANDIN_GPU" not in os.environ:
        pytest.skip("needs the stand-in GPU")
