"""The planar loops take rows in pairs or one row in parts, and meet each value exactly once."""

import numpy as np
import pytest

import numbn

from ...devices import Cpu
from ..fused import assert_fused_right, fused_case
from ..support import assert_all_right, random_case

# Around the lengths at which a row gives each of its parts another cache line, or is first split.
LENGTHS = [*range(8, 70), *range(90, 420, 7), 8191, 8192, 8193]


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_rows_of_any_length(rng, rows):
    for length in LENGTHS:
        case = random_case(rng, (rows, 3, length), offset=100.0)
        assert_all_right(Cpu(), case)
        x = case["x"].copy()
        np.testing.assert_array_equal(numbn.batch_norm(x, out=x), numbn.batch_norm(case["x"]))


@pytest.mark.parametrize("rows", [1, 3])
def test_masked_rows_of_any_length(rng, rows):
    for length in LENGTHS[24::5] + LENGTHS[-1:]:
        assert_fused_right(Cpu(), fused_case(rng, (rows, 3, length)), "relu")
