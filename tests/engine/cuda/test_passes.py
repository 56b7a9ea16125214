"""The simulator and the driver are chosen before Numba is imported, so each needs a process.

`NUMBA_ENABLE_CUDASIM=1 pytest tests/engine --ignore tests/engine/cpu` checks the kernels' results,
from their own source. Warps are 4 threads there and blocks 8, except in one test.

`python -m tests.engine.cuda.driver` takes pytest's options, and runs numba-cuda itself on a
stand-in for the driver, built with gcc. It checks each launch's grid, stream and arguments, and
that every pointer stays in a live allocation of its device. The code must have no spills, 128-bit
accesses, no float64 in the loops of narrower types, and no thread that leaves before a barrier.
`-m huge` adds rarer variants, and more of them for sm_75, sm_80 and the newest target. PyTorch's
and CuPy's own CUDA code takes no part: those tests use CPU tensors, and a model of CuPy.
"""

import os
import subprocess
import sys

import pytest

from ...devices import SIMULATING, STANDING_IN
from ...processes import ROOT
from .driver import stand_in

pytestmark = pytest.mark.skipif(SIMULATING or STANDING_IN, reason="this is such a process")


def assert_passes(environment, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert " passed" in done.stdout


def test_passes_in_the_simulator():
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    assert_passes(environment, "tests/engine", "--ignore", "tests/engine/cpu")


@pytest.mark.driver
@pytest.mark.skipif(not stand_in.CAN_BUILD, reason="needs Linux and gcc")
@pytest.mark.parametrize("chosen", ["not huge", pytest.param("huge", marks=pytest.mark.huge)])
def test_passes_on_a_stand_in_for_the_driver(chosen):
    with stand_in.environment() as environment:
        assert_passes(environment, "tests/engine/cuda/driver", "-m", chosen)
