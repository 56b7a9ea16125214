"""What forward and backward cost on ResNet-50's shapes at batch 32, counted as the kernels run."""

import math

import numpy as np
import pytest
from numba import cuda

import numbn
from numbn._engine.cuda import driver

from ....emulated_gpu import card
from ...support import BFLOAT16, random_case, run_all
from ..variants import RESNET_50

# The assembler expands these into about so many float64 instructions.
EXPANDED = {"div": 10, "rcp": 10, "sqrt": 12}
# A channel's fixed costs weigh most on the smallest. The others take the emulator a minute.
SHAPES = [
    pytest.param(*shape, marks=() if shape in [(512, 7), (256, 14)] else pytest.mark.huge)
    for shape in RESNET_50
]


def float64_instructions(launches):
    """Moves and selections of float64 values take no arithmetic unit."""
    return sum(
        count * EXPANDED.get(opcode.split(".")[0], 1)
        for launch in launches
        for opcode, count in launch.executed.items()
        if ".f64" in opcode and not opcode.startswith(("ld.", "st.", "mov.", "selp."))
    )


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), BFLOAT16], ids=str)
@pytest.mark.parametrize("axis", [1, 3], ids=["planar", "last"])
@pytest.mark.parametrize(("channels", "side"), SHAPES)
def test_an_element_takes_at_most_a_quarter_of_a_float64_instruction(
    rng, record_property, channels, side, axis, dtype
):
    shape = [32, side, side]
    shape.insert(axis, channels)
    x = driver.to_device(rng.standard_normal(shape, np.float32).astype(dtype))
    gamma, beta, mean, var = (cuda.to_device(np.ones(channels, np.float32)) for _ in range(4))
    running = {"running_mean": mean, "running_var": var, "channel_axis": axis}
    with card.launches() as forward:
        y, stats = numbn.batch_norm_forward(x, gamma, beta, **running)
    with card.launches() as backward:
        numbn.batch_norm_backward(y, x, gamma, stats)
    # The check of a kernel's first use may come before the call's own two launches.
    costs = [float64_instructions(each[-2:]) / math.prod(shape) for each in (forward, backward)]
    record_property("float64 instructions", costs)
    assert 0 < min(costs) <= max(costs) <= 0.25


@pytest.mark.parametrize("shape", [(3, 2, 132), (3535, 20)], ids=["planar", "interleaved"])
def test_an_operation_is_two_launches_and_inference_one(gpu, rng, shape):
    run_all(gpu, case := random_case(rng, shape))
    with card.launches() as launches:
        run_all(gpu, case)
    kinds = ["reduce" if "reduce" in launch.name else "map" for launch in launches]
    assert kinds == [*["reduce", "map"] * 3, "map", *["reduce", "map"] * 2]
