"""Running every operation on a device, and comparing it with the reference."""

from pathlib import Path

import ml_dtypes
import numpy as np

import numbn

from ..reference import Reference

DATA = Path(__file__).parent.parent / "data"
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.float16), BFLOAT16]

# The arguments of all the operations together, and the results of each.
FULL_SIZE = ("x", "gy", "ggx")
PER_CHANNEL = ("gamma", "beta", "mean", "var", "gggamma", "ggbeta", "ggmean", "ggvar")
TRAIN = ("y", "running_mean", "running_var", "gx", "ggamma", "gbeta", "gx2", "ggamma2", "ggy2")
FIXED = ("y", "gx", "ggamma", "gbeta", "gmean", "gvar", "gx2", "ggamma2", "gmean2", "gvar2", "ggy2")
RESULTS = [f"train/{name}" for name in TRAIN] + [f"fixed/{name}" for name in FIXED]


def random_case(rng, shape, axes=(1,), dtype=np.float32, offset=0.0, parameters=None):
    """Arguments with x around `offset`, at unit variance."""
    channel_shape = tuple(shape[axis] for axis in sorted(axis % len(shape) for axis in axes))
    parameters = parameters or (np.float64 if dtype == np.float64 else np.float32)
    case = {name: rng.standard_normal(shape) for name in FULL_SIZE}
    case |= {name: rng.standard_normal(channel_shape) for name in PER_CHANNEL}
    case |= {"x": case["x"] + offset, "mean": case["mean"] + offset, "var": 0.5 + case["var"] ** 2}
    return {
        name: np.asarray(values).astype(dtype if name in FULL_SIZE else parameters)
        for name, values in case.items()
    }


def run_all(device, case, axes=(1,), eps=1e-5, decay=0.9):
    """The 20 results of the six operations."""
    x, gy, ggx, gamma, beta, mean, var, a, b, c, d = (
        None if case[name] is None else device.put(case[name]) for name in FULL_SIZE + PER_CHANNEL
    )
    options = {"channel_axis": axes, "eps": eps}
    running = [device.put(case[name].copy()) for name in ("mean", "var")]
    y, stats = numbn.batch_norm_forward(
        x, gamma, beta, running_mean=running[0], running_var=running[1], decay=decay, **options
    )
    results = [
        y,
        *running,
        *numbn.batch_norm_backward(gy, x, gamma, stats),
        *numbn.batch_norm_double_backward(ggx, a, b, gy, x, gamma, stats),
        numbn.fixed_batch_norm(x, gamma, beta, mean, var, **options),
        *numbn.fixed_batch_norm_backward(gy, x, gamma, mean, var, **options),
        *numbn.fixed_batch_norm_double_backward(
            ggx, a, b, c, d, gy, x, gamma, mean, var, **options
        ),
    ]
    return dict(zip(RESULTS, map(device.get, results), strict=True))


def expected_all(case, axes=(1,), eps=1e-5, decay=0.9):
    x, gy, ggx, gamma, beta, mean, var, a, b, c, d = map(case.get, FULL_SIZE + PER_CHANNEL)
    train, fixed = Reference(x, gamma, axes, eps), Reference(x, gamma, axes, eps, mean, var)
    results = [
        train.forward(beta),
        *train.running(mean, var, decay),
        *train.backward(gy),
        *train.double_backward(gy, ggx, a, b),
        fixed.forward(beta),
        *fixed.backward(gy),
        *fixed.double_backward(gy, ggx, a, b, c, d),
    ]
    return dict(zip(RESULTS, results, strict=True))


def assert_close(actual, expected, name="", data=None, at_least=0.0):
    """Within the bound for the type, relative to the largest value or to `at_least`.

    `data` is x's type.
    """
    assert actual.shape == expected.shape, name
    largest = np.abs(expected).max(initial=at_least)
    if actual.itemsize == 2:
        bound = float(np.spacing(np.asarray(largest).astype(actual.dtype)))
    else:
        is_double = actual.dtype == np.float64 and data in (None, np.dtype(np.float64))
        bound = (1e-12 if is_double else 2e-6) * largest
    error = np.abs(actual.astype(np.float64) - expected).max(initial=0.0)
    assert error <= bound, f"{name} is off by {error:.3g}, where {bound:.3g} is allowed"


def assert_results_close(device, case, actual, expected):
    """Compare results by name, within the bounds that the docstring of `numbn` states."""
    in_float32 = device.layer_device == "cuda" and case["x"].itemsize < 8
    for name, wanted in expected.items():
        is_sum = name.split("/")[-1].startswith(("ggamma", "gbeta", "gmean", "gvar"))
        # A GPU adds in float32. Terms near 1 usually sum to √m, and the error follows that size.
        usual = (case["x"].size / max(wanted.size, 1)) ** 0.5 if is_sum and in_float32 else 0.0
        assert_close(actual[name], wanted, name, case["x"].dtype, usual)


def assert_all_right(device, case, axes=(1,), **options):
    actual = run_all(device, case, axes, **options)
    assert_results_close(device, case, actual, expected_all(case, axes, **options))
    return actual


def in_order(array, order):
    """The same values, contiguous when the axes are taken in `order`."""
    return np.asarray(array.transpose(order), order="C").transpose(np.argsort(order))
