import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from .devices import DEVICES

# A first example may compile a kernel, so none has a deadline.
settings.register_profile(
    "numbn", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("numbn")


@pytest.fixture(params=DEVICES, ids=lambda device: device.name, scope="session")
def device(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
