"""A bad argument raises an error that names it, before anything is written."""

import functools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import numbn

from ...reference import Reference
from ..support import assert_close


def arguments():
    return {
        "x": np.arange(24, dtype="f4").reshape(4, 3, 2),
        "gamma": np.ones(3),
        "beta": np.zeros(3),
        "running_mean": np.zeros(3),
        "running_var": np.ones(3),
        "out": np.zeros((4, 3, 2), "f4"),
    }


def read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("x", None, TypeError, "x must be an array, not None"),
        ("x", np.ones((4, 3, 2), int), TypeError, "x has type int64; it must be float16"),
        ("x", np.ones((4, 3, 2), complex), TypeError, "x has type complex128"),
        ("x", np.ones((4, 3, 2), ">f4"), TypeError, "x has type >f4, whose byte order"),
        ("x", "text", TypeError, "x has type <U4"),
        ("x", [[1.0], [1.0, 2.0]], TypeError, "x must be an array, and this list is not one"),
        ("x", np.ma.ones((4, 3, 2)), TypeError, "x is a masked array"),
        ("x", np.ones(3, "f4"), ValueError, r"channel_axis \(1,\) .*out of range .* shape \(3,\)"),
        ("gamma", np.ones(4), ValueError, r"gamma has shape \(4,\), .* needs \(3,\)"),
        ("beta", np.ones((1, 3, 1)), ValueError, r"beta has shape \(1, 3, 1\)"),
        ("gamma", np.ones(3, int), TypeError, "gamma has type int64"),
        ("channel_axis", 3, ValueError, "out of range"),
        ("channel_axis", (1, -2), ValueError, "names an axis twice"),
        ("channel_axis", 1.0, TypeError, "channel_axis must be an integer"),
        ("channel_axis", True, TypeError, "channel_axis must be an integer"),
        ("eps", -1e-5, ValueError, "eps must be finite and at least 0, not -1e-05"),
        ("eps", np.nan, ValueError, "eps must be finite"),
        ("eps", "1e-5", TypeError, "eps must be a real number"),
        ("decay", 2, ValueError, "decay must be between 0 and 1, not 2"),
        ("decay", None, TypeError, "decay must be a real number, not None"),
        ("activation", "tanh", ValueError, "activation must be None, 'relu', .*, not 'tanh'"),
        ("activation", ("relu", 0.1), ValueError, r"or \('leaky_relu', slope\), not"),
        ("activation", ("leaky_relu", np.inf), ValueError, "activation's slope must be finite"),
        ("activation", True, TypeError, "activation must be None"),
        ("residual", np.ones((4, 3, 1), "f4"), ValueError, r"residual has shape .* \(4, 3, 2\)"),
        ("residual", np.ones((4, 3, 2)), TypeError, "residual has type float64, but x has"),
        ("residual", lambda a: a["out"], ValueError, "out overlaps residual"),
        ("mask", np.ones((4, 3, 2), bool), ValueError, r"mask .* needs \(4, 2\), or \(4, 1, 2\)"),
        ("mask", np.ones(4, bool), ValueError, r"mask has shape \(4,\)"),
        ("mask", np.ones((4, 2)), TypeError, "mask has type float64; it must hold booleans or"),
        ("momentum", 0.1, TypeError, "decay=1 - momentum for PyTorch's .* decay=momentum"),
        ("axis", 1, TypeError, "unexpected keyword argument 'axis'"),
        ("running_mean", None, ValueError, "pass both, or neither"),
        ("running_mean", [0.0] * 3, TypeError, "running_mean .* must be an array, not list"),
        ("running_var", read_only(np.ones(3)), ValueError, "running_var is read-only"),
        ("running_var", lambda a: a["running_mean"], ValueError, "overlaps running_mean"),
        ("running_var", lambda a: a["gamma"][::-1], ValueError, "running_var overlaps gamma"),
        ("running_mean", lambda a: a["out"][0, :, 0], ValueError, "out overlaps running_mean"),
        ("out", np.ones((4, 3), "f4"), ValueError, r"out has shape \(4, 3\), but x has shape"),
        ("out", np.ones((4, 3, 2)), TypeError, "out has type float64, but x has type float32"),
        ("out", lambda a: read_only(a["out"]), ValueError, "out is read-only"),
        ("out", lambda a: a["x"][::-1], ValueError, "out overlaps x; it may be x itself"),
        ("out", lambda a: as_strided(a["out"], strides=(0, 8, 4)), ValueError, "repeat elements"),
    ],
)
def test_forward_refuses(name, value, error, message):
    numbn.batch_norm(**arguments(), channel_axis=1)  # a remembered plan must not excuse a check
    good = arguments()
    with pytest.raises(error, match=message):
        numbn.batch_norm(**good | {name: value(good) if callable(value) else value})
    np.testing.assert_equal(good, arguments())


def test_gradients_refuse_what_does_not_fit_the_forward_pass():
    x = arguments()["x"]
    gy, stats = numbn.batch_norm_forward(x)
    with pytest.raises(TypeError, match="stats must come from batch_norm_forward"):
        numbn.batch_norm_backward(gy, x, None, (stats.mean, stats.var))
    with pytest.raises(ValueError, match=r"gy has shape \(3, 3, 2\)"):
        numbn.batch_norm_backward(gy[1:], x, None, stats)
    with pytest.raises(TypeError, match="ggx has type float64"):
        numbn.batch_norm_double_backward(gy.astype(float), None, None, gy, x, None, stats)
    with pytest.raises(ValueError, match=r"stats.mean has shape \(3,\)"):
        numbn.batch_norm_backward(gy[:, 1:], x[:, 1:], None, stats)
    with pytest.raises(ValueError, match="out overlaps x; it may be gy itself"):
        numbn.batch_norm_backward(gy, x, None, stats, out=x)
    with pytest.raises(TypeError, match="var must be an array, not None"):
        numbn.fixed_batch_norm(x, None, None, stats.mean, None)


def test_gradients_refuse_to_disagree_with_the_forward_pass():
    x, out = arguments()["x"], arguments()["out"]
    plain, summed = (numbn.batch_norm_forward(x, residual=r)[1] for r in (None, x))
    first = functools.partial(numbn.batch_norm_backward, x, x, None, out=out)
    second = functools.partial(numbn.batch_norm_double_backward, x, None, None, x, x, None)
    for function in (first, second):
        with pytest.raises(ValueError, match="residual is missing: pass the one that the forward"):
            function(summed)
        with pytest.raises(ValueError, match="residual must be None"):
            function(plain, residual=x)
        with pytest.raises(TypeError, match="takes no activation: stats has that of the forward"):
            function(plain, activation="relu")
    with pytest.raises(ValueError, match="ggresidual must be None"):
        second(plain, ggresidual=x)
    assert not out.any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shape": -1}, ValueError, "negative size"),
        ({"shape": 2.5}, TypeError, "shape must be an integer"),
        ({"channel_axis": (1, 2)}, ValueError, "one axis for each"),
        ({"dtype": int}, TypeError, "dtype is int64; it must be float16"),
        ({"eps": -1}, ValueError, "eps"),
        ({"decay": 2}, ValueError, "decay"),
        ({"device": "tpu"}, ValueError, "device must be"),
        ({"momentum": None}, TypeError, "takes decay, not momentum"),
    ],
)
def test_the_layer_refuses(options, error, message):
    with pytest.raises(error, match=message):
        numbn.BatchNorm(**{"shape": 3} | options)


def test_columns_of_one_table_do_not_count_as_overlapping():
    table = np.array([[0.0, 1.0]] * 3)
    numbn.batch_norm(np.ones((2, 3)), running_mean=table[:, 0], running_var=table[:, 1], decay=0.5)
    np.testing.assert_array_equal(table, 0.5)


def test_lists_scalars_subclasses_and_misaligned_arrays_are_arrays(tmp_path, rng):
    x = np.zeros(1 + 4 * 600, np.uint8)[1:].view("f4").reshape(200, 3)
    x[...] = rng.standard_normal(x.shape)
    out = np.memmap(tmp_path / "y", "f4", "w+", shape=x.shape)
    assert numbn.batch_norm(x, [1.0, 2.0, 3.0], out=out) is out
    assert_close(np.asarray(out), Reference(x, [1, 2, 3], (1,), 1e-5).forward())
    assert_close(numbn.batch_norm(x, 2.0), Reference(x, 2.0, (), 1e-5).forward())


SHAPES = st.lists(st.integers(0, 3), max_size=3)
ANYTHING = st.one_of(
    st.builds(np.ones, SHAPES, st.sampled_from(["f4", "f4", "f8", "i1", "O"])),
    st.builds(np.broadcast_to, st.just(np.float32(1)), SHAPES),
    st.sampled_from([None, 1, -1, 0.5, (), (0, 1), [2], 2**70, "", {}, np.float32(1), np.nan]),
)


@pytest.mark.filterwarnings("ignore:x has one value per channel")
@settings(max_examples=500)
@given(st.dictionaries(st.sampled_from([*arguments(), "channel_axis", "eps", "decay"]), ANYTHING))
def test_any_arguments_give_a_result_or_a_clear_error(changes):
    options = {"x": np.ones((2, 3), "f4")} | changes
    try:
        assert numbn.batch_norm(**options).shape == np.shape(options["x"])
    except (TypeError, ValueError) as error:
        if not re.match("|".join([*options, "running_mean", "channel_axis"]), str(error)):
            raise
