"""A program written against what the second release added. Nothing here may have to change."""

import pickle

import numpy as np
import pytest

import numbn

from ..processes import DATA
from . import samples
from .test_stored import assert_all_close


def test_fused_arrays():
    x, gy, gamma, beta = samples.batch()
    x, var = x - 1e9, np.ones(3)
    added = {"activation": ("leaky_relu", 1.0), "residual": gy, "mask": np.ones((4, 5), bool)}
    y, stats = numbn.batch_norm_forward(x, gamma, beta, **added)
    assert_all_close(
        [y, numbn.batch_norm(x, gamma, beta, **added)], [numbn.batch_norm(x, gamma, beta) + gy] * 2
    )
    first = numbn.batch_norm_backward(x, x, gamma, stats, residual=gy)
    second = numbn.batch_norm_double_backward(
        *[None] * 3, x, x, gamma, stats, residual=gy, ggresidual=gy
    )
    assert_all_close([first.residual, second.gy, second.beta, second.residual], [x, gy, 0, 0])

    assert numbn.fixed_batch_norm(x, gamma, beta, beta, var, **added).shape == x.shape
    point = x, x, gamma, beta, var
    first = numbn.fixed_batch_norm_backward(*point, beta=beta, **added)
    second = numbn.fixed_batch_norm_double_backward(
        *[None] * 5, *point, beta=beta, ggresidual=gy, **added
    )
    assert_all_close([first.residual, second.gy, second.beta, second.residual], [x, gy, 0, 0])
    assert numbn.moments(x, mask=added["mask"]).count == 20

    layer = numbn.BatchNorm(3, activation=added.pop("activation"))
    layer(x=x, **added)
    assert_all_close(
        [layer.backward(x).residual, layer.double_backward(None, ggresidual=gy).gy], [x, gy]
    )


def test_pytorch():
    torch = pytest.importorskip("torch")
    from . import torch_samples

    ours, x = numbn.torch, torch_samples.input_of("2d")
    added = {"residual": x, "mask": x[:, 0] > 0}
    y = ours.batch_norm(x, None, None, training=True, activation="relu", **added)
    torch.testing.assert_close(ours.BatchNorm2d(2, activation="relu")(x, **added), y)

    model = ours.convert(torch_samples.conv_and_norm().append(torch.nn.ReLU()), fuse=True)
    (row,) = ours.report(model=model)
    assert (row.name, row.converted, row.activation, row.residual) == ("bn", True, "relu", False)
    assert row.reason is None
    with ours.recompute():
        expected = model.eval()(x)
    assert type(ours.revert(model=model).bn) is torch.nn.BatchNorm2d
    assert len(ours.plan(model, x)["pairs"]) == len(ours.fold_in_place(model, x).folded) == 1
    torch.testing.assert_close(model(x), expected)


LATER = [folder for folder in sorted((DATA / "releases").iterdir()) if folder.name != "first"]


@pytest.mark.parametrize("release", LATER, ids=lambda folder: folder.name)
def test_stored_statistics_keep_their_activation_and_mask(release):
    x, gy, gamma, beta = samples.batch()
    stored = pickle.loads((release / "objects.pickle").read_bytes())["fused_stats"]
    fresh = numbn.batch_norm_forward(x, gamma, beta, **samples.ADDED)[1]
    assert_all_close(*(numbn.batch_norm_backward(gy, x, gamma, each) for each in (stored, fresh)))


@pytest.mark.parametrize("release", LATER, ids=lambda folder: folder.name)
def test_stored_models_can_be_fused_again(release):
    stored = pytest.importorskip("torch").load(release / "models.pt", weights_only=False)
    models = stored["models"]
    (row,) = numbn.torch.report(models["fused"])
    assert row.activation == "silu" or "call convert(fuse=True) again" in row.reason
    rows = numbn.torch.report(numbn.torch.convert(models["fused"], fuse=True))
    assert (rows, rows[0].activation) == (stored["reports"]["converted"], "silu")
    rows = numbn.torch.report(numbn.torch.convert(models["own forward"], fuse=True))
    assert rows[0].activation == "relu"
    assert len(stored["reports"]["folded"].folded) == 1
