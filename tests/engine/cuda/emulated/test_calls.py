"""Calls among devices, streams, threads and processes, and what a warm one asks of the driver."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver
from numba import cuda
from numba.cuda.cudadrv.driver import CudaAPIError

import numbn

from ....emulated_gpu import cupy as pooled
from ....emulated_gpu import driver as stand_in
from ....processes import run_python

pytestmark = pytest.mark.filterwarnings("error")

SHAPE = 4, 8, 64


def new(shape=SHAPE, **options):
    return cuda.device_array(shape, np.float32, **options)


@pytest.fixture(autouse=True, scope="module")
def _kernels_are_checked():
    """So that the launches of those checks are not among the ones that the tests see."""
    for device in (1, 0):
        with cuda.gpus[device]:
            numbn.batch_norm(new())
    cuda.current_context()  # as PyTorch and CuPy leave one current


def input_of(launch):
    return launch.parameters[7]  # after the tiling, the spread and the channel count


def workspace_of(launch):
    return launch.parameters[-2 if "reduce" in launch.name else -1]


def address(array):
    return array.device_ctypes_pointer.value


def current_context():
    return int(driver.cuCtxGetCurrent()[1])


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def allocations():
    gc.collect()
    cuda.current_context().memory_manager.deallocations.clear()
    return stand_in.live_blocks()


def training_step():
    x, (gamma, mean, var) = pooled.empty(SHAPE, "f4"), [pooled.empty((8,), "f4") for _ in range(3)]

    def step():
        y, stats = numbn.batch_norm_forward(x, gamma, running_mean=mean, running_var=var)
        numbn.batch_norm_backward(y, x, gamma, stats)

    return step


# A warm call


def test_a_warm_call_only_launches_and_so_can_be_captured(launches):
    step = training_step()
    step()
    launches.clear()
    with stand_in.calls() as names:
        step()
    assert names == ["cuCtxGetCurrent", "cuLaunchKernel", "cuLaunchKernel"] * 2
    assert len(launches) == 4


def test_so_does_one_on_numbas_arrays_that_is_given_its_output():
    x = new(stream=cuda.stream())
    numbn.batch_norm(x, out=x)
    with stand_in.calls() as names:
        numbn.batch_norm(x, out=x)
    assert set(names) == {"cuCtxGetCurrent", "cuLaunchKernel"}


def test_a_layers_step_stays_on_the_device_and_waits_for_nothing():
    layer, x = numbn.BatchNorm(8, device="cuda"), pooled.empty(SHAPE, "f4")
    for _ in range(3):
        with stand_in.calls() as names:
            layer.backward(layer(x))
    assert set(names) == {"cuCtxGetCurrent", "cuLaunchKernel"}


def test_a_warm_step_is_few_python_calls():
    step, events = training_step(), []
    step()
    with stand_in.watching("launch", None):  # the emulator is Python too
        sys.setprofile(lambda _, event, __: events.append(event))
        step()
        sys.setprofile(None)
    assert events.count("call") < 300


def test_a_workspace_that_a_graph_may_hold_outlives_a_larger_call(launches):
    stream = cuda.stream()
    numbn.batch_norm(new(stream=stream))
    numbn.batch_norm(new((4, 512, 64), stream=stream))
    allocations()
    small, large = workspace_of(launches[0]), workspace_of(launches[2])
    assert small != large
    assert stand_in.block_at(small)


def test_a_thousand_calls_leave_as_much_behind_as_ten():
    source, out, left = new(stream=cuda.stream()), new(), []
    for calls in (10, 1000):
        for number in range(calls):
            x = source.bind(cuda.external_stream(int(source.stream)))
            numbn.batch_norm(x, out=out if number % 10 else None)
        left.append(allocations())
    assert left[0] == left[1]


def test_a_launch_that_is_refused_raises_and_restores_the_context():
    x, before = new(), current_context()
    with stand_in.watching("launch", lambda _: 701), pytest.raises(CudaAPIError, match="RESOURCES"):
        numbn.batch_norm(x)
    assert current_context() == before


# Streams


def test_two_views_of_one_stream_are_on_one_stream(launches):
    stream = cuda.stream()
    x, gamma = (cuda.as_cuda_array(new(shape, stream=stream)) for shape in (SHAPE, 8))
    assert x.stream is not gamma.stream
    assert int(numbn.batch_norm(x, gamma).stream) == int(stream)
    assert {seen.stream for seen in launches} == {int(stream)}


def test_the_default_stream_by_name_is_no_stream_of_its_own(launches):
    stream = cuda.stream()
    numbn.batch_norm(new(stream=stream), new(8, stream=cuda.default_stream()))
    assert {seen.stream for seen in launches} == {int(stream)}


def test_arrays_on_two_streams_are_refused(launches):
    with pytest.raises(TypeError, match=r"gamma is .* bound to .*, but x is .* bound to"):
        numbn.batch_norm(new(stream=cuda.stream()), new(8, stream=cuda.stream()))
    assert not launches


def test_each_stream_has_a_workspace_of_its_own(launches, monkeypatch):
    streams, x = [cuda.stream(), cuda.stream()], pooled.empty(SHAPE, "f4")
    for stream in streams:
        monkeypatch.setattr(pooled.current, "stream", int(stream))
        numbn.batch_norm(x)
        numbn.batch_norm(new(stream=stream))
    assert [seen.stream for seen in launches] == [int(s) for s in streams for _ in range(4)]
    assert len(set(map(workspace_of, launches))) == 4


# Devices


@pytest.mark.parametrize("empty", [new, lambda: pooled.empty(SHAPE, "f4")], ids=["numba", "pooled"])
def test_another_device_gets_its_own_code_and_the_callers_stays_current(launches, empty):
    here = empty()
    with cuda.gpus[1], pooled.Device(1):
        there = empty()
    with cuda.gpus[0]:
        before = current_context()
        for x in (there, here, there):
            numbn.batch_norm(x)
            assert current_context() == before
    assert [seen.device for seen in launches] == [1, 1, 0, 0, 1, 1]
    targets = {(seen.device, seen.target) for seen in launches}
    assert targets in ({(0, 90), (1, 80)}, {(0, 80), (1, 90)})


def test_arrays_on_two_devices_are_refused():
    with pytest.raises(TypeError, match=r"on cuda:1, but x is .* on cuda:0"):
        numbn.BatchNorm(8, device="cuda:1")(new())


def test_a_layer_on_another_device_gives_its_state(launches):
    layer = numbn.BatchNorm(8, device="cuda:1")
    with cuda.gpus[1]:
        assert layer.gamma.copy_to_host().tolist() == [1] * 8
    layer.load_state_dict(layer.state_dict())
    assert {seen.device for seen in launches} == {1}


# Threads


def test_a_thread_without_a_context_is_left_without_one(launches):
    x = new()
    assert in_a_thread(lambda: (numbn.batch_norm(x), current_context()))[1] == 0
    assert len(launches) == 2


def test_threads_mix_neither_their_parameters_nor_their_workspaces(launches):
    inputs, together = [new((4, 24, 64)) for _ in range(4)], threading.Barrier(4, timeout=120)

    def work(x):
        for _ in range(25):
            together.wait()
            numbn.batch_norm(x, out=x)
        together.wait()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, inputs))
    assert len(launches) == 200
    assert set(map(input_of, launches)) == set(map(address, inputs))
    assert len({(input_of(each), workspace_of(each)) for each in launches}) == 4
    assert len(set(map(workspace_of, launches))) == 4


# Managed memory


def test_a_slice_of_a_managed_array_is_worked_on_where_it_lies(launches):
    stream = cuda.stream()
    whole = cuda.managed_array((6, 8, 64), np.float32, stream=stream)
    numbn.batch_norm(whole[1:][1:])
    assert input_of(launches[0]) == address(whole) + 2 * whole.strides[0]
    assert launches[0].stream == int(stream)


def test_a_copy_of_a_managed_array_is_on_the_host_whatever_its_class(launches):
    managed = cuda.managed_array((2, 1), np.float32)
    managed[:, 0] = 1, 3
    assert numbn.batch_norm(managed.copy(), eps=0).tolist() == [[-1], [1]]
    assert not launches


@pytest.mark.parametrize(("start", "overlaps"), [(0, False), (1, True), (7, True), (8, False)])
def test_an_output_that_overlaps_its_input_by_a_row_is_refused(start, overlaps):
    whole = new((12, 8, 64))
    x, out = whole[4:8], whole[start : start + 4]
    if overlaps:
        with pytest.raises(ValueError, match="out overlaps x"):
            numbn.batch_norm(x, out=out)
    else:
        assert numbn.batch_norm(x, out=out) is out


# Processes


def test_calls_go_on_after_the_context_is_closed():
    code = f"""
        import numbn, tests.devices
        from numba import cuda
        from tests.emulated_gpu import card
        with card.launches() as launches:
            old = cuda.device_array({SHAPE}, "f4")
            view, y = old[1:], numbn.batch_norm(old)
            cuda.close()
            numbn.batch_norm(cuda.device_array({SHAPE}, "f4"))
            for stale in (old, view, y):
                try:
                    numbn.batch_norm(stale)
                except ValueError as error:
                    print(error)
        print(len(launches))
    """
    refusal = "x's memory was freed when its context was closed; make it again"
    assert run_python(code).splitlines() == [refusal] * 3 + ["6"]  # two are the check's


def test_a_second_process_compiles_and_links_nothing():
    numbn.batch_norm(new())
    code = f"""
        import numbn, tests.devices
        from numba import cuda
        from numba.cuda.cudadrv import driver, nvvm
        nvvm.compile_ir = driver._Linker = None
        print(numbn.batch_norm(cuda.device_array({SHAPE}, "f4")).shape)
    """
    assert run_python(code) == f"{SHAPE}\n"
