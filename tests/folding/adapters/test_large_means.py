"""However raw features are standardized, a fold costs at most a third of the type's digits."""

from collections import Counter

import numpy as np
import pytest

from numbn import graph

from .onnx_models import Net, run


def standardizing_model(seed, dtype):
    """Return a model that standardizes in a few random steps, its data, and two sets of outputs.

    The first is exact. For the second each step is rounded, which onnxruntime skips in float16.
    """
    net = Net(dtype=dtype, seed=seed)
    rng, digits = net.rng, np.finfo(dtype).precision

    def stored(values):
        return np.asarray(values, dtype).astype(np.float64)

    deviation = 10 ** rng.uniform(-2, 1, 3)
    mean = deviation * 10 ** rng.uniform(-1, digits - 0.5) * rng.choice([-1, 1], 3)
    values = rough = data = stored(rng.normal(mean, deviation, (64, 3)))
    y = net.input("N", 3)
    steps = rng.choice(["Sub", "Div", "Identity", "norm", "half a norm"], rng.integers(4))
    for step in (*steps, *rng.choice([["norm", "Identity"], ["Sub", "Div"]])):
        mean, var = stored(values.mean(0)), stored(values.var(0))
        shift, divisor, beta = np.zeros(3), np.ones(3), np.zeros(3)
        if step == "Identity":
            y = net.op(step, y)
        elif step == "Sub":
            y = net.op(step, y, shift := mean)
        elif step == "Div":
            y = net.op(step, y, divisor := stored(np.sqrt(var)))
        else:
            shift, divisor = mean, np.sqrt(var)
            beta = stored(mean / divisor / 10 * (step == "half a norm"))
            y = net.op("BatchNormalization", y, np.ones(3), beta, mean, var, epsilon=0.0)
        values, rough = (values - shift) / divisor + beta, stored((rough - shift) / divisor + beta)
    weight = stored(rng.standard_normal((3, 2)))
    model = net.model(net.op("Gemm", y, weight))
    return model, {"x": data.astype(dtype)}, values @ weight, rough @ weight


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(10_000), marks=pytest.mark.huge)])
def test_the_error_stays_within_the_stated_growth(dtype, seeds):
    counts, info = Counter(), np.finfo(dtype)
    allowed = 2 ** ((info.nmant + 1) / 3) * float(info.eps)
    for seed in seeds:
        model, inputs, exact, rough = standardizing_model(seed, dtype)
        folded, _ = graph.fold(model, partial=seed % 2 == 1)
        before = np.abs([rough - exact, run(model, inputs)[0] - exact]).max()
        after = np.abs(run(folded, inputs)[0] - exact).max()
        assert after <= 4 * before + 2 * allowed * np.abs(exact).max(), f"seed {seed}"
        counts[len(folded.graph.node) == 1] += 1
    assert min(counts[True], counts[False]) > len(seeds) / 10
