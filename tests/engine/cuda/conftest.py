import importlib.util

import pytest

from ...devices import EMULATING, GPUS

if not importlib.util.find_spec("numba_cuda"):
    collect_ignore_glob = ["test_*.py", "emulated"]
elif not EMULATING:  # test_passes.py gives these a process of their own
    collect_ignore = ["emulated"]


@pytest.fixture(params=GPUS, ids=lambda gpu: gpu.name, scope="session")
def gpu(request):
    """Like `device`, without the CPU."""
    return request.param
