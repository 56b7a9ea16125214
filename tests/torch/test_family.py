"""`renorm`, `ghost` and `allow_single`, beside autograd on the plain formulas."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import numbn.torch

OPTIONS = pytest.mark.parametrize(
    "options",
    [{"renorm": (1.3, 0.4)}, {"ghost": 4}, {"renorm": (1.3, 0.4), "ghost": 4}],
    ids="+".join,
)


def layer_with(**options):
    torch.manual_seed(0)
    layer = numbn.torch.BatchNorm1d(5, dtype=torch.float64, **options)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        nn.init.uniform_(tensor, 0.2, 2)
    return layer


def by_formulas(layer, x, residual, mask):
    """y, and the running statistics afterwards. x has the channels last here."""
    deviation, parts = (layer.running_var + layer.eps).sqrt(), []
    for run, valid in zip(
        x.split(layer.ghost or len(x)), mask.split(layer.ghost or len(x)), strict=True
    ):
        var, mean = torch.var_mean(run[valid], 0, correction=0)
        h, (r_max, d_max) = (run - mean) / (var + layer.eps).sqrt(), layer.renorm or (1, 0)
        r = ((var + layer.eps).sqrt() / deviation).clamp(1 / r_max, r_max).detach()
        d = ((mean - layer.running_mean) / deviation).clamp(-d_max, d_max).detach()
        parts.append(layer.weight * (r * h + d) + layer.bias)
    y = nn.functional.silu(torch.cat(parts) + residual) * mask[..., None]
    var, mean = torch.var_mean(x[mask].detach(), 0)
    share = layer.momentum or 1.0
    return y, layer.running_mean.lerp(mean, share), layer.running_var.lerp(var, share)


def both_orders(y, leaves):
    weights = torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view(y.shape).sin()
    last = torch.autograd.grad(y, leaves, weights, retain_graph=True)
    first = torch.autograd.grad(y, leaves, weights, create_graph=True)
    return *last, *first, *torch.autograd.grad(sum(g.square().sum() for g in first), leaves)


@OPTIONS
@pytest.mark.parametrize("momentum", [0.1, None])
def test_values_running_statistics_and_both_orders(options, momentum):
    layer = layer_with(activation="silu", momentum=momentum, **options)
    x, residual = (torch.randn(10, 7, 5, dtype=torch.float64, requires_grad=True) for _ in "xr")
    mask, leaves = torch.rand(10, 7) < 0.7, (x, residual, layer.weight, layer.bias)
    y, *running = by_formulas(layer, x, residual, mask)
    expected = y, *both_orders(y, leaves), *running

    y = layer(x.mT, residual=residual.mT, mask=mask).mT
    actual = y, *both_orders(y, leaves), layer.running_mean, layer.running_var
    assert_close(actual, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    "options", [{"renorm": (1.3, 0.4), "ghost": 4}, {"allow_single": True}], ids="+".join
)
def test_copies_and_the_compiled_layer_train_alike(options):
    layer = layer_with(**options)
    twins = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)
    compiled = torch.compile(twins[2], backend="aot_eager", fullgraph=True)
    for size in (9, 1) if layer.allow_single else (9,):
        x = torch.randn(size, 5, dtype=torch.float64, requires_grad=True)
        found = [
            (y := each(x), torch.autograd.grad(y.sin().sum(), x))
            for each in (layer, *twins[:2], compiled)
        ]
        assert_close(found[1:], found[:1] * 3)
    for twin in twins:
        assert repr(twin) == repr(layer)
        assert_close(twin.state_dict(), layer.state_dict())


def test_a_schedule_may_change_the_limits():
    layer, x = layer_with(renorm=(3, 5)), torch.randn(9, 5, dtype=torch.float64)
    layer.renorm = 1, 0
    assert_close(layer(x), layer_with()(x))


def test_a_single_value_takes_the_running_statistics_and_leaves_them():
    layer, x = layer_with(allow_single=True), torch.randn(3, 5, dtype=torch.float64)
    expected = layer_with().eval()(x)
    assert_close(layer(x[:1]), expected[:1])
    assert_close(layer(x, mask=torch.tensor([0, 1, 0]))[1], expected[1])
    assert_close(layer.state_dict(), layer_with().state_dict())
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        layer_with(ghost=2)(x[:1])


def test_the_state_fits_the_stock_class_and_the_model_folds():
    layer, x = layer_with(renorm=(3, 5), ghost=4, allow_single=True), torch.randn(9, 3).double()
    model, stock = nn.Sequential(nn.Linear(3, 5).double(), layer), nn.BatchNorm1d(5).double()
    model(x)
    stock.load_state_dict(layer.state_dict())
    expected = stock.eval()(model[0](x))
    numbn.torch.fold_in_place(model.eval(), x)
    assert isinstance(model[1], nn.Identity)
    assert_close(model(x), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"renorm": (0.9, 1)}, "renorm's r_max must be at least 1"),
        ({"ghost": 0}, "ghost must be at least 1"),
        ({"renorm": (2, 1), "track_running_stats": False}, "renorm needs running statistics"),
        ({"allow_single": True, "track_running_stats": False}, "allow_single needs running"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        numbn.torch.BatchNorm2d(3, **options)


def test_no_tool_drops_an_option_silently():
    layer, x = layer_with(ghost=4), torch.randn(9, 5, dtype=torch.float64)
    with pytest.raises(torch.jit.Error, match="TorchScript cannot train a norm with renorm, ghost"):
        torch.jit.script(layer)(x)
    assert_close(torch.jit.script(layer.eval())(x), layer(x))
    with pytest.warns(UserWarning, match="which PyTorch's layers have not"):
        assert numbn.torch.revert(layer).ghost == 4
