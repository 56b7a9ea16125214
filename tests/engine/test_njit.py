"""Inside `@njit` code, each function gives the bits that it gives from Python."""

import pickle

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

import numbn

from ..processes import run_python
from .fused import fused_case
from .support import in_order, random_case


def assert_same(compiled, plain):
    assert type(compiled) is type(plain)
    if isinstance(plain, np.ndarray):
        np.testing.assert_array_equal(compiled, plain, strict=True)
        assert plain.ndim < 3 or not plain.size or compiled.strides == plain.strides
    elif isinstance(plain, tuple):
        for pair in zip(compiled, plain, strict=True):
            assert_same(*pair)
    for name in ("residual", "beta", "count", "mean", "var", "inv_std", "eps", "channel_axis"):
        if not isinstance(plain, np.ndarray) and not callable(getattr(plain, name, len)):
            assert_same(getattr(compiled, name), getattr(plain, name))
    assert not isinstance(plain, int | float) or compiled == plain


def check(function, *arguments):
    """Each gets arguments of its own, and must change them alike."""
    own = [a.copy("K") if isinstance(a, np.ndarray) and a.ndim == 1 else a for a in arguments]
    found = function(*own)
    assert_same(found, function.py_func(*arguments))
    assert_same(tuple(own), arguments)
    return found


@numba.njit
def step(x, gy, gamma, beta, mean, var, axis):
    y, stats = numbn.batch_norm_forward(
        x, gamma, beta, channel_axis=axis, running_mean=mean, running_var=var, activation="relu"
    )
    gx, ggamma, gbeta = numbn.batch_norm_backward(gy, x, gamma, stats)
    return y, stats, gx, ggamma, gbeta, stats.inv_std


def arguments_of_step(rng, shape, axis):
    case = random_case(rng, shape, (axis,))
    return *map(case.get, ("x", "gy", "gamma", "beta", "mean", "var")), axis


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((9, 5, 49), 1), ((40, 3, 21), -1), ((9, 1, 7), 1), ((0, 3, 2), 1), ((32, 50, 197), 1)],
)
def test_a_training_step(rng, shape, axis):
    check(step, *arguments_of_step(rng, shape, axis))


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (1, lambda gy: gy[1:], "gy does not have the shape of x"),
        (2, lambda gamma: gamma[1:], "gamma does not have the channel shape of x"),
        (6, lambda axis: 3, "channel_axis is out of range"),
    ],
)
def test_a_wrong_shape_is_named(rng, position, change, message):
    arguments = list(arguments_of_step(rng, (9, 5, 49), 1))
    arguments[position] = change(arguments[position])
    with pytest.raises(ValueError, match=message):
        step(*arguments)


def test_an_overlap_is_refused_before_anything_is_written(rng):
    x, gy, gamma, beta, mean, _, axis = arguments_of_step(rng, (9, 5, 49), 1)
    before = mean.copy()
    with pytest.raises(ValueError, match="running_mean overlaps running_var"):
        step(x, gy, gamma, beta, mean, mean, axis)
    np.testing.assert_array_equal(mean, before)


def test_any_strides_and_channel_axes_with_stats_from_python(rng):
    @numba.njit
    def second(ggx, gy, x, gamma, stats, residual):
        found = numbn.batch_norm_double_backward(
            ggx, gamma, None, gy, x, gamma, stats, residual=residual
        )
        return found, found.residual, found.gy

    for axes, order in [((0, 2), (3, 1, 0, 2)), ((1, 2), (0, 3, 2, 1))]:
        case = fused_case(rng, (4, 3, 5, 6), axes, np.float64)
        x, gy = in_order(case["x"], order), case["gy"][::-1]
        gamma, residual = case["gamma"].astype("f4"), case["residual"]
        options = {"activation": "silu", "residual": residual, "mask": case["mask"]}
        stats = numbn.batch_norm_forward(x, gamma, channel_axis=axes, **options)[1]
        check(second, case["ggx"], gy, x, gamma, stats, residual)


def test_given_statistics(rng):
    @numba.njit
    def fixed(x, gy, ggx, gamma, mean, var, mask, out):
        y = numbn.fixed_batch_norm(
            x, gamma, None, mean, var, activation=("leaky_relu", 0.2), mask=mask, out=out
        )
        first = numbn.fixed_batch_norm_backward(gy, x, gamma, mean, var, eps=0.5)
        second = numbn.fixed_batch_norm_double_backward(
            ggx, None, None, mean, None, gy, x, gamma, mean, var
        )
        return y.copy(), first, second

    case = random_case(rng, (9, 5))
    arrays = map(case.get, ("x", "gy", "ggx", "gamma", "mean", "var"))
    check(fixed, *arrays, np.arange(9) % 3, np.zeros((9, 10), "f4")[:, ::2])


def test_moments_merge(rng):
    @numba.njit
    def merged(x):
        return numbn.moments(x[:4], channel_axis=()).merge(numbn.moments(x[4:], channel_axis=()))

    x = rng.normal(3, 1, (9, 5))  # a mean near 0 has no relative accuracy, in NumPy either
    found, in_python = pickle.loads(pickle.dumps(merged(x))), merged.py_func(x)
    assert (found.count, found.mean, found.var) == (45, in_python.mean, in_python.var)
    np.testing.assert_allclose([found.mean, found.var], [x.mean(), x.var()], rtol=1e-14)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, name: numbn.batch_norm(x > 0), "it must be a float32 or float64 array"),
        (lambda x, name: numbn.batch_norm(x, activation=name), "its name must be a constant"),
        (lambda x, name: numbn.batch_norm(x, activation="tanh"), "activation must be None, 'relu'"),
        (lambda x, name: numbn.batch_norm(x, momentum=0.1), "takes decay, not momentum"),
        (lambda x, name: numbn.batch_norm_backward(x, x, None, x), "stats must come from"),
    ],
)
def test_a_wrong_type_says_what_fits(function, message):
    with pytest.raises(TypingError, match=message):
        numba.njit(function)(np.ones((2, 3)), "relu")


def test_from_the_cache_and_inside_a_prange_on_every_threading_layer(tmp_path):
    (tmp_path / "program.py").write_text("""
import numba, numpy as np, numbn

@numba.njit(cache=True, parallel=True)
def each(batches):
    for at in numba.prange(len(batches)):
        numbn.batch_norm(batches[at], out=batches[at])

x = np.random.default_rng(0).standard_normal((3, 40_000, 64), np.float32)
normalized = x.copy()
each(normalized)
assert np.array_equal(normalized, [numbn.batch_norm(batch) for batch in x])
print(len(each.stats.cache_hits))
""")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import program"
    layers = "omp", "workqueue", "omp"
    hits = [
        run_python(code, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS="2") for layer in layers
    ]
    assert list(map(int, hits)) == [0, 1, 1]
