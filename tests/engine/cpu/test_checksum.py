import numpy as np
import pytest

from numbn._engine.cpu import checksum


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize(
    "change",
    [np.negative, lambda x: 2 * x, lambda x: x[::-1]],
    ids=["signs", "exponents", "order"],
)
def test_a_like_change_to_a_few_values_shows(rng, dtype, change):
    for x in rng.standard_normal((3000, 13)).astype(dtype):
        before, count = checksum(x.ctypes.data, x.nbytes), 2 * rng.integers(2, 7)
        x[:count] = change(x[:count])
        assert checksum(x.ctypes.data, x.nbytes) != before
