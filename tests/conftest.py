import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from .devices import DEVICES

if "PYTEST_XDIST_WORKER" in os.environ:  # idle threads that spin would starve the other workers
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# A first example may compile a kernel, so none has a deadline.
settings.register_profile(
    "numbn", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("numbn")


@pytest.fixture(params=DEVICES, ids=lambda device: device.name, scope="session")
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _small_tensors_reach_the_gpu_kernels(request, monkeypatch):
    """A layer would leave them to PyTorch, and a test on a card would then test nothing."""
    if "cuda" in request.node.name.partition("[")[2]:
        monkeypatch.setattr("numbn._engine.gpu_support.SMALLEST_WORTHWHILE", 0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


# `--rest` runs what the run before did not pass, such as the tests that lacked a framework.

PASSED = "numbn/passed"


class Passes:
    def __init__(self, config):
        self.cache, self.tests = config.cache, set()

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            self.tests.add(report.nodeid)

    def pytest_sessionfinish(self):
        self.cache.set(PASSED, sorted(self.tests))


def pytest_addoption(parser):
    parser.addoption("--rest", action="store_true", help="leave out what the last run passed")


def pytest_configure(config):
    is_worker = hasattr(config, "workerinput")
    if hasattr(config, "cache") and not is_worker and not config.getoption("rest"):
        config.pluginmanager.register(Passes(config))


def pytest_collection_modifyitems(config, items):
    if config.getoption("rest"):
        passed = set(config.cache.get(PASSED, []))
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]
