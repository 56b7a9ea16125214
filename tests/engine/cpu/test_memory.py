"""A call holds its outputs and a little workspace, and touches nothing else."""

import tracemalloc

import numpy as np
import pytest

import numbn

from ...processes import run_python
from ..support import in_order, random_case


def workspace_of(call):
    call()
    tracemalloc.start()
    results = call()
    returned, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del results
    return peak - returned


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0)])
def test_no_full_size_temporary_even_where_orders_differ(rng, order, dtype):
    case = random_case(rng, (32, 16, 64, 64), dtype=dtype)
    x, gy, ggx = in_order(case["x"], order), case["gy"], case["ggx"]
    stats = numbn.batch_norm_forward(x)[1]
    for call in [
        lambda: numbn.batch_norm(x),
        lambda: numbn.fixed_batch_norm(x, None, None, stats.mean, stats.var),
        lambda: numbn.batch_norm_backward(gy, x, None, stats),
        lambda: numbn.batch_norm_double_backward(ggx, None, None, gy, x, None, stats),
        lambda: numbn.batch_norm(x, out=gy),
    ]:
        assert workspace_of(call) < x.nbytes / 20


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_nor_with_an_activation_a_residual_and_a_mask(rng, order):
    x, gy, residual = (in_order(a, order) for a in rng.standard_normal((3, 32, 64, 32, 32), "f4"))
    options = {"activation": "gelu", "residual": residual, "mask": rng.random((32, 32, 32)) < 0.5}
    stats = numbn.batch_norm_forward(x, **options)[1]
    for call in [
        lambda: numbn.batch_norm_forward(x, **options),
        lambda: numbn.batch_norm_backward(gy, x, None, stats, residual=residual),
    ]:
        assert workspace_of(call) < x.nbytes / 20


def test_an_absent_cotangent_is_not_allocated(rng):
    x = rng.standard_normal((32, 16, 4096), np.float32)
    stats = numbn.batch_norm_forward(x)[1]
    arguments = None, np.ones(16), None, x, x, None, stats
    assert workspace_of(lambda: numbn.batch_norm_double_backward(*arguments)) < x.nbytes / 20


def test_no_vector_reaches_past_the_end_of_an_array():
    """Each array ends where a page begins that may not be touched."""
    run_python("""
        import ctypes, mmap, numpy as np, numbn
        from tests.engine.support import random_case

        def at_the_edge(array):
            size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
            pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
            guard = ctypes.c_void_p(pages.ctypes.data + size)
            assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
            copy = pages[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
            copy[...] = array
            return copy

        for shape in [(3, 1), (41, 3), (5, 67), (9, 5, 3), (2, 3, 9), (3, 2, 47), (70_001, 5)]:
            for dtype in ("f4", "f2", "f8"):
                case = random_case(np.random.default_rng(0), shape, dtype=dtype, parameters=dtype)
                x, gy, _, gamma, beta, mean, var, *_ = map(at_the_edge, case.values())
                options = {"running_mean": mean, "running_var": var, "out": at_the_edge(x)}
                _, stats = numbn.batch_norm_forward(x, gamma, beta, **options)
                numbn.batch_norm_backward(gy, x, gamma, stats, out=gy)
                if dtype == "f4":
                    numbn.batch_norm(x, mask=at_the_edge(x[:, 0] > 0))
    """)


@pytest.mark.parametrize("width", [40, 41])
def test_a_value_that_two_vectors_hold_counts_once_even_if_infinite(width):
    x = np.ones((2, 2, width), "f4")
    x[0, 0, 39] = np.inf
    ggamma = numbn.fixed_batch_norm_backward(np.ones_like(x), x, None, [0.0] * 2, [1.0] * 2, eps=0)[
        1
    ]
    np.testing.assert_array_equal(ggamma, [np.inf, 2 * width])
