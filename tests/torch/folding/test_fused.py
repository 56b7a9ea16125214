"""Folding numbn's layers that do more than normalize, by every route."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import numbn.fold  # noqa: E402
import numbn.torch  # noqa: E402

from ...folding.checkpoints.models import randomized  # noqa: E402
from .models import IMAGES, NormAct, ResNet18, conv, noise, norm, norms_of  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
ACTIVATIONS = [
    None,
    "relu",
    "relu6",
    "leaky_relu",
    ("leaky_relu", 0.3),
    "hardswish",
    "silu",
    "gelu",
]


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.c, self.bn = conv(bias=False), numbn.torch.BatchNorm2d(4, activation=activation)

    def forward(self, x):
        y = self.bn(self.c(x), residual=5 * x, mask=x[:, 0] > 0)
        return self.bn(self.c(y), x, x[:1, :1] > 0)


def folded_by_every_route(model, shape, folder):
    x, in_place = noise(*shape), copy.deepcopy(randomized(model))
    numbn.torch.fold_in_place(in_place, x)
    torch.save(model.state_dict(), folder / "model.pt")
    numbn.fold.file(folder / "model.pt", folder / "folded.pt", numbn.torch.plan(model, x))
    loaded = numbn.torch.load_folded(copy.deepcopy(model), folder / "folded.pt")
    for result in (in_place, loaded, numbn.torch.fold(model, x)[0]):
        assert not norms_of(result)
        x = noise(3, *shape[1:], seed=1)
        for each in (result, pickle.loads(pickle.dumps(result))):
            assert_close(each(x), model(x), rtol=1e-9, atol=1e-9)
        assert b"numbn" not in pickle.dumps(result)
    return in_place


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_the_activation_the_residual_and_the_mask_stay(activation, tmp_path):
    folded, x = folded_by_every_route(Block(activation), IMAGES, tmp_path), noise(*IMAGES)
    assert_close(torch.jit.script(folded)(x), folded(x))


def test_an_activation_stops_a_fold_into_the_next_layer():
    model = randomized(nn.Sequential(numbn.torch.BatchNorm2d(4, activation="silu"), conv()))
    assert not numbn.torch.fold(model, noise(*IMAGES))[1].folded
    assert not numbn.torch.fold_in_place(model, noise(*IMAGES)).folded


def test_a_fused_resnet_folds(tmp_path):
    model = numbn.torch.convert(ResNet18(width=2), fuse=True)
    folded_by_every_route(model, (2, 3, 32, 32), tmp_path)


def test_a_fused_activation_runs_once(tmp_path):
    model = nn.Sequential(conv(), norm(), nn.SiLU(), conv(), NormAct(4), nn.GELU())
    folded_by_every_route(numbn.torch.convert(model, fuse=True), IMAGES, tmp_path)
