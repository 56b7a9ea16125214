"""The host code of each array library, with the simulator in the place of the GPU.

PyTorch's tensors are real, though in host memory. CuPy is a stand-in made of NumPy.
"""

import contextlib
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from ...devices import SIMULATING

if not SIMULATING:
    pytest.skip("needs the simulator", allow_module_level=True)

from numba import cuda

import numbn
from numbn._engine.cuda import driver

from ...reference import Reference
from ..support import assert_all_right, assert_close, in_order, random_case
from .manual import check_examples


@pytest.fixture
def launches(monkeypatch):
    """The stream of each launch, then its arguments."""
    found, prepare = [], driver.prepare

    def noting(*arguments):
        launch = prepare(*arguments)
        return lambda stream, numbers: (found.append((stream, *numbers)), launch(stream, numbers))

    monkeypatch.setattr(driver, "prepare", noting)
    monkeypatch.setattr("numbn._engine.plan._plans", {})
    return found


def pytorch(monkeypatch, stream):
    torch = pytest.importorskip("torch")
    from numbn._engine.arrays import torch as tensors

    library = tensors.on_device.__wrapped__(torch.device("cuda:0"))
    library.device = torch.device("cpu")
    monkeypatch.setattr(tensors, "on_device", lambda _: library)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=stream.handle)
    )
    return SimpleNamespace(put=torch.from_numpy, get=torch.Tensor.numpy, kind=torch.Tensor)


class CuPyArray(np.ndarray):
    device = SimpleNamespace(id=0)
    data = property(lambda self: SimpleNamespace(ptr=self.ctypes.data))


def cupy(monkeypatch, stream):
    runtime = SimpleNamespace(
        Device=contextlib.nullcontext,
        get_current_stream=lambda _: SimpleNamespace(ptr=stream.handle),
    )
    normal = np.random.default_rng(0).standard_normal
    module = SimpleNamespace(
        ndarray=CuPyArray,
        empty=CuPyArray,
        cuda=runtime,
        asarray=lambda array: np.asarray(array).view(CuPyArray),
        ones_like=np.ones_like,
        random=SimpleNamespace(standard_normal=lambda *a, **k: normal(*a, **k).view(CuPyArray)),
    )
    monkeypatch.setitem(sys.modules, "cupy", module)
    monkeypatch.delitem(sys.modules, "numbn._engine.arrays.cupy", raising=False)
    return SimpleNamespace(put=lambda array: array.view(CuPyArray), get=np.asarray, kind=CuPyArray)


@pytest.fixture
def stream():
    return SimpleNamespace(handle=7)


@pytest.fixture(params=[pytorch, cupy])
def library(request, monkeypatch, stream):
    return SimpleNamespace(layer_device="cuda", **vars(request.param(monkeypatch, stream)))


def test_results_are_of_the_same_kind_and_order(library, rng):
    case = random_case(rng, (5, 3, 4))
    case["x"] = in_order(case["x"], (0, 2, 1))
    assert assert_all_right(library, case)["train/gx"].strides == case["x"].strides
    y, stats = numbn.batch_norm_forward(library.put(case["x"]))
    assert type(y) is type(stats.mean) is library.kind


def test_each_call_goes_on_the_stream_that_is_current_then(library, launches, stream):
    x = library.put(np.ones((4, 2)))
    numbn.batch_norm(x)
    stream.handle = 8
    numbn.batch_norm(x)
    assert [launch[0] for launch in launches] == [7, 7, 7, 8, 8, 8]


def test_a_layer_takes_any_librarys_arrays(library, launches, rng):
    layer, x = numbn.BatchNorm(3, decay=0.0, device="cuda"), random_case(rng, (9, 3))["x"]
    y = layer(library.put(x))
    assert type(y) is type(layer.backward(y).gamma) is library.kind
    assert {launch[0] for launch in launches} == {7}
    assert_close(library.get(y), Reference(x, None, (1,), 1e-5).forward())
    assert_close(layer.state_dict()["running_mean"], x.mean(0, np.float64))


def test_a_layers_array_may_be_replaced_by_one_of_another_library(library):
    layer = numbn.BatchNorm(2, device="cuda")
    layer.gamma = library.put(np.float32([3, 4]))
    assert layer.state_dict()["gamma"].tolist() == [3, 4]
    layer.load_state_dict(numbn.BatchNorm(2).state_dict())
    assert library.get(layer.gamma).tolist() == [1, 1]


def test_the_manuals_examples_run(monkeypatch, stream):
    cupy(monkeypatch, stream)
    check_examples()


def test_state_moves_between_devices(rng):
    x = rng.standard_normal((9, 3))
    trained, there, back = (numbn.BatchNorm(3, device=d) for d in ("cpu", "cuda:0", "cpu"))
    trained.running_mean[:] = x[0]
    there.load_state_dict(trained.state_dict())
    back.load_state_dict({name: getattr(there, name) for name in numbn._state.ARRAYS})
    np.testing.assert_equal(back.state_dict(), trained.state_dict())


def test_numba_arrays_stay_on_the_stream_that_they_are_bound_to():
    first, second = cuda.stream(), cuda.stream()
    x, gamma = cuda.to_device(np.ones((4, 2))), cuda.to_device(np.ones(2))
    assert numbn.batch_norm(x.bind(first), gamma).stream is first
    assert numbn.batch_norm(x, gamma.bind(second)).stream is second
    with pytest.raises(TypeError, match=r"gamma is .* bound to .*, but x is .* bound to"):
        numbn.batch_norm(x.bind(first), gamma.bind(second))


def test_a_workspace_is_reused_only_by_its_own_stream_and_thread(launches):
    x = cuda.to_device(np.ones((4, 2)))
    for array in (x, x, x.bind(cuda.stream())):
        numbn.moments(array)
    thread = threading.Thread(target=numbn.moments, args=[x])
    thread.start()
    thread.join()
    first, again, other_stream, other_thread = (solve[6] for solve in launches[1::2])
    assert first == again
    assert len({first, other_stream, other_thread}) == 3


def test_arrays_in_different_places_are_refused(library, monkeypatch):
    x, gamma = np.ones((4, 2)), np.ones(2)
    with pytest.raises(TypeError, match=r"gamma is a NumPy array, but x is a .*; move one"):
        numbn.batch_norm(library.put(x), gamma)
    with pytest.raises(TypeError, match="x is a NumPy array; move one"):
        numbn.BatchNorm(2, device="cuda")(x)
    monkeypatch.setattr(driver, "device_of", lambda _: 1)
    with pytest.raises(TypeError, match=r"gamma is a Numba device array on cuda:1, but x is"):
        numbn.batch_norm(library.put(x), cuda.to_device(gamma))


def test_elements_that_would_fault_are_refused():
    x = cuda.device_array((4, 2), np.float32, np.zeros(40, np.uint8), 1)
    with pytest.raises(ValueError, match="x's elements are not aligned"):
        numbn.batch_norm(x)


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match="the last GPU here is 'cuda:0'"):
        numbn.BatchNorm(2, device="cuda:1")
