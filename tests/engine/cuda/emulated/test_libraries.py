"""The host code of each array library. PyTorch's tensors are real, and CuPy is a stand-in."""

from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda
from numba.cuda.cudadrv.devicearray import DeviceNDArray

import numbn

from ....emulated_gpu import cupy
from ....reference import Reference
from ...support import assert_all_right, assert_close, in_order, random_case
from ..manual import check_examples


@pytest.fixture
def pytorch(monkeypatch):
    torch = pytest.importorskip("torch")
    from ....emulated_gpu.torch import current, tensors_on_the_gpu

    with tensors_on_the_gpu():
        yield SimpleNamespace(
            put=torch.from_numpy,
            get=torch.Tensor.numpy,
            kind=torch.Tensor,
            use=lambda stream: monkeypatch.setattr(current, "cuda_stream", int(stream)),
        )


@pytest.fixture
def pooled(monkeypatch):
    return SimpleNamespace(
        put=cupy.asarray,
        get=cupy.ndarray.get,
        kind=cupy.ndarray,
        use=lambda stream: monkeypatch.setattr(cupy.current, "stream", int(stream)),
    )


@pytest.fixture(params=["pytorch", "pooled"])
def library(request):
    return SimpleNamespace(layer_device="cuda", **vars(request.getfixturevalue(request.param)))


def test_results_are_of_the_same_kind_and_order(library, rng):
    case = random_case(rng, (5, 4, 3))
    case["x"] = in_order(case["x"], (0, 2, 1))
    assert assert_all_right(library, case)["train/gx"].strides == case["x"].strides
    y, stats = numbn.batch_norm_forward(library.put(case["x"]))
    assert type(y) is type(stats.mean) is library.kind


def test_each_call_goes_on_the_stream_that_is_current_then(library, launches):
    x, streams = library.put(np.ones((4, 3), np.float32)), [cuda.stream(), cuda.stream()]
    for stream in streams:
        library.use(stream)
        numbn.batch_norm(x)
    assert [launch.stream for launch in launches[-4:]] == [int(s) for s in streams for _ in "ab"]


def test_a_layer_takes_any_librarys_arrays(library, launches, rng):
    layer, x = numbn.BatchNorm(3, decay=0.0, device="cuda"), random_case(rng, (9, 3))["x"]
    library.use(stream := cuda.stream())
    y = layer(library.put(x))
    assert type(y) is type(layer.backward(y).gamma) is library.kind
    assert launches[-1].stream == int(stream)
    assert_close(library.get(y), Reference(x, None, (1,), 1e-5).forward())
    assert_close(layer.state_dict()["running_mean"], x.mean(0, np.float64))


def test_a_layers_array_may_be_replaced_by_one_of_another_library(library):
    layer = numbn.BatchNorm(2, device="cuda")
    layer.gamma = library.put(np.float32([3, 4]))
    assert layer.state_dict()["gamma"].tolist() == [3, 4]
    layer.load_state_dict(numbn.BatchNorm(2).state_dict())
    assert library.get(layer.gamma).tolist() == [1, 1]


def test_the_manuals_examples_run():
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
    x, gamma = cuda.to_device(np.ones((4, 3), "f4")), cuda.to_device(np.ones(3))
    assert numbn.batch_norm(x.bind(first), gamma).stream is first
    assert numbn.batch_norm(x, gamma.bind(second)).stream is second
    with pytest.raises(TypeError, match=r"gamma is .* bound to .*, but x is .* bound to"):
        numbn.batch_norm(x.bind(first), gamma.bind(second))


def test_arrays_in_different_places_are_refused(library):
    x, gamma = np.ones((4, 2)), np.ones(2)
    with pytest.raises(TypeError, match=r"gamma is a NumPy array, but x is a .*; move one"):
        numbn.batch_norm(library.put(x), gamma)
    with pytest.raises(TypeError, match="x is a NumPy array; move one"):
        numbn.BatchNorm(2, device="cuda")(x)
    with cuda.gpus[1]:
        elsewhere = cuda.to_device(gamma)
    with pytest.raises(TypeError, match=r"gamma is a Numba device array on cuda:1, but x is"):
        numbn.batch_norm(library.put(x), elsewhere)


def test_elements_that_would_fault_are_refused():
    memory = cuda.device_array(40, np.uint8)
    x = DeviceNDArray((4, 2), (8, 4), np.float32, gpu_data=memory.gpu_data.view(1))
    with pytest.raises(ValueError, match="x's elements are not aligned"):
        numbn.batch_norm(x)


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match="the last GPU here is 'cuda:1'"):
        numbn.BatchNorm(2, device="cuda:2")
