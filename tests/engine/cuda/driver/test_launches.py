"""Every kernel is loaded and launched, with parameters that a card could run it on."""

import numpy as np
import pytest
from numba import cuda
from numba.cuda.cudadrv.devicearray import DeviceNDArray

import numbn
from numbn._engine.arrays.numba import on_stream
from numbn._engine.cuda import Launcher

from ....devices import NumbaGpu
from ...support import BFLOAT16
from .. import variants
from . import card

pytestmark = [pytest.mark.driver, pytest.mark.filterwarnings("error")]

RARE = [pytest.param(case, marks=pytest.mark.huge) for case in variants.RARE]


def array_for(work, name, misalignment):
    """One that ends where its allocation does."""
    is_full_size = name in (*work.operation.inputs, *work.operation.outputs)
    size = 1 if name == "mask" else work.channels
    size *= work.outer * work.inner if is_full_size or name == "mask" else 1
    start = misalignment * is_full_size
    return cuda.device_array(start + size * work.operands[name].dtype.itemsize, np.uint8)[start:]


@pytest.mark.parametrize("case", variants.COMMON + RARE, ids=str)
def test_each_kernel_gets_its_operands_and_stays_inside_them(case, launches):
    stream, operation = cuda.stream(), case.operation
    for work in case.works():
        arrays = [array_for(work, name, case.misalignment) for name in work.operands]
        settings = [0.5, 1.5, 2.5, 3.5, 4.5, 5.5]
        Launcher(work, on_stream(0, stream))(arrays, settings)

        addresses = [array.device_ctypes_pointer.value for array in arrays]
        named = dict(zip(work.operands, addresses, strict=True))
        named |= dict(zip(work.settings, settings, strict=False))
        routines = work.routines
        stages = {"reduce": routines.prepare, "solve": routines.solve, "map": routines.map}
        stages = {name: stage for name, stage in stages.items() if stage}
        assert [(seen.stage, seen.stream) for seen in launches] == [
            (s, int(stream)) for s in stages
        ]
        given = {seen.stage: seen.arguments for seen in launches}
        for name, stage in stages.items():
            assert given[name].settings == [named[each] for each in stage.settings]
            if name != "solve":
                assert given[name].inputs == [named[each] for each in stage.values]
                assert given[name].flags == named.get("mask", 0)
        solve = given["solve"]
        assert solve.given == [named[each] for each in routines.solve.own]
        assert solve.results == [named[each] for each in operation.results + operation.updated]
        if "reduce" in given:
            assert given["reduce"].partials == solve.partials
        if "map" in given:
            assert given["map"].outputs == [named[each] for each in operation.outputs]
            assert given["map"].table == solve.coefficients
        launches.clear()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_strided_arrays_are_copied_on_the_device(launches, dtype):
    x = NumbaGpu().put(np.ones((2, 8, 8, 32), dtype)[::-1, :, :, ::2])
    target = cuda.device_array(x.shape, dtype)
    on_stream(0, 0).copy(target, x)
    (seen,) = launches
    assert (seen.arguments.size, seen.arguments.shape) == (2048, [16, 8, 8, 2])
    assert seen.arguments.origin_strides == [2, 32, 256, -2048]


def test_the_passes_of_a_fused_and_masked_norm(launches):
    x, residual = (cuda.device_array((2, 8, 8, 16), BFLOAT16) for _ in "xr")
    mask = cuda.device_array((2, 1, 1, 16), np.int64)
    y, stats = numbn.batch_norm_forward(x, activation="gelu", residual=residual, mask=mask)
    numbn.batch_norm_backward(y, x, None, stats, residual=residual)
    assert [seen.stage for seen in launches] == ["rearrange", *["reduce", "solve", "map"] * 2]
    flags = {seen.arguments.flags for seen in launches if seen.stage in ("reduce", "map")}
    assert flags == {launches[0].arguments.target}


def test_an_empty_batch_reads_nothing(launches):
    assert numbn.batch_norm(cuda.device_array((0, 4, 64), np.float32)).shape == (0, 4, 64)
    assert "map" not in [seen.stage for seen in launches]


def test_an_array_that_is_shorter_than_it_says_is_noticed():
    short = cuda.device_array(4 * 64 - 1, np.float32)
    x = DeviceNDArray((1, 4, 64), (1024, 256, 4), np.float32, gpu_data=short.gpu_data)
    with pytest.raises(AssertionError, match="would overrun"), card.launches():
        numbn.batch_norm(x)
