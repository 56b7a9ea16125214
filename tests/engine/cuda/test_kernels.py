"""What is particular to the CUDA kernels, in the simulator or on a GPU."""

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import numbn
from numbn._engine import run
from numbn._engine.cuda import driver, tiling
from numbn._engine.maths import operations, synchronized

from ...devices import SIMULATING
from ...reference import Reference
from ..support import BFLOAT16, FLOATS, assert_all_right, assert_close, random_case, run_all

in_the_simulator = pytest.mark.skipif(not SIMULATING, reason="looks inside the simulator")

# For the simulator's small grids: (shape, is_planar, the lanes of float32).
LAYOUTS = {
    "planar": ((3, 2, 132), True, 4),
    "planar, 8-byte packs": ((3, 2, 66), True, 2),
    "planar, ragged": ((3, 2, 67), True, 1),
    "ragged, taken as rows": ((32, 2, 34), False, 4),
    "short runs": ((40, 3, 4), False, 4),
    "interleaved, a last group in part": ((35, 20), False, 4),
    "three channels, rows joined": ((280, 3), False, 4),
    "three channels, odd rows": ((71, 3), False, 1),
}


@pytest.fixture
def fresh_plans(monkeypatch):
    monkeypatch.setattr("numbn._engine.plan._plans", {})


@pytest.fixture
def guarded(monkeypatch):
    """In the simulator, fail on any access that is not wholly inside an array of the launch."""
    if not SIMULATING:
        return
    bounds, address_of, elements = set(), driver.address_of, driver.Pointer.elements

    def noting(array):
        bounds.add(byte_bounds(array))
        return address_of(array)

    def checking(pointer, index, count):
        start = pointer.address + index * pointer.dtype.itemsize
        stop = start + count * pointer.dtype.itemsize
        assert any(low <= pointer.address and low <= start and stop <= high for low, high in bounds)
        return elements(pointer, index, count)

    monkeypatch.setattr(driver, "address_of", noting)
    monkeypatch.setattr(driver.Pointer, "elements", checking)


@pytest.mark.usefixtures("guarded")
@pytest.mark.parametrize("name", LAYOUTS)
def test_several_blocks_share_a_channel(gpu, rng, name):
    shape, is_planar, lanes = LAYOUTS[name]
    if gpu.simulated:
        layout = tiling.for_data(driver.LIMITS, *(*shape, 1)[:3], 4, 16)
        assert (layout.is_planar, layout.lanes) == (is_planar, lanes)
        assert layout.grid.chunks > 1 or layout.spread > layout.grid.tiling.across * lanes
    else:
        shape = (101 * shape[0], *shape[1:])
    assert_all_right(gpu, random_case(rng, shape, offset=1e4))


@pytest.mark.usefixtures("guarded")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(2, 2, 72), (9, 8)], ids=str)
def test_a_misaligned_input_gets_narrower_accesses(gpu, rng, shape, dtype):
    case = random_case(rng, shape, dtype=dtype, offset=3.0)
    assert_all_right(gpu, case)  # the same plan must serve both
    room = np.zeros(case["gy"].size + 1, dtype)
    room[1:] = case["gy"].ravel()
    assert_all_right(gpu, case | {"gy": room[1:].reshape(shape)})


@in_the_simulator
@pytest.mark.usefixtures("guarded", "fresh_plans")
@pytest.mark.parametrize("shape", [(3, 1, 3004), (520, 12)], ids=str)
def test_blocks_of_a_real_card(gpu, rng, monkeypatch, shape):
    monkeypatch.setattr(driver, "WARP", 32)
    monkeypatch.setattr(driver, "LIMITS", tiling.Limits(warp=32, threads=256, blocks=1024, rows=16))
    grid = tiling.for_data(driver.LIMITS, *(*shape, 1)[:3], 4, 16).grid
    assert (grid.threads, grid.chunks) == (256, 2)
    x = random_case(rng, shape, offset=1e6)["x"]
    assert_close(gpu.get(numbn.batch_norm(gpu.put(x))), Reference(x, None, (1,), 1e-5).forward())


def gradients(gpu, x, gy, eps):
    x, gy = gpu.put(x), gpu.put(gy)
    y, stats = numbn.batch_norm_forward(x, eps=eps)
    return map(gpu.get, (y, *numbn.batch_norm_backward(gy, x, None, stats)))


def assert_first_order_is_right(gpu, x, gy, eps=1e-5):
    reference = Reference(x, None, (1,), eps)
    expected = reference.forward(), *reference.backward(gy)
    for found, wanted in zip(gradients(gpu, x, gy, eps), expected, strict=True):
        assert_close(found, wanted, data=x.dtype)


@pytest.fixture(params=[(4, 2, 128), (128, 4)], ids=["planar", "interleaved"])
def case(request, gpu, rng):
    outer, *others = request.param
    return random_case(rng, (outer * (1 if gpu.simulated else 2048), *others))


def test_sums_of_gradients_with_a_large_mean_lose_nothing(gpu, case):
    assert_first_order_is_right(gpu, case["x"] + np.float32(1e6), case["gy"] + np.float32(1e4))


@pytest.mark.parametrize("row", [0, 1, -1])
def test_a_whole_sample_of_outliers_costs_no_accuracy(gpu, case, row):
    case["x"][row] += 1e4
    case["gy"][row + 1] *= 1e3
    assert_first_order_is_right(gpu, case["x"], case["gy"])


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


@pytest.mark.usefixtures("fresh_plans")
def test_an_operation_is_three_launches_and_inference_two(gpu, rng, monkeypatch):
    launched, prepare = [], driver.prepare

    def noting(source, *grid):
        launch = prepare(source, *grid)
        return lambda *arguments: (launched.append(source.name.split("_")[0]), launch(*arguments))

    monkeypatch.setattr(driver, "prepare", noting)
    run_all(gpu, random_case(rng, (9, 3)))
    whole = ["reduce", "solve", "map"]
    assert launched == [*whole * 3, "solve", "map", *whole * 2]
