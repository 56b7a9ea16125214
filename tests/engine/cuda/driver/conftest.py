from unittest import mock

import pytest

from ....devices import STANDING_IN

if not STANDING_IN:
    raise pytest.UsageError(
        "run these by `python -m tests.engine.cuda.driver` or `pytest -m driver`"
    )

from numbn._engine.cuda import hardware

from . import card, pooled

pooled.install()


@pytest.fixture(autouse=True, scope="session")
def _known_kernels():
    with mock.patch.object(hardware, "compiled", card.noting_sources):
        yield


@pytest.fixture
def launches():
    with card.launches() as found:
        yield found
