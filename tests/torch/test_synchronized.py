"""Real processes on loopback, each with a shard, match one process with the whole batch."""

import copy
import datetime
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import numbn.torch as nbt

from .test_convert import WithFunction

CLOSE = {"rtol": 1e-9, "atol": 1e-10}


def join(rank, world, folder, task, *arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world, rank)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    task(rank, *arguments)
    dist.destroy_process_group()


def make_model():
    layers = nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Tanh(), nn.BatchNorm1d(3, affine=False)
    model = nn.Sequential(*layers).double()
    nn.init.normal_(model[1].weight)
    return model


def summed(tensors):
    tensors = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors]
    for tensor in tensors:
        dist.all_reduce(tensor)
    return tensors


def both_orders(model, x, weights):
    x = x.clone().requires_grad_()
    leaves = [x, *model.parameters()]
    y = model(x)
    first = torch.autograd.grad((y * weights).sin().sum(), leaves, create_graph=True)
    penalty = first[0].square().sum() + sum(gradient.flatten()[0] for gradient in first[1:])
    return y, first, torch.autograd.grad(penalty, leaves)


def check_against_the_whole_batch(rank, sizes):
    whole = make_model()
    shared = nbt.convert(copy.deepcopy(whole), sync=True)
    x, weights = torch.randn(sum(sizes), 2, 5).double(), torch.randn(sum(sizes), 3, 5).double()
    own = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))

    y, *gradients = both_orders(whole, x, weights)
    own_y, *own_gradients = both_orders(shared, x[own], weights[own])
    assert_close(own_y, y[own], **CLOSE)
    for (own_gx, *own_others), (gx, *others) in zip(own_gradients, gradients, strict=True):
        assert_close([own_gx, *summed(own_others)], [gx[own], *others], **CLOSE)
    assert_close(shared.state_dict(), whole.state_dict(), **CLOSE)

    parallel = nn.parallel.DistributedDataParallel(shared)
    (len(sizes) * parallel(x[own]) * weights[own]).sum().backward()
    (whole(x) * weights).sum().backward()
    assert_close(*([p.grad for p in model.parameters()] for model in (shared, whole)), **CLOSE)

    check_a_penalty_on_each_ranks_own_gradient(rank, x, weights[:, :2], sizes)
    for activation in ("relu", "silu"):
        check_with_everything_fused(own, x, activation)


class Fused(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.norm = nbt.BatchNorm1d(2, activation=activation, dtype=torch.float64)
        self.own_forward = WithFunction(2).double()

    def forward(self, x):
        return self.own_forward(self.norm(x, residual=x.cos(), mask=x[:, 0] > -0.5))


def check_with_everything_fused(own, x, activation):
    whole, weights = Fused(activation), x.flip(1)
    shared = nbt.convert(copy.deepcopy(whole), sync=True)
    y, *gradients = both_orders(whole, x, weights)
    own_y, *own_gradients = both_orders(shared, x[own], weights[own])
    assert_close(own_y, y[own], **CLOSE)
    for (own_gx, *own_others), (gx, *others) in zip(own_gradients, gradients, strict=True):
        assert_close([own_gx, *summed(own_others)], [gx[own], *others], **CLOSE)
    assert_close(shared.state_dict(), whole.state_dict(), **CLOSE)


def check_a_penalty_on_each_ranks_own_gradient(rank, x, gy, sizes):
    """As in meta-learning. Also counts the collectives, and uses a mean that needs care."""
    x = x.clone().requires_grad_()
    h = (x - x.mean((0, 2), keepdim=True)) / (x.var((0, 2), False, keepdim=True) + 1e-5).sqrt()
    penalty = sum(part.sum((0, 2)).square().sum() for part in (gy * h).split(sizes))
    expected = torch.autograd.grad(penalty, x)[0].split(sizes)[rank]

    layer = nbt.SyncBatchNorm(2).double()
    shard = (1e3 + x.detach()).split(sizes)[rank].requires_grad_()
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
    ):
        y = layer(shard)
        (ggamma,) = torch.autograd.grad(y, layer.weight, gy.split(sizes)[rank], create_graph=True)
        assert_close(torch.autograd.grad(ggamma.square().sum(), shard)[0], expected, **CLOSE)
    assert (gather.call_count, reduce.call_count) == (1, 2)


@pytest.mark.parametrize("sizes", [[1, 6], [4, 0, 3]], ids=str)
def test_shards_match_the_whole_batch(tmp_path, sizes):
    arguments = len(sizes), tmp_path, check_against_the_whole_batch, sizes
    torch.multiprocessing.spawn(join, arguments, len(sizes))


def test_other_devices_are_refused_before_a_kernel_reads_their_memory(monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    layer = nbt.SyncBatchNorm(2, device="meta")
    with pytest.raises(NotImplementedError, match="on the CPU and CUDA, not on meta"):
        layer(torch.empty(4, 2, device="meta"))
    with pytest.raises(RuntimeError, match="the input is on cpu, and the layer on meta"):
        layer(torch.randn(4, 2))


def outlive_the_other(rank):
    layer, x = nbt.SyncBatchNorm(2), torch.randn(4, 2)
    layer(x)
    dist.barrier()
    if rank == 1:
        os._exit(0)
    with pytest.raises(RuntimeError, match=r"Connection|Timed out"):
        layer(x)


def test_the_others_raise_when_a_rank_dies(tmp_path):
    torch.multiprocessing.spawn(join, (2, tmp_path, outlive_the_other), 2)
