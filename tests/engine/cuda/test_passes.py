"""The emulated GPU must be in place before a process uses CUDA, so its tests have their own.

By default that is `emulated/` and a sample of the tests of values. `-m huge` runs all the engine's
tests of values, for two architectures.
"""

import subprocess
import sys

import pytest

from ...devices import EMULATING
from ...emulated_gpu.driver import CAN_BUILD
from ...processes import ROOT

pytestmark = [
    pytest.mark.skipif(EMULATING, reason="this is such a process"),
    pytest.mark.skipif(not CAN_BUILD, reason="needs Linux and gcc"),
]

VALUES = "tests/engine", "--ignore=tests/engine/cpu", "--ignore=tests/engine/cuda/emulated"
# Each takes a second or two for every kernel that it is the first to need.
SAMPLES = {
    90: (
        "test_kernels.py and not (misaligned and (float16 or float64))",
        "test_hard_cases.py and not (float16 or float64 or scalar or gamma_of_zero or given)",
        "every_activation and gelu",
        "test_family.py and with_an_activation and planar and both",
        "test_pytorch.py and float32",
        "test_fusion.py and test_the_layer and fixed",
    ),
    80: ("test_half_types_are_within and float16 and not bfloat16 and planar", "costs_float64"),
}


def assert_passes(architecture, *arguments):
    emulator = sys.executable, "-m", "tests.emulated_gpu", "--sm", str(architecture)
    command = [*emulator, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert " passed" in done.stdout


@pytest.mark.parametrize("chosen", ["not huge", pytest.param("huge", marks=pytest.mark.huge)])
def test_the_host_code_and_the_compiled_kernels(chosen):
    assert_passes(90, "tests/engine/cuda/emulated", "-m", chosen)


@pytest.mark.parametrize("architecture", SAMPLES)
def test_a_sample_of_the_values(architecture):
    assert_passes(architecture, *VALUES, "-k", " or ".join(f"({k})" for k in SAMPLES[architecture]))


@pytest.mark.huge
@pytest.mark.parametrize("architecture", SAMPLES)
def test_all_the_values(architecture):
    assert_passes(architecture, *VALUES)
