"""`activation=`, `residual=` and `mask=` give what PyTorch's autograd gives for the steps."""

import copy
import functools

import pytest
import torch
from torch import func, fx, nn
from torch.nn import functional as F
from torch.testing import assert_close

import numbn.torch as nbt

from .test_layers import check_all_derivatives

ACTIVATIONS = {
    None: torch.clone,
    "relu": F.relu,
    "relu6": F.relu6,
    ("leaky_relu", 0.2): functools.partial(F.leaky_relu, negative_slope=0.2),
    "hardswish": F.hardswish,
    "silu": F.silu,
    "gelu": F.gelu,
}
CLOSE = {"rtol": 1e-10, "atol": 1e-10}


def case(has_residual=True, has_mask=True, shape=(4, 3, 33)):
    x, residual = 3 * torch.randn(2, *shape, dtype=torch.float64)
    gamma, beta, mean, var = 0.5 + 2 * torch.rand(4, 3, dtype=torch.float64)
    leaves = [each.requires_grad_() for each in (x, gamma, beta, *[residual] * has_residual)]
    return leaves, mean, var, torch.rand(shape[0], shape[2]) < 0.7 if has_mask else None


def one_by_one(x, mean, var, gamma, beta, training, activation, residual, mask):
    """On the valid positions alone."""
    valid = torch.ones_like(x[:, 0], dtype=bool) if mask is None else mask
    z = F.batch_norm(x.mT[valid], mean, var, gamma, beta, training)
    y = ACTIVATIONS[activation](z if residual is None else z + residual.mT[valid])
    return torch.zeros_like(x.mT).index_put((valid,), y).mT


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("has_mask", [True, False], ids=["mask", ""])
@pytest.mark.parametrize("has_residual", [True, False], ids=["residual", ""])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_values_and_both_orders(activation, has_residual, has_mask, training):
    leaves, mean, var, mask = case(has_residual, has_mask)
    x, gamma, beta, residual = (*leaves, None)[:4]
    outcomes = []
    for function in (nbt.batch_norm, one_by_one):
        running, options = (mean.clone(), var.clone()), {"residual": residual, "mask": mask}
        y = function(x, *running, gamma, beta, training, activation=activation, **options)
        first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(
            sum(each.square().sum() for each in first), leaves, retain_graph=True
        )
        outcomes.append((y, running, first, second, torch.autograd.grad(y.sum(), leaves)))
    assert_close(*outcomes, **CLOSE)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_forward_mode_batched_gradients_and_the_third_order(activation, training):
    leaves, mean, var, mask = case()

    def function(x, gamma, beta, residual):
        options = {"activation": activation, "residual": residual, "mask": mask}
        return nbt.batch_norm(x, mean.clone(), var.clone(), gamma, beta, training, **options)

    def gradient(*leaves):
        return torch.autograd.grad(function(*leaves).sin().sum(), leaves, create_graph=True)

    check_all_derivatives(function, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(gradient, leaves, fast_mode=True)


@pytest.mark.parametrize("activation", list(ACTIVATIONS)[1:], ids=str)
def test_at_the_kinks(activation):
    x = torch.tensor([[[-3.0, 0.0, 3.0, 6.0] * 8]], dtype=torch.float64, requires_grad=True)
    mean, var = torch.tensor([[0.0], [1.0]], dtype=torch.float64)
    outcomes = []
    for y in (
        nbt.batch_norm(x, mean, var, eps=0, activation=activation),
        ACTIVATIONS[activation](x),
    ):
        (first,) = torch.autograd.grad((y * x).sum(), x, create_graph=True)
        outcomes.append((y, first, torch.autograd.grad(first.sum(), x)))
    assert_close(*outcomes, **CLOSE)


class Block(nn.Module):
    def __init__(self, activation, **options):
        super().__init__()
        self.norm = nbt.BatchNorm1d(3, activation=activation, dtype=torch.float64, **options)

    def forward(self, x, residual, mask):
        return self.norm(x, residual=residual, mask=mask)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda model, _: torch.compile(model, backend="aot_eager", fullgraph=True),
        lambda model, _: torch.jit.script(model),
        lambda model, _: fx.symbolic_trace(model),
        lambda model, inputs: torch.export.export(model, inputs).module(),
    ],
    ids=["compile", "script", "fx", "export"],
)
def test_a_layer_in_a_graph(transform, activation):
    (x, _, _, residual), _, _, mask = case()
    x = torch.where(mask[:, None], x, torch.nan)
    inputs, model = (x.detach().requires_grad_(), residual, mask.int()), Block(activation)
    outcomes = []
    for each in (transform(copy.deepcopy(model), inputs), model):
        y = each(*inputs)
        gradients = torch.autograd.grad(y.sin().sum(), [*inputs[:2], *each.parameters()])
        outcomes.append((y, gradients, list(each.buffers())))
    assert_close(*outcomes, **CLOSE)


@pytest.mark.parametrize("mask_dim", [0, None])
def test_vmap_with_one_mask_or_with_many(mask_dim):
    model = Block("silu", track_running_stats=False)
    x, residual = torch.randn(2, 5, 4, 3, 33, dtype=torch.float64)
    masks = (
        torch.rand(5, 4, 33) < 0.7 if mask_dim == 0 else (torch.rand(4, 33) < 0.7).expand(5, 4, 33)
    )
    gradient = func.grad(lambda *inputs: model(*inputs).sin().sum(), (0, 1))
    found = func.vmap(gradient, (0, 0, mask_dim))(x, residual, masks if mask_dim == 0 else masks[0])
    expected = zip(*map(gradient, x, residual, masks), strict=True)
    assert_close(found, tuple(map(torch.stack, expected)), **CLOSE)


def test_the_layer_has_pytorchs_state_and_shows_its_activation():
    layer = nbt.BatchNorm2d(3, activation=("leaky_relu", 0.2))
    assert not any(layer.load_state_dict(nn.BatchNorm2d(3).state_dict()))
    assert repr(layer).endswith("activation=('leaky_relu', 0.2))")
    layer.activation = "relu"
    assert (layer.activation, layer(torch.randn(4, 3, 2, 2)).min()) == ("relu", 0)
    assert nbt.SyncBatchNorm(3).activation is None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activation": "tanh"}, ValueError, "activation must be None, 'relu'"),
        ({"residual": torch.ones(1, 3, 5)}, ValueError, r"residual has shape \(1, 3, 5\), but"),
        ({"residual": 1.0}, TypeError, "residual must be a tensor, not float"),
        ({"mask": torch.ones(4, 3, 5, dtype=bool)}, ValueError, r"mask .* needs \(4, 5\)"),
        ({"mask": torch.ones(4, 5)}, TypeError, "mask has type torch.float32"),
    ],
)
def test_bad_arguments_change_nothing(options, error, message):
    mean, var = torch.zeros(3), torch.ones(3)
    with pytest.raises(error, match=message):
        nbt.batch_norm(torch.randn(4, 3, 5), mean, var, training=True, **options)
    assert not mean.any()
