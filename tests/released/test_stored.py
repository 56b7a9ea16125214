"""What users stored with any release opens, whole."""

import pickle
import re

import numpy as np
import pytest

import numbn
from numbn import fold, graph

from ..processes import DATA, run_python
from ..reference import Reference
from . import samples


@pytest.fixture(params=sorted((DATA / "releases").iterdir()), ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def objects(release):
    return pickle.loads((release / "objects.pickle").read_bytes())


def assert_all_close(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-12)


def test_pickles_open_in_a_process_that_has_imported_nothing(release):
    run_python(f"import pickle; pickle.load(open({str(release / 'objects.pickle')!r}, 'rb'))")


def test_a_layer_keeps_its_options_and_state(release, objects):
    x, _, gamma, beta = samples.batch()
    options = {"eps": 1e-3, "decay": None, "unbiased": False, "dtype": np.float64}
    loaded = numbn.BatchNorm(3, **options).load(release / "layer.npz").eval()
    for layer in (objects["layer"], loaded):
        assert (repr(layer), layer.batches) == (repr(samples.trained_layer()), 1)
        np.testing.assert_allclose(layer(x), Reference(x, gamma, (1,), 1e-3).forward(beta), 0, 1e-6)


def test_statistics_still_serve_the_gradients(objects):
    x, gy, gamma, beta = samples.batch()
    reference, stats = Reference(x, gamma, (1,), 1e-5), objects["stats"]
    assert (stats.channel_axis, stats.eps) == ((1,), 1e-5)
    assert_all_close(numbn.batch_norm_backward(gy, x, gamma, stats), reference.backward(gy))
    assert_all_close(
        numbn.batch_norm_double_backward(gy, beta, beta, gy, x, gamma, stats),
        reference.double_backward(gy, gy, beta, beta),
    )


def test_moments_still_merge(objects):
    x = samples.batch()[0]
    both = objects["moments"].merge(numbn.moments(x))
    assert both.count == 40
    assert_all_close([both.var], [(x - 1e9).var((0, 2))])


@pytest.mark.parametrize(
    ("name", "kind", "fields"),
    [
        ("gradients", "Gradients", "x gamma beta"),
        ("second", "SecondOrderGradients", "x gamma gy"),
        ("fixed_gradients", "FixedGradients", "x gamma beta mean var"),
        ("fixed_second", "FixedSecondOrderGradients", "x gamma mean var gy"),
    ],
)
def test_results_keep_their_fields(objects, name, kind, fields):
    result = objects[name]
    assert type(result) is getattr(numbn, kind)
    for field, array in zip(fields.split(), result, strict=True):
        assert getattr(result, field) is array


def test_results_keep_their_values(objects):
    x, gy, gamma, beta = samples.batch()
    stats = objects["stats"]
    train, fixed = (
        Reference(x, gamma, (1,), 1e-5, *given) for given in ((), (stats.mean, stats.var))
    )
    assert_all_close(objects["gradients"], train.backward(gy))
    assert_all_close(objects["fixed_gradients"], fixed.backward(gy))
    for name, expected in {
        "second": train.double_backward(gy, x, beta, beta),
        "fixed_second": fixed.double_backward(gy, x, beta, beta, beta, beta),
    }.items():
        for found, wanted in zip(objects[name], expected, strict=True):
            np.testing.assert_allclose(found, wanted, 1e-9, 1e-4)  # their ggx is near 1e9


def test_the_objects_of_folding(objects):
    x, _, gamma, _ = samples.batch()
    assert objects["layout"] == fold.Layout("deconv", "io...", 2)
    norm = objects["scale_shift"].then(fold.ScaleShift(2, 0))
    assert_all_close([norm.scale], [2 * gamma / np.sqrt((x - 1e9).var((0, 2)) + 1e-5)])
    assert objects["fold_report"] == fold.weights(samples.state(), samples.PLAN)[1]

    report = objects["graph_report"]
    assert isinstance(report, graph.Report)
    assert (report.folded[0].partial, len(report.folded[0].into)) == (False, 1)
    assert "Relu" in report.kept[0].reason
    assert str(report).endswith("1 folded, 1 kept")

    for stored, fresh in zip(objects["errors"], samples.refusals(), strict=True):
        assert (type(stored), str(stored)) == (type(fresh), str(fresh))


def test_new_pickles_of_folding_name_no_private_module(objects):
    names = "layout", "scale_shift", "fold_report", "graph_report", "errors"
    data = pickle.dumps([objects[name] for name in names])
    assert not re.search(rb"numbn[\w.]*\._", data)
    assert list(map(repr, pickle.loads(data))) == [repr(objects[name]) for name in names]


def test_plans_still_fold(release, objects):
    expected = fold.weights(samples.state(), samples.PLAN)[0]
    for plan in (objects["plan"], release / "plan.json"):
        np.testing.assert_equal(fold.weights(samples.state(), plan)[0], expected)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".h5", ".pt"])
def test_folded_files_load_into_a_model(release, suffix):
    torch = pytest.importorskip("torch")
    from . import torch_samples

    original, x = torch_samples.conv_and_norm().eval(), torch_samples.input_of("folded")
    original.load_state_dict({k: torch.from_numpy(a) for k, a in samples.state().items()})
    loaded = numbn.torch.load_folded(torch_samples.conv_and_norm(), release / f"folded{suffix}")
    torch.testing.assert_close(loaded(x), original(x))


def test_pickled_models_compute_the_same_and_still_train(release):
    torch = pytest.importorskip("torch")
    from . import torch_samples

    stored = torch.load(release / "models.pt", weights_only=False)
    for name, model in stored["models"].items():
        x = torch_samples.input_of(name).requires_grad_()
        torch.testing.assert_close(model(x), stored["outputs"][name])
        assert repr(model)
        training = pickle.loads(pickle.dumps(model)).train()
        y = training(x)
        gy = torch.arange(float(y.numel())).cos().view(y.shape)
        (gx,) = torch.autograd.grad(y, x, gy)
        step = 1e-3 * gx / gx.norm()  # along its gradient, the loss rises by the gradient's length
        rise = ((training(x + step) - training(x - step)) * gy).sum()
        assert rise.item() / 2e-3 == pytest.approx(gx.norm().item(), rel=0.02), name
    assert stored["models"]["subclass"].describe() == "a subclass"
    assert isinstance(stored["models"]["synchronized subclass"], numbn.torch.SyncBatchNorm)
