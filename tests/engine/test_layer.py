"""The layer: its modes, running statistics and stored state."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numbn

from ..reference import Reference
from .support import (
    BFLOAT16,
    DATA,
    assert_close,
    assert_results_close,
    random_case,
)

SAMPLE = {"gamma": [2, -1], "beta": [0.5, 0], "running_mean": [1, -3], "running_var": [4, 0.25]}


@pytest.fixture
def make(device):
    return lambda *shape, **options: numbn.BatchNorm(*shape, device=device.layer_device, **options)


def assert_holds(layer, values, batches):
    state = layer.state_dict()
    assert (state.pop("batches"), state.pop("version")) == (batches, 1)
    np.testing.assert_equal(state, {name: np.asarray(array) for name, array in values.items()})


def state_of(case):
    names = {"gamma": "gamma", "beta": "beta", "running_mean": "mean", "running_var": "var"}
    return {name: case[source] for name, source in names.items()}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("axes", "shape"), [((1,), 3), ((-1,), 5), ((1, 2), (3, 5)), ((), ())])
def test_both_orders_follow_the_mode_of_the_call(device, make, rng, training, axes, shape):
    case = random_case(rng, (9, 3, 5), axes)
    layer = make(shape, channel_axis=axes).train(training)
    layer.load_state_dict(state_of(case))
    given = () if training else (case["mean"], case["var"])
    reference = Reference(case["x"], case["gamma"], axes, 1e-5, *given)
    cotangents = [case[name] for name in ("ggx", "gggamma", "ggbeta")]

    actual = [layer(device.put(case["x"]))]
    layer.train(not training)
    actual += layer.backward(device.put(case["gy"]))
    actual += layer.double_backward(*map(device.put, cotangents))
    second = reference.double_backward(case["gy"], *cotangents)
    expected = [reference.forward(case["beta"]), *reference.backward(case["gy"])[:3]]
    names = "y", "gx", "ggamma", "gbeta", "gx2", "ggamma2", "ggy2"
    expected = dict(zip(names, [*expected, *second[:2], second[-1]], strict=True))
    actual = dict(zip(names, map(device.get, actual), strict=True))
    assert_results_close(device, case, actual, expected)


@pytest.mark.parametrize(
    ("options", "mean", "var"),
    [
        ({"decay": 0.5}, 3.5, 4.75),
        ({"decay": 0.5, "unbiased": False}, 3.5, 2.5),
        ({"decay": None}, 4.0, 5.0),
    ],
)
def test_running_statistics(device, make, options, mean, var):
    layer = make(1, **options)
    for batch in ([1, 3], [], [4, 8]):
        layer(device.put(np.float32(batch).reshape(-1, 1)))
    layer.eval()(device.put(np.float32([[100], [200]])))
    assert_holds(layer, {"gamma": 1, "beta": 0, "running_mean": mean, "running_var": var}, 2)
    layer.reset_running_stats()
    assert_holds(layer, {"gamma": 1, "beta": 0, "running_mean": 0, "running_var": 1}, 0)


def test_scale_and_shift_are_optional(device, make, rng):
    layer, x = make(3, scale=False, shift=False), rng.standard_normal((9, 3))
    y = layer(device.put(x))
    assert_close(device.get(y), Reference(x, None, (1,), 1e-5).forward())
    assert (layer.gamma, layer.beta, *layer.backward(y)[1:]) == (None,) * 4
    assert layer.double_backward(y).gamma is None
    assert "gamma" not in layer.state_dict()


def test_gradients_need_the_call_before_them(device, make):
    layer, x = make(2), device.put(np.ones((3, 2)))
    with pytest.raises(RuntimeError, match="call the layer first"):
        layer.backward(x)
    layer(x)
    with pytest.raises(RuntimeError, match=r"call backward\(gy\) first"):
        layer.double_backward(x)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["x", "residual", "gy"])
@pytest.mark.parametrize(
    "change",
    [lambda a: np.negative(a, a), lambda a: np.copyto(a, a[::-1]), lambda a: a[-1, -1:].fill(7)],
    ids=["sign", "order", "last value"],
)
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "with gaps"])
def test_an_array_that_changed_since_the_call_is_refused(rng, training, name, change, step):
    x, residual, gy = arrays = rng.standard_normal((3, 9, 3 * step)).astype("f2")[..., ::step]
    layer = numbn.BatchNorm(3).train(training)
    layer(x, residual=residual)
    layer.backward(gy)
    change(arrays[["x", "residual", "gy"].index(name)])
    with pytest.raises(RuntimeError, match=f"{name} has changed since the layer was given it"):
        layer.double_backward(x) if name == "gy" else layer.backward(gy)


@pytest.mark.parametrize("training", [True, False])
def test_gradients_are_of_the_parameters_that_the_call_had(rng, training):
    case, layer = random_case(rng, (9, 3)), numbn.BatchNorm(3).train(training)
    layer.load_state_dict(state_of(case))
    layer(case["x"])
    layer.gamma *= 2
    layer.reset_running_stats()
    given = () if training else (case["mean"], case["var"])
    expected = Reference(case["x"], case["gamma"], (1,), 1e-5, *given).backward(case["gy"])
    for actual, wanted in zip(layer.backward(case["gy"]), expected, strict=False):
        assert_close(actual, wanted)


def test_two_calls_cannot_both_be_differentiated(rng):
    layer, (a, b, gy) = numbn.BatchNorm(3), rng.standard_normal((3, 9, 3))
    layer(a), layer(b)
    assert_close(layer.backward(gy).x, Reference(b, None, (1,), 1e-5).backward(gy)[0])
    with pytest.raises(RuntimeError, match="called more than once"):
        layer.backward(gy)

    layer(a), layer.backward(b)  # one call may have any number of gradients
    assert_close(layer.backward(gy).x, Reference(a, None, (1,), 1e-5).backward(gy)[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_state_survives_a_file(make, tmp_path, dtype):
    layer = make(2, dtype=dtype)
    layer.load_state_dict(SAMPLE | {"batches": 7})
    layer.save(tmp_path / "layer.npz")
    np.savez(stream := io.BytesIO(), **layer.state_dict())
    stream.seek(0)
    for file in (tmp_path / "layer.npz", stream):
        assert_holds(make(2, dtype=dtype).load(file), SAMPLE, 7)
    assert [path.name for path in tmp_path.iterdir()] == ["layer.npz"]


def test_version_1_of_the_state_opens(make):
    assert_holds(make(2).load(DATA / "layer_v1.npz"), SAMPLE, 7)
    layer = pickle.loads((DATA / "layer_v1.pickle").read_bytes())
    assert_holds(layer, SAMPLE, 7)
    assert repr(layer) == "BatchNorm(2, channel_axis=-1, eps=0.001, decay=None).eval()"


def test_loads_chainers_names(make):
    with np.load(DATA / "chainer_model.npz") as model:
        state = {key.removeprefix("bn1/"): model[key] for key in model if key.startswith("bn1/")}
    layer = make(4)
    layer.load_state_dict(state)
    expected = state_of(state | {"mean": state["avg_mean"], "var": state["avg_var"]})
    assert_holds(layer, expected, state["N"])


def test_continues_where_pytorch_left_off(device, make):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    theirs, ours = torch.nn.BatchNorm1d(3, momentum=None), make(3, decay=None)
    torch.nn.init.normal_(theirs.weight)
    first, second = torch.randn(2, 9, 3)
    theirs(first)
    ours.load_state_dict(theirs.state_dict())
    y = ours(device.put(second.numpy()))
    np.testing.assert_allclose(device.get(y), theirs(second).detach(), atol=1e-6)
    np.testing.assert_allclose(device.get(ours.running_var), theirs.running_var, rtol=1e-6)


def test_loads_a_state_that_was_moved_to_the_device(device, make):
    layer = make(2)
    state = {name: np.float32(values) for name, values in SAMPLE.items()} | {"batches": np.array(7)}
    layer.load_state_dict({name: device.put(array) for name, array in state.items()})
    assert_holds(layer, SAMPLE, 7)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_layers_arrays_may_be_replaced_by_tensors(dtype):
    torch = pytest.importorskip("torch")
    layer = numbn.BatchNorm(2)
    layer.gamma = gamma = torch.ones(2, dtype=getattr(torch, dtype), requires_grad=True)
    before = layer.state_dict()
    layer.load_state_dict(SAMPLE)
    assert (before["gamma"].tolist(), gamma.tolist()) == ([1, 1], SAMPLE["gamma"])
    assert_holds(layer, SAMPLE, 0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"running_var": None}, ValueError, "has no running_var"),
        ({"running_var": np.ones(3)}, ValueError, r"'running_var' .* shape \(3,\), not \(2,\)"),
        ({"running_var": ["a", "b"]}, TypeError, "'running_var' .* not a float type"),
        ({"running_var": [1e300, 1]}, ValueError, "too large for float32"),
        ({"weight": [1, 1]}, ValueError, "both 'gamma' and 'weight'"),
        ({"bn.bias": [1, 1]}, ValueError, "has 'bn.bias', but this layer has only gamma"),
        ({"batches": -1}, ValueError, "'batches' .* whole number"),
        ({"batches": 1.5}, ValueError, "'batches' .* whole number"),
        ({"batches": 1e30}, ValueError, "'batches' .* whole number"),
        ({"version": 2}, ValueError, "version 2"),
    ],
)
def test_a_wrong_state_changes_nothing(make, change, error, message):
    layer = make(2)
    with pytest.raises(error, match=message):
        layer.load_state_dict({k: v for k, v in (SAMPLE | change).items() if v is not None})
    assert_holds(layer, {"gamma": 1, "beta": 0, "running_mean": 0, "running_var": 1}, 0)


@pytest.mark.parametrize("length", [0, 100, -30])
def test_a_damaged_file_is_refused(make, length):
    with pytest.raises(ValueError, match=r"is not an \.npz file"):
        make(2).load(io.BytesIO((DATA / "layer_v1.npz").read_bytes()[:length]))


def test_an_oversized_file_is_refused(make, tmp_path):
    np.savez_compressed(tmp_path / "large.npz", gamma=np.zeros(1 << 20))
    with pytest.raises(ValueError, match="far more than one layer"):
        make(2).load(tmp_path / "large.npz")


def test_a_pickle_holds_the_state_and_not_the_batch(device, make, rng):
    layer, x = make(2, decay=0.5, shift=False), device.put(rng.standard_normal((500, 2)))
    layer(x)
    assert len(pickle.dumps(layer.eval())) < 2000
    for twin in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert repr(twin) == repr(layer)
        np.testing.assert_array_equal(device.get(twin(x)), device.get(layer(x)))


def test_the_repr_shows_what_is_unusual():
    assert repr(numbn.BatchNorm(64)) == "BatchNorm(64, eps=1e-05, decay=0.9)"
    assert (
        repr(numbn.BatchNorm((2, 3), scale=False, dtype="f2"))
        == "BatchNorm((2, 3), eps=1e-05, decay=0.9, scale=False, dtype=float16)"
    )
    assert "channel_axis=(1, 2)" in repr(numbn.BatchNorm((2, 3), channel_axis=np.array([1, 2])))


def test_converts_to_the_scale_and_shift_of_evaluation_mode(make):
    layer = make(2, eps=0)
    layer.load_state_dict(SAMPLE)
    norm = layer.to_scale_shift()
    np.testing.assert_array_equal([norm.scale, norm.shift], [[1, -2], [-0.5, -6]])


def test_an_even_average_passes_over_a_batch_in_just_the_channel_that_is_not_finite(device, rng):
    layer = numbn.BatchNorm(2, decay=None, dtype=np.float64, device=device.layer_device)
    batches = 5 + rng.standard_normal((3, 8, 2))
    batches[0, 0, 0] = np.inf
    for x in batches:
        layer(device.put(x))
    state, kept = layer.state_dict(), (batches[1:, :, 0], batches[:, :, 1])
    assert_close(state["running_mean"], np.array([each.mean() for each in kept]))
    assert_close(state["running_var"], np.array([each.var(1, ddof=1).mean() for each in kept]))


def test_threads_that_train_one_layer_lose_no_batch(rng):
    layer, batches = numbn.BatchNorm(64, decay=None, dtype="f8"), rng.random((400, 100, 64))
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(layer, batches))
    assert layer.batches == 400
    assert_close(layer.running_mean, batches.mean((0, 1)))
