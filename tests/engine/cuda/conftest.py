import importlib.util

import pytest

from ...devices import DEVICES, GPUS, SIMULATING, STANDING_IN

if not importlib.util.find_spec("numba_cuda"):
    collect_ignore_glob = ["test_*.py", "driver"]
elif not STANDING_IN:  # test_passes.py gives these a process of their own
    collect_ignore = ["driver"]


@pytest.fixture(params=DEVICES if SIMULATING else GPUS, ids=lambda gpu: gpu.name, scope="session")
def gpu(request):
    """Like `device`, without the CPU."""
    return request.param
