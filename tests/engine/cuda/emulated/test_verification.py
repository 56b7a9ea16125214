"""A kernel that gives wrong values never gives them to a user."""

import contextlib
import functools
import re
import warnings

import numpy as np
import pytest
from numba import cuda

import numbn
from numbn._engine import gpu_support
from numbn._engine.cuda import driver, launcher, verification
from numbn._engine.gpu_support import GpuKernelError

from ....emulated_gpu import card, ptx
from ....emulated_gpu import driver as stand_in
from ....processes import run_python

CHANNELS = iter(range(3, 1000))  # a shape that is new to the engine takes the way of a first use


@pytest.fixture(autouse=True)
def _nothing_is_checked_yet(monkeypatch):
    monkeypatch.setattr(verification, "_verdicts", {})
    launcher._prepare_copy.cache_clear()


@contextlib.contextmanager
def sabotaged(kernel, right, wrong):
    """Stands for a compiler that gets one instruction wrong, in the kernels whose names match."""

    @functools.cache
    def miscompiled(library, target):
        text = card.ptx_of(library, target)
        is_chosen = re.search(kernel, library._entry_name)
        assert right in text or not is_chosen
        return ptx.Kernel(text.replace(right, wrong) if is_chosen else text)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(card, "kernel_of", miscompiled)
        yield


def batch(rng):
    return cuda.to_device(rng.standard_normal((4, next(CHANNELS), 68), np.float32))


@pytest.mark.parametrize(
    "fault",
    [
        ("reduce", "add.f32", "max.f32"),
        ("reduce", "add.f32", "unheard.of"),
        ("apply", "sub.f32", "add.f32"),
        ("apply", "sqrt.rn.f64", "abs.f64"),
    ],
    ids=["sums", "does not run", "map", "solve"],
)
def test_a_broken_kernel_raises_each_time_and_writes_nothing(rng, fault):
    x = batch(rng)
    before, mean = x.copy_to_host(), cuda.to_device(np.zeros(x.shape[1], np.float32))
    var = cuda.to_device(np.ones(x.shape[1], np.float32))
    with sabotaged(*fault):
        for _ in range(2):
            with pytest.raises(GpuKernelError, match=r"for forward in float32 .* on cuda:0"):
                numbn.batch_norm(x, running_mean=mean, running_var=var, out=x)
    np.testing.assert_array_equal(x.copy_to_host(), before)
    assert not mean.copy_to_host().any()


@pytest.mark.parametrize(("operation", "inputs"), [("forward", 1), ("backward", 2)])
def test_a_converted_model_falls_back_and_says_so(monkeypatch, operation, inputs):
    torch = pytest.importorskip("torch")
    from numbn.torch import _devices

    from ..test_pytorch import assert_like_the_stock_model

    monkeypatch.setattr(gpu_support, "SMALLEST_WORTHWHILE", 0)
    monkeypatch.setattr(_devices, "_failures", [])
    said = f"use PyTorch's operator on the GPU: numbn's CUDA kernel for {operation} in float32"
    of_that_pass = f"reduce.*UniTupleI10float32_2aLi{inputs}E"  # the type of its inputs, mangled
    form = torch.float32, torch.contiguous_format
    with sabotaged(of_that_pass, "sub.f32", "add.f32"):
        with pytest.warns(UserWarning, match=said):
            assert_like_the_stock_model(*form, channels=next(CHANNELS))
        with warnings.catch_warnings(action="error"):
            assert_like_the_stock_model(*form, channels=next(CHANNELS))


def test_a_broken_copy_raises(gpu):
    x = gpu.put(np.ones((4, next(CHANNELS), 136), np.float32)[..., ::2])
    complaint = pytest.raises(GpuKernelError, match="a strided copy gives wrong results")
    with sabotaged("rearrange", "st.global", "ld.global"), complaint:
        numbn.batch_norm(x)


def test_a_kernel_is_checked_once_for_each_device(rng, launches):
    counts = []
    for device in (0, 0, 1):
        with cuda.gpus[device]:
            numbn.batch_norm(batch(rng))
        counts.append(len(launches) - sum(counts))
    assert counts == [4, 2, 4]


def test_a_graph_capture_takes_only_kernels_that_are_checked(rng):
    stream = cuda.stream()
    first, second = (batch(rng).bind(stream) for _ in range(2))
    with stand_in.capturing(int(stream)), pytest.raises(GpuKernelError, match="before capturing"):
        numbn.batch_norm(first, out=first)
    numbn.batch_norm(second, out=second)
    with stand_in.capturing(int(stream)):
        numbn.batch_norm(first, out=first)
    np.testing.assert_allclose(first.copy_to_host().std((0, 2)), 1, 1e-4)


def test_the_first_calls_of_several_threads_make_each_thing_once():
    """Each slow step is made slower, so that every thread is inside it unless a lock says no."""
    code = f"""
        import threading, time, numpy as np, tests.devices, numbn
        from concurrent.futures import ThreadPoolExecutor
        from numba.cuda.cudadrv import driver as numbas
        from {driver.__package__} import driver

        made = []
        def slowed(function):
            def slow(*arguments, **options):
                made.append(function.__name__)
                time.sleep(0.2)
                return function(*arguments, **options)
            return slow
        numbas.Device.__init__, driver.cached = map(slowed, (numbas.Device.__init__, driver.cached))

        together = threading.Barrier(4)
        def first_call(_):
            together.wait()
            layer = numbn.BatchNorm(4, device="cuda")
            with driver.using(0):
                x = driver.to_device(np.float32([[0] * 4, [2] * 4]))
            together.wait()
            y = layer(x)
            with driver.using(0):
                return y.copy_to_host().round().tolist()
        results = list(ThreadPoolExecutor(4).map(first_call, range(4)))
        print(results == [[[-1] * 4, [1] * 4]] * 4, made.count("__init__"), made.count("cached"))
    """
    assert run_python(code) == "True 2 4\n"  # two devices; the norm's two kernels, and two copies
