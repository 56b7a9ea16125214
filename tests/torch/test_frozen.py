"""Frozen norms: the libraries' own classes, `freeze`, and what such a norm holds."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import numbn.torch as nbt

from .architectures import timm, torchvision, transformers
from .test_fusion import ACTIVATION_EVENTS

CLOSE = {"rtol": 1e-9, "atol": 1e-9}
CLASSES = {
    "torchvision": lambda: torchvision().ops.FrozenBatchNorm2d(3, eps=0.01),
    "timm": lambda: timm().layers.FrozenBatchNormAct2d(3, eps=0.01, act_layer=nn.SiLU),
    "transformers": lambda: transformers().models.detr.modeling_detr.DetrFrozenBatchNorm2d(3),
}


def randomized(model):
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.uniform_(0.5 if "var" in name else -1, 1.5)
    return model


def both_orders(model, x):
    leaves = [x := x.clone().requires_grad_(), *(p for p in model.parameters() if p.requires_grad)]
    y = model(x)
    first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
    return y, first, torch.autograd.grad(first[0].square().sum(), leaves)


def held(model, x):
    """Return the bytes that autograd saves in a forward pass, beyond the model's own tensors."""
    own = {each.untyped_storage().data_ptr() for each in model.state_dict().values()}
    nodes, seen, sizes = [(y := model(x)).grad_fn], set(), {}
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [before for before, _ in node.next_functions]
            saved = [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
            for each in [*saved, *getattr(node, "saved_tensors", ())]:
                if isinstance(each, torch.Tensor):
                    sizes[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
    del y
    return sum(size for address, size in sizes.items() if address not in own)


@pytest.mark.parametrize("library", CLASSES)
def test_a_librarys_frozen_norm_is_converted_and_fused(library):
    layers = [nn.Conv2d(2, 3, 1), CLASSES[library](), *[nn.ReLU()] * (library != "timm")]
    stock, x = randomized(nn.Sequential(*layers).double()), torch.randn(4, 2, 5, 5).double()
    ours = pickle.loads(pickle.dumps(nbt.convert(copy.deepcopy(stock), fuse=True)))
    assert type(ours[1]) is type(stock[1])
    activation = "silu" if library == "timm" else "relu"
    assert str(nbt.report(ours)[0]) == f"'1': frozen norm + {activation}"
    with torch.profiler.profile() as profile:
        ours(x)
    assert not {event.name for event in profile.events()} & ACTIVATION_EVENTS
    assert_close(both_orders(ours, x), both_orders(stock, x), **CLOSE)

    # The arithmetic broadcasts, promotes and keeps strides, as a batch norm does not.
    z = torch.randn(4, 3, 5, 5)
    for other in (z[0].double(), z.bfloat16(), z.double().mT, z[:, :1].double()):
        assert_close(ours[1](other), stock[1](other), check_stride=True, **CLOSE)
    assert b"numbn" not in pickle.dumps(nbt.revert(ours))


def test_the_input_of_a_librarys_frozen_norm_may_change_afterwards():
    norm, x = nbt.convert(CLASSES["timm"](), fuse=True), torch.randn(2, 3, 2, 2, requires_grad=True)
    y = norm(changed := x * 1)
    changed.zero_()
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, CLASSES["timm"]()(x))))


def test_every_norm_of_detrs_backbone_converts_and_its_gradients_are_the_same():
    library = transformers()
    sizes = {"embedding_size": 4, "hidden_sizes": [8, 8, 16, 16], "out_features": ["stage4"]}
    config = library.DetrConfig(backbone_config=library.ResNetConfig(**sizes))
    stock = randomized(library.models.detr.modeling_detr.DetrConvEncoder(config).double())
    ours = nbt.convert(copy.deepcopy(stock.requires_grad_()), fuse=True)
    rows = nbt.report(ours)
    assert [(row.converted, row.frozen) for row in rows] == [(True, True)] * 53
    assert sum(row.activation == "relu" for row in rows) == 33
    x, mask = torch.randn(2, 3, 48, 48).double(), torch.ones(2, 48, 48)
    found = (
        torch.autograd.grad(model(x, mask)[0][0].sin().sum(), list(model.parameters()))
        for model in (ours, stock)
    )
    assert_close(*found, **CLOSE)


@pytest.mark.parametrize("parameters", [True, False])
def test_freeze_holds_whatever_the_mode_until_revert(parameters):
    stock = randomized(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.ReLU()).double())
    ours, x = copy.deepcopy(stock), torch.randn(6, 2).double()
    assert nbt.freeze(ours, parameters=parameters) is ours
    stock[1].eval().requires_grad_(not parameters)
    for twin in (
        ours,
        copy.deepcopy(ours),
        pickle.loads(pickle.dumps(nbt.convert(ours, fuse=True))),
    ):
        assert_close(both_orders(twin.eval().train(), x), both_orders(stock, x), **CLOSE)
        assert_close(twin.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert str(nbt.report(ours)[0]) == "'1': frozen norm + relu"

    norm = nbt.revert(nbt.freeze(ours))[1]
    assert (norm.training, norm.weight.requires_grad, norm.bias.requires_grad) == (True,) * 3
    assert b"numbn" not in pickle.dumps(ours)


def test_freeze_refuses_a_norm_without_statistics_before_it_changes_anything():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3, track_running_stats=False))
    with pytest.raises(ValueError, match="1 has no running statistics"):
        nbt.freeze(model)
    assert model[0].training
    assert not nbt.report(model)[0].converted


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("activation", [None, "relu", "relu6", ("leaky_relu", 0.2)], ids=str)
def test_a_frozen_norm_does_not_hold_its_input(activation, has_residual):
    learning = randomized(nbt.BatchNorm1d(3, activation=activation).double().eval())
    norm, x = nbt.freeze(copy.deepcopy(learning)), 5 * torch.randn(64, 3, 50).double()
    outcomes = []
    for each in (norm, learning):
        y, first, second = both_orders(Adding(each, has_residual), x)
        outcomes.append((y, first[0], second[0]))
    assert_close(*outcomes, **CLOSE)
    share = {None: 0, "relu": 1}.get(activation, 1 / 8)  # the output, or a byte for each value
    assert held(norm, x.requires_grad_()) == share * x.nbytes + 3 * 8


class Adding(nn.Module):
    def __init__(self, norm, has_residual):
        super().__init__()
        self.norm, self.has_residual = norm, has_residual

    def forward(self, x):
        return self.norm(x, residual=x.cos() if self.has_residual else None)


def test_a_frozen_resnet_holds_no_more_than_with_torchvisions_class():
    library, x = torchvision(), torch.randn(2, 3, 64, 64)
    theirs = library.models.resnet18(norm_layer=library.ops.FrozenBatchNorm2d)
    ours = nbt.freeze(library.models.resnet18())
    assert held(ours, x) <= held(theirs, x)
    assert held(nbt.convert(ours, fuse=True), x) <= held(theirs, x)
