"""The compiled exponential and error function are within the bounds that their module states."""

import math

import numpy as np
import pytest

from numbn._engine import run
from numbn._engine.maths import Operation, special


def both(x, unused):
    return {"exp": special.exp_of_negative(-abs(x)), "distribution": special.normal(x)[0] + unused}


ROW = Operation("both", ("x",), ("unused",), outputs=("exp", "distribution"), map=(both,))


@pytest.mark.parametrize(
    ("dtype", "floor", "exp_error", "erf_error"),
    [("f4", 80, 2e-7, 4e-7), ("f8", 700, 4e-16, 3e-15)],
)
def test_the_errors(device, dtype, floor, exp_error, erf_error):
    count = 200_001
    x = np.concatenate([np.linspace(-9, 9, count), np.linspace(9, floor, count)]).astype(dtype)
    found = run(ROW, {"x": device.put(x[None, None]), "unused": None}, 1)
    exp, distribution = (device.get(found[name])[0, 0].astype(float) for name in ROW.outputs)
    assert abs(exp / np.exp(-abs(x).astype(np.longdouble)) - 1).max() < exp_error
    erf = np.array([math.erf(value / math.sqrt(2)) for value in x.tolist()])
    assert abs(2 * distribution - 1 - erf).max() < erf_error
