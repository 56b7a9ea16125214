"""The simulator is chosen before Numba is imported, so its pass needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ...devices import SIMULATING


@pytest.mark.skipif(SIMULATING, reason="this is that process")
@pytest.mark.parametrize("folder", ["tests/engine --ignore tests/engine/cpu"])
def test_passes_in_the_simulator(folder):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *folder.split()],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert " passed" in done.stdout
