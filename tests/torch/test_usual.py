"""The usual call takes a fast path. It must notice all that the general path does."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import numbn.torch as nbt


def pair():
    stock, ours = (nn.Sequential(nn.BatchNorm1d(6), nn.ReLU()).double() for _ in range(2))
    nn.init.normal_(stock[0].weight)
    nbt.convert(ours, fuse=True).load_state_dict(stock.state_dict())
    return stock, ours


@pytest.mark.parametrize(
    "change",
    [
        lambda tensor: tensor.clone(),
        lambda tensor: torch.stack([tensor, -tensor], -1)[..., 0],
        lambda tensor: torch.cat([-tensor, tensor])[len(tensor) :],
    ],
    ids=["moved", "strided", "offset"],
)
def test_the_gradient_finds_tensors_whose_memory_has_changed(change):
    x, gy = torch.randn(2, 9, 6, dtype=torch.float64)

    def gradients(model):
        own, weight = x.clone().requires_grad_(), model[0].weight
        y = model(own)
        for tensor in (own, weight):
            before, tensor.data = tensor.data, change(tensor.data)
            before.fill_(torch.nan)
        return torch.autograd.grad(y, (own, weight), gy)

    assert_close(*map(gradients, pair()))


@pytest.mark.parametrize("name", ["weight", "running_var"])
@pytest.mark.parametrize("nbytes", [0, 16])
def test_memory_that_has_shrunk_is_not_read(name, nbytes):
    _, model = pair()
    getattr(model[0], name).untyped_storage().resize_(nbytes)
    with pytest.raises(RuntimeError, match="storage was freed or shrunk"):
        model(torch.randn(9, 6, dtype=torch.float64))
