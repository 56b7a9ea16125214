"""Inputs on which other implementations lose accuracy, or fail."""

import numpy as np
import pytest

import numbn

from ..reference import Reference
from .support import (
    BFLOAT16,
    FLOATS,
    assert_all_right,
    assert_close,
    in_order,
    random_case,
    run_all,
)

ORDERS = pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["planar", "last"])


def images(device, rng, order, **options):
    case = random_case(rng, (32, 4, 56, 56), **options)
    return {name: in_order(a, order) if a.ndim == 4 else a for name, a in case.items()}


def normalize(device, x, **options):
    return device.get(numbn.batch_norm(device.put(x), **options))


@ORDERS
@pytest.mark.parametrize("offset", [0.0, 1e2, 1e4, 1e6])
def test_a_large_mean_costs_float32_no_accuracy(device, rng, order, offset):
    assert_all_right(device, images(device, rng, order, offset=offset))


@ORDERS
def test_a_large_mean_costs_float64_no_accuracy(device, rng, order):
    assert_all_right(device, images(device, rng, order, dtype=np.float64, offset=1e12))


@ORDERS
@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16], ids=["float16", "bfloat16"])
def test_half_types_are_within_one_last_place(device, rng, order, dtype):
    assert_all_right(device, images(device, rng, order, dtype=dtype, offset=20.0))


@ORDERS
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_an_outlier_as_the_first_value_costs_no_accuracy(device, rng, order, dtype):
    case = images(device, rng, order, dtype=dtype)
    case["x"][0, :, 0, 0] = 1e4
    var = device.get(numbn.moments(device.put(case["x"])).var)
    exact = case["x"].astype(np.longdouble).var((0, 2, 3))
    np.testing.assert_allclose(var, exact, rtol=2e-14 if dtype == np.float64 else 2e-6)


@ORDERS
def test_a_large_mean_in_gy_costs_no_accuracy(device, rng, order):
    case = images(device, rng, order)
    x, gy = case["x"], case["gy"] + np.float32(1e4)
    stats = numbn.batch_norm_forward(device.put(x))[1]
    gx = numbn.batch_norm_backward(device.put(gy), device.put(x), None, stats).x
    assert_close(device.get(gx), Reference(x, None, (1,), 1e-5).backward(gy)[0])


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_tiny_and_huge_variances(device, rng, scale):
    case = random_case(rng, (64, 3))
    x, gy = case["x"] * np.float32(scale), case["gy"]
    reference = Reference(x, None, (1,), 0.0)
    y, stats = numbn.batch_norm_forward(device.put(x), eps=0)
    gx = numbn.batch_norm_backward(device.put(gy), device.put(x), None, stats).x
    assert_close(device.get(y), reference.forward())
    assert_close(device.get(gx), reference.backward(gy)[0])


def test_a_long_batch_with_a_large_mean_is_standardized(device, rng):
    x = (1000 + rng.standard_normal((2**20, 2))).astype(np.float32)
    y = normalize(device, x, eps=0).astype(np.float64)
    np.testing.assert_allclose([y.mean(0), y.std(0)], [[0, 0], [1, 1]], atol=1e-6)


@pytest.mark.parametrize("eps", [1e-5, 0.0])
def test_a_constant_channel_gives_zero(device, eps):
    assert not normalize(device, np.full((1, 1, 3, 3), 1e10, np.float32), eps=eps).any()


def test_float16_sums_do_not_overflow(device, rng):
    x = (10 * rng.standard_normal((65_536, 2))).astype(np.float16)
    np.testing.assert_allclose(normalize(device, x).astype(np.float64).std(0), 1, atol=1e-4)


def test_a_variance_beyond_float16_is_not_cast_to_it(device):
    x, mean, var = np.float16([[300]]), np.float32([0]), np.float32([90_000])
    y = numbn.fixed_batch_norm(device.put(x), None, None, device.put(mean), device.put(var))
    assert device.get(y) == 1


def test_a_gamma_of_zero_has_a_second_order(device, rng):
    case = random_case(rng, (9, 3), dtype=np.float64)
    case["gamma"][1] = 0
    assert_all_right(device, case)


def test_the_running_variance_holds_no_eps(device):
    x, mean, var = map(device.put, (np.full((4, 1), 7.0), np.zeros(1), np.ones(1)))
    numbn.batch_norm(x, eps=1e-3, running_mean=mean, running_var=var, decay=0)
    assert (device.get(mean), device.get(var)) == (7, 0)


def test_a_given_variance_of_zero_has_a_gradient(device, rng):
    case = random_case(rng, (9, 3), dtype=np.float64) | {"var": np.zeros(3)}
    gx = assert_all_right(device, case, eps=1e-4)["fixed/gx"]
    np.testing.assert_allclose(gx, case["gamma"] * case["gy"] * 100)


def test_one_channel_has_the_shape_of_a_scalar(device, rng):
    assert assert_all_right(device, random_case(rng, (9, 3), ()), ())["train/ggamma"].shape == ()


@pytest.mark.parametrize("shape", [(9, 3), (2, 3, 35)])
@pytest.mark.parametrize("position", [0, -1])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_inf_and_nan_stay_in_their_channel(device, rng, shape, position, value):
    case = random_case(rng, shape)
    clean = run_all(device, case)
    case["x"][(position, 1, position)[: len(shape)]] = value
    results = run_all(device, case)
    for name, result in results.items():
        others = (slice(None), [0, 2])[-min(result.ndim, 2) :]
        np.testing.assert_array_equal(result[others], clean[name][others], err_msg=name)
    assert np.isnan(results["train/y"][:, 1]).all()
    assert results["train/running_mean"][1] == case["mean"][1]
    assert results["train/running_var"][1] == case["var"][1]


def test_one_value_per_channel_gives_beta_and_a_warning(device, rng):
    case = random_case(rng, (1, 3))
    with pytest.warns(RuntimeWarning, match="one value per channel") as caught:
        results = run_all(device, case, decay=0.5)
    assert caught[0].filename.endswith("support.py")
    np.testing.assert_array_equal(results["train/y"][0], case["beta"])
    np.testing.assert_array_equal(results["train/running_var"], case["var"] / 2)


@pytest.mark.parametrize("shape", [(0, 3), (0, 3, 40), (5, 3, 0), (0, 3, 0), (4, 0)], ids=str)
def test_an_empty_batch_changes_nothing(device, rng, shape):
    case = random_case(rng, shape)
    results = run_all(device, case)
    np.testing.assert_array_equal(results.pop("train/running_mean"), case["mean"])
    np.testing.assert_array_equal(results.pop("train/running_var"), case["var"])
    for name, result in results.items():
        assert result.shape in (shape, shape[1:2]), name
        assert not result.any(), name
    assert not np.signbit(results["train/gbeta"]).any()  # an empty sum is +0


@pytest.mark.parametrize(("scale", "kept_in"), [(1e3, np.float16), (1e25, np.float32)])
def test_running_statistics_stay_where_a_new_value_would_not_fit(device, rng, scale, kept_in):
    x = (rng.standard_normal((64, 2)) * [scale, 1]).astype(np.float32)
    mean, var = device.put(np.zeros(2, kept_in)), device.put(np.ones(2, kept_in))
    numbn.batch_norm(device.put(x), running_mean=mean, running_var=var, decay=0.5)
    expected = [0, x[:, 1].mean() / 2], [1, (1 + x[:, 1].var(ddof=1)) / 2]
    np.testing.assert_allclose([device.get(mean), device.get(var)], expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "powers", "widest"),
    [(np.float64, range(-320, 308, 5), (-144, 149)), (np.float32, range(-44, 38), (-35, 35))],
    ids=["float64", "float32"],
)
@pytest.mark.parametrize("shape", [(24,), (2, 36)], ids=["interleaved", "planar"])
def test_at_any_scale_a_channel_is_right_or_nan(device, rng, dtype, powers, widest, shape):
    powers = np.array(powers)
    base = np.float32(rng.standard_normal(shape)).astype(np.float64)
    x = np.moveaxis(np.multiply.outer(10.0**powers, base), 0, 1).astype(dtype, order="C")
    y = np.moveaxis(normalize(device, x, eps=0), 1, 0)
    for power, channel in zip(powers, y, strict=True):
        if widest[0] <= power <= widest[1] or not np.isnan(channel).all():
            assert_close(channel, (base - base.mean()) / base.std(), f"1e{power}")


@pytest.mark.parametrize("value", [0.0, 1e-200, 1e200])
def test_a_constant_channel_is_told_from_one_whose_variance_underflows(device, value):
    x = np.array([[value, 0.0], [value, 1e-200], [value, -1e-200]])
    np.testing.assert_array_equal(normalize(device, x, eps=0), [[0, np.nan]] * 3)


@pytest.mark.huge
@pytest.mark.parametrize("shape", [(2**15 + 1, 2, 2**15), (2**29 + 2, 4), (1, 1, 2**31 + 64)])
def test_over_two_billion_elements(device, shape):
    x = np.ones(shape, np.float16)
    flat = x.reshape(-1)
    flat[-8:] = 2**15  # past the reach of a 32-bit index
    raised = np.bincount(np.unravel_index(np.arange(x.size - 8, x.size), shape)[1])
    share = raised / (x.size // shape[1])
    mean, var = 1 + share * (2**15 - 1), share * (1 - share) * (2**15 - 1) ** 2

    x = device.put(x)
    y, stats = numbn.batch_norm_forward(x, eps=1.0, out=x)
    np.testing.assert_allclose(device.get(stats.mean), mean, rtol=1e-9)
    np.testing.assert_allclose(device.get(stats.var), var, rtol=1e-6)
    expected = (2**15 - mean[-1]) / np.sqrt(var[-1] + 1)
    np.testing.assert_allclose(device.get(y).reshape(-1)[-1], expected, rtol=1e-3)
