"""What is particular to the CUDA kernels, on a GPU or on the emulated one."""

import numpy as np
import pytest

import numbn
from numbn._engine import run
from numbn._engine.cuda import tiling
from numbn._engine.maths import operations, synchronized

from ...reference import Reference
from ..support import BFLOAT16, FLOATS, assert_all_right, assert_close, random_case, run_all

# The shape, whether it is planar, and the lanes of float32.
LAYOUTS = {
    "planar": ((303, 2, 132), True, 4),
    "planar, 8-byte packs": ((303, 2, 66), True, 2),
    "planar, ragged": ((303, 2, 67), True, 1),
    "ragged, taken as rows": ((3232, 2, 34), False, 4),
    "short runs": ((4040, 3, 4), False, 4),
    "interleaved, a last group in part": ((3535, 20), False, 4),
    "many channels": ((301, 4100), False, 4),
    "three channels, rows joined": ((28_280, 3), False, 4),
    "three channels, odd rows": ((7171, 3), False, 1),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_several_blocks_share_the_work(gpu, rng, name):
    shape, is_planar, lanes = LAYOUTS[name]
    layout = tiling.for_data(*(*shape, 1)[:3], 4, 16)
    assert (layout.is_planar, layout.lanes) == (is_planar, lanes)
    assert layout.chunks > 1
    assert_all_right(gpu, random_case(rng, shape, offset=1e4))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(2, 2, 72), (9, 8)], ids=str)
def test_a_misaligned_input_gets_narrower_accesses(gpu, rng, shape, dtype):
    case = random_case(rng, shape, dtype=dtype, offset=3.0)
    assert_first_order_is_right(gpu, case["x"], case["gy"])  # the same plan must serve both
    room = np.zeros(case["gy"].size + 1, dtype)
    room[1:] = case["gy"].ravel()
    assert_first_order_is_right(gpu, case["x"], room[1:].reshape(shape))


def gradients(gpu, x, gy, eps):
    x, gy = gpu.put(x), gpu.put(gy)
    y, stats = numbn.batch_norm_forward(x, eps=eps)
    return map(gpu.get, (y, *numbn.batch_norm_backward(gy, x, None, stats)))


def assert_first_order_is_right(gpu, x, gy, eps=1e-5):
    reference = Reference(x, None, (1,), eps)
    expected = reference.forward(), *reference.backward(gy)
    for found, wanted in zip(gradients(gpu, x, gy, eps), expected, strict=True):
        assert_close(found, wanted, data=x.dtype)


@pytest.fixture(params=[(512, 2, 128), (16_384, 4)], ids=["planar", "interleaved"])
def case(request, rng):
    return random_case(rng, request.param)


def test_sums_of_gradients_with_a_large_mean_lose_nothing(gpu, case):
    assert_first_order_is_right(gpu, case["x"] + np.float32(1e6), case["gy"] + np.float32(1e4))


@pytest.mark.parametrize("row", [0, 1, -1])
def test_a_whole_sample_of_outliers_costs_no_accuracy(gpu, case, row):
    case["x"][row] += 1e4
    case["gy"][row + 1] *= 1e3
    assert_first_order_is_right(gpu, case["x"], case["gy"])


@pytest.mark.parametrize("shape", [(127, 4, 512), (65_532, 4)], ids=["planar", "interleaved"])
@pytest.mark.parametrize("kind", ["sorted", "borders", "heavy tails"])
def test_long_chunks_of_uneven_data_cost_no_accuracy(gpu, rng, monkeypatch, shape, kind):
    """With one block wanted, each thread takes as many steps as any ever does."""
    monkeypatch.setattr(tiling, "BLOCKS", 1)
    monkeypatch.setattr(tiling, "_MULTIPROCESSORS", 1)
    x, gy = rng.standard_normal((2, *shape), np.float32)
    if kind == "sorted":
        x = np.sort(x, 0)
    elif kind == "borders":
        x[: len(x) // 50] += 1e3
        x[-len(x) // 50 :] += 1e3
    else:
        x = x**7
    assert_first_order_is_right(gpu, x, gy)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_squares_may_be_beyond_float32(gpu, case, scale, dtype):
    x, gy = ((case[name] * scale).astype(dtype) for name in ("x", "gy"))
    assert_first_order_is_right(gpu, x, gy, eps=0.0)


def test_tiny_deviations_are_noticed_though_they_cancel(gpu):
    x = np.float32([[-1e-25], [0], [1e-25]])
    np.testing.assert_allclose(gpu.get(numbn.moments(gpu.put(x)).var), x.var(0, float), 1e-12)


def test_the_same_call_gives_the_same_bits(gpu, case):
    np.testing.assert_equal(run_all(gpu, case), run_all(gpu, case))


def test_an_operation_may_be_cut_in_two(gpu, case):
    """Reduce alone, then map alone, as synchronized batch norm does."""
    x, gy, gamma = (gpu.put(case[name]) for name in ("x", "gy", "gamma"))
    stats = numbn.batch_norm_forward(x)[1]
    named = {"x": x, "gy": gy, "gamma": gamma, "out": None}
    named |= stats._kept | {"mean": stats.mean, "r": stats.inv_std}
    named |= run(synchronized.first_half(operations.BACKWARD), named, 1)
    gx = run(synchronized.second_half(operations.BACKWARD), named, 1)["gx"]
    expected = Reference(case["x"], case["gamma"], (1,), 1e-5).backward(case["gy"])[0]
    assert_close(gpu.get(gx), expected)
