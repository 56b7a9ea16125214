"""The reference is what finite differences say it should be."""

import numpy as np
import pytest

from .engine.support import random_case
from .reference import Reference


def finite_differences(scalar, array, step=1e-5):
    gradient = np.empty_like(array)
    for index in np.ndindex(array.shape):
        value = array[index]
        array[index] = value + step
        above = scalar()
        array[index] = value - step
        gradient[index] = (above - scalar()) / (2 * step)
        array[index] = value
    return gradient


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("axes", [(1,), (0, 2), ()])
def test_both_orders_match_finite_differences(rng, axes, fixed):
    case = random_case(rng, (3, 2, 4), axes, np.float64)
    statistics = ["mean", "var"] * fixed
    cotangents = [case[name] for name in ["ggx", "gggamma", "ggbeta"] + ["ggmean", "ggvar"] * fixed]

    def reference():
        return Reference(case["x"], case["gamma"], axes, 1e-3, *map(case.get, statistics))

    def loss():
        return np.sum(reference().forward(case["beta"]) * case["gy"])

    def penalty():
        pairs = zip(reference().backward(case["gy"]), cotangents, strict=True)
        return sum(np.sum(gradient * cotangent) for gradient, cotangent in pairs)

    first = reference().backward(case["gy"])
    second = reference().double_backward(case["gy"], *cotangents)
    for scalar, names, gradients in (
        (loss, ["x", "gamma", "beta", *statistics], first),
        (penalty, ["x", "gamma", *statistics, "gy"], second),
    ):
        for name, gradient in zip(names, gradients, strict=True):
            numerical = finite_differences(scalar, case[name])
            np.testing.assert_allclose(gradient, numerical, rtol=1e-7, atol=1e-7, err_msg=name)
