import pytest

from ....devices import EMULATING
from ....emulated_gpu import card

if not EMULATING:
    raise pytest.UsageError("run these by `python -m tests.emulated_gpu -m pytest`")


@pytest.fixture
def launches():
    with card.launches() as found:
        yield found


@pytest.fixture(autouse=True, scope="package")
def _cupy():
    from ....emulated_gpu import cupy

    cupy.install()
