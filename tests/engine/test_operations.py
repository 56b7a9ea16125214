"""The six operations give what Chainer recorded, and what the reference computes."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import numbn

from .support import (
    DATA,
    FLOATS,
    FULL_SIZE,
    PER_CHANNEL,
    RESULTS,
    assert_all_right,
    in_order,
    random_case,
    run_all,
)


@pytest.mark.filterwarnings("ignore:x has one value per channel")
@pytest.mark.parametrize("number", range(15))
def test_matches_chainer(device, number):
    with np.load(DATA / "chainer_bn.npz") as archive:
        prefix = f"case{number:02}/"
        case = {key.removeprefix(prefix): archive[key] for key in archive if key.startswith(prefix)}
    # Chainer divides by gamma, and records NaN where that is 0.
    case["train/ggamma2"] = case.get("train/ggamma2_torch", case["train/ggamma2"])
    actual = run_all(device, case, tuple(case["channel_axes"]), case["eps"], case["decay"])
    assert len(RESULTS) == 20
    for name in RESULTS:
        np.testing.assert_allclose(
            actual[name], case[name], 1e-10, 1e-10, equal_nan=False, err_msg=name, strict=True
        )


@st.composite
def arrangements(draw, most):
    """A shape, its channel axes, and a way for each array to lie in memory."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 8, 9, 17, 40]), min_size=1, max_size=5))
    axes = draw(st.lists(st.sampled_from(range(len(shape))), unique=True, max_size=3))
    assume(np.prod(shape) <= most)
    # Gradients of fewer values are mostly cancellation, which float32 cannot resolve.
    assume(np.prod([size for axis, size in enumerate(shape) if axis not in axes]) >= 8)
    axes = tuple(axis - draw(st.sampled_from([0, len(shape)])) for axis in axes)
    return tuple(shape), axes


def scattered(data, array):
    """The same values in any axis order, perhaps with gaps or reversed."""
    order = data.draw(st.permutations(range(array.ndim)))
    steps = [data.draw(st.sampled_from([1, 1, 1, 1, 1, 2, -1])) for _ in array.shape]
    room = np.zeros(
        [abs(step) * n for step, n in zip(steps, array.shape, strict=True)], array.dtype
    )
    view = in_order(room, order)[(*[slice(None, None, step) for step in steps], ...)]
    view[...] = array
    return view


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_any_shape_axes_strides_and_types(device, dtype):
    @settings(max_examples=60)
    @given(arrangements(20_000), st.sampled_from(FLOATS), st.data())
    def check(arrangement, parameters, data):
        shape, axes = arrangement
        case = random_case(np.random.default_rng(0), shape, axes, dtype, 3.0, parameters)
        assert_all_right(device, {name: scattered(data, a) for name, a in case.items()}, axes)

    check()


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        (3, 2, 50_001),  # rows cut into pieces
        (1, 1, 200_003),
        (301, 3, 515),  # bands of rows
        (9, 70, 49),  # groups of short rows
        (5, 2100, 8),
        (70_001, 3),  # narrow rows read as one, and a short last one
        (20_011, 5, 3),
        (2500, 130),
        (260, 8300),  # groups and bands
        (8, 40_001),
    ],
    ids=str,
)
def test_work_that_is_cut_into_tiles(device, rng, shape, dtype):
    assert_all_right(device, random_case(rng, shape, dtype=dtype, offset=100.0))


@pytest.mark.parametrize(
    "absent",
    [["gamma"], ["beta", "gggamma", "ggmean"], ["ggx"], ["gy"], ["ggx", *PER_CHANNEL[4:]]],
    ids="-".join,
)
def test_none_is_one_for_gamma_and_zero_for_the_rest(device, rng, absent):
    assert_all_right(device, random_case(rng, (9, 3, 2)) | dict.fromkeys(absent))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0), (1, 0, 3, 2)])
@pytest.mark.parametrize("axes", [(1,), (1, 2), (0, 3)])
def test_results_keep_the_memory_order_of_x(device, rng, order, axes):
    case = random_case(rng, (4, 3, 5, 6), axes)
    case["x"] = in_order(case["x"], order)
    for name, result in assert_all_right(device, case, axes).items():
        assert result.ndim < 4 or result.strides == case["x"].strides, name


@pytest.mark.parametrize(
    ("data", "parameters", "per_channel"),
    [("f2", "f2", "f4"), ("f4", "f2", "f4"), ("f4", "f8", "f8"), ("f8", "f4", "f8")],
)
def test_result_types(device, rng, data, parameters, per_channel):
    results = run_all(device, random_case(rng, (9, 3), dtype=data, parameters=parameters))
    for name, result in results.items():
        expected = data if result.ndim == 2 else parameters if "running" in name else per_channel
        assert result.dtype == expected, name


def test_arguments_are_never_written_to(device, rng):
    case = random_case(rng, (4, 3, 35))
    before = {name: array.copy() for name, array in case.items()}
    for array in case.values():
        array.flags.writeable = False
    run_all(device, case)
    for name in FULL_SIZE + PER_CHANNEL:
        np.testing.assert_array_equal(case[name], before[name])


def test_the_default_channel_axes_follow_the_channel_shape(device, rng):
    x = device.put(rng.standard_normal((6, 3, 4, 2)))
    for shape, axes in [(None, (1,)), ((), ()), ((3,), (1,)), ((3, 4), (1, 2))]:
        parameter = None if shape is None else device.put(np.ones(shape))
        assert numbn.batch_norm_forward(x, parameter)[1].channel_axis == axes
        assert numbn.batch_norm_forward(x, None, parameter)[1].channel_axis == axes


@pytest.mark.parametrize("shape", [(9, 5), (4, 3, 37)])
@pytest.mark.parametrize("where", ["in place", "separate", "other order", "with gaps"])
def test_out_receives_the_result(device, rng, shape, where):
    case = random_case(rng, shape)
    expected = run_all(device, case)
    x, gamma, beta, mean, var = map(device.put, map(case.get, ("x", *PER_CHANNEL[:4])))
    stats = numbn.batch_norm_forward(x, gamma, beta)[1]
    for name, replaced, call in [
        ("train/y", "x", lambda a, out: numbn.batch_norm(a, gamma, beta, out=out)),
        ("fixed/y", "x", lambda a, out: numbn.fixed_batch_norm(a, gamma, beta, mean, var, out=out)),
        ("train/gx", "gy", lambda a, out: numbn.batch_norm_backward(a, x, gamma, stats, out=out).x),
        (
            "fixed/gx",
            "gy",
            lambda a, out: numbn.fixed_batch_norm_backward(a, x, gamma, mean, var, out=out).x,
        ),
    ]:
        source = device.put(np.asfortranarray(case[replaced]))
        room = {
            "separate": np.zeros(shape, "f4", order="F"),
            "other order": np.zeros(shape, "f4"),
            "with gaps": np.zeros((*shape, 2), "f4")[..., 0],
        }
        out = source if where == "in place" else device.put(room[where])
        assert call(source, out) is out
        np.testing.assert_allclose(device.get(out), expected[name], atol=1e-6, err_msg=name)


def test_gradients_are_named_for_their_arguments():
    assert numbn.Gradients._fields == ("x", "gamma", "beta")
    assert numbn.SecondOrderGradients._fields == ("x", "gamma", "gy")
    assert numbn.FixedGradients._fields == ("x", "gamma", "beta", "mean", "var")
    assert numbn.FixedSecondOrderGradients._fields == ("x", "gamma", "mean", "var", "gy")


def test_stats_describe_the_batch(device):
    _, stats = numbn.batch_norm_forward(device.put(np.array([[1.0], [5.0]])), eps=5.0)
    found = [device.get(array).item() for array in (stats.mean, stats.var, stats.inv_std)]
    assert found == [3.0, 4.0, 1 / 3]
    assert (stats.channel_axis, stats.eps) == ((1,), 5.0)
