"""`recompute()` holds less, and changes no bit."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import numbn.torch as nbt


def network():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU(inplace=True)]
    layers += [nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)]
    return nbt.convert(nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(64, 2)), fuse=True)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_both_orders_have_the_same_bits_and_the_statistics_move_once(training, memory_format):
    model, outcomes = network().train(training), []
    x = torch.randn(5, 3, 8, 8).to(memory_format=memory_format).requires_grad_()
    for twin, context in [(copy.deepcopy(model), nbt.recompute), (model, contextlib.nullcontext)]:
        leaves = [x, *twin.parameters()]
        with context():
            loss = twin(x).square().sum()
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        outcomes.append(
            (first, torch.autograd.grad(first[0].square().sum(), leaves), twin.state_dict())
        )
    assert_close(*outcomes, rtol=0, atol=0)


def test_the_outputs_are_dropped_and_the_inputs_freed_by_the_backward_pass():
    model, memory = network(), {}
    model[0].register_forward_hook(
        lambda _, __, y: memory.update({1: weakref.ref(y.untyped_storage())})
    )
    for number in (3, 5, 9):  # the readers of the three norms
        model[number].register_forward_pre_hook(
            lambda _, inputs, n=number: memory.update({n: weakref.ref(inputs[0].untyped_storage())})
        )

    def alive():
        return [number for number, storage in memory.items() if storage() is not None]

    gc.disable()
    try:
        loss = model(torch.randn(5, 3, 8, 8)).sum()
        assert alive() == [1, 3, 5, 9]
        with nbt.recompute():
            loss = model(torch.randn(5, 3, 8, 8)).sum()
            assert alive() == [1]
            loss.backward()
            assert not alive()
    finally:
        gc.enable()


@pytest.mark.parametrize("changed", ["x", "y", "weight"])
def test_a_tensor_that_is_changed_in_place_is_still_caught(changed):
    norm, head = nbt.BatchNorm1d(3, activation="relu"), nn.Linear(3, 1)
    x = torch.randn(4, 3)
    with nbt.recompute():
        loss = head(y := norm(x)).sum()
    with torch.no_grad():
        {"x": x, "y": y, "weight": head.weight}[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_output_that_is_changed_before_it_is_saved_is_held_as_it_is():
    norm, head, x = nbt.BatchNorm1d(3), nn.Linear(3, 1), torch.randn(4, 3)
    expected = torch.autograd.grad(head(norm(x).exp_()).sum(), head.weight)
    with nbt.recompute():
        loss = head(norm(x).exp_()).sum()
    assert_close(torch.autograd.grad(loss, head.weight), expected, rtol=0, atol=0)


def test_the_input_of_a_frozen_norm_may_change_since_autograd_does_not_hold_it():
    norm, head = nbt.BatchNorm1d(3).requires_grad_(False), nn.Linear(3, 1)
    expected = torch.autograd.grad(head(norm(x := torch.randn(4, 3))).sum(), head.weight)
    with nbt.recompute():
        loss = head(norm(x)).sum()
    x += 1
    assert_close(torch.autograd.grad(loss, head.weight), expected, rtol=0, atol=0)


def gradient_of_a_head(change, context):
    """Return the gradient of a layer that reads a norm's output after `change`."""
    torch.manual_seed(0)
    norm, head, x = nbt.BatchNorm1d(4, activation="silu"), torch.randn(6, 2), torch.randn(6, 4)
    with context():
        loss = (change(norm(x))[:, :2] * head.requires_grad_()).sum()
    return torch.autograd.grad(loss, head)


CHANGES = {
    "through data": lambda y: (y.data.round_(), y)[1],
    "through NumPy": lambda y: (y.detach().numpy().__imul__(-1), y)[1],
    "rows swapped": lambda y: (y.data.copy_(y.flip(0)), y)[1],
    "a negated view": lambda y: torch.view_as_complex(y.view(6, 2, 2)).conj().imag,
    "a view as integers": lambda y: y.detach().view(torch.int32),
    "resized": lambda y: y.detach().resize_(7, 4)[:6],
}


@pytest.mark.parametrize("name", CHANGES)
def test_an_output_that_pytorch_does_not_know_to_be_changed(name):
    contexts = nbt.recompute, contextlib.nullcontext
    assert_close(*(gradient_of_a_head(CHANGES[name], each) for each in contexts), rtol=0, atol=0)


def test_an_input_that_is_changed_through_data_is_noticed():
    x = torch.randn(4, 3)
    with nbt.recompute():
        loss = nn.Linear(3, 1)(nbt.BatchNorm1d(3)(x)).sum()
    x.data.neg_()
    with pytest.raises(RuntimeError, match=r"recompute\(\) cannot make a norm's output again"):
        loss.backward()


@pytest.mark.parametrize("training", [True, False])
def test_an_output_is_made_again_after_the_norms_tensors_were_freed(training):
    """As FSDP frees them, and as an optimizer changes them before a probe's backward pass."""
    norm, head, x = nbt.BatchNorm1d(3).train(training), nn.Linear(3, 1), torch.randn(4, 3)
    with nbt.recompute():
        y = norm(x).detach()
        loss, expected = head(y).sum(), y.sum(0, keepdim=True)
    for tensor in norm.state_dict().values():
        tensor.zero_().untyped_storage().resize_(0)
    assert_close(torch.autograd.grad(loss, head.weight)[0], expected)


@pytest.mark.parametrize("inplace", [False, True])
def test_the_output_of_a_relu_that_was_not_fused_is_dropped(inplace):
    norm, head, x = nbt.convert(nn.BatchNorm1d(3)), nn.Linear(3, 1), torch.randn(4, 3)
    leaves = [norm.weight, head.weight]
    expected = torch.autograd.grad(head(norm(x).relu()).sum(), leaves)
    with nbt.recompute():
        loss = head(y := nn.functional.relu(norm(x), inplace)).sum()
    storage, y = weakref.ref(y.untyped_storage()), None
    assert storage() is None
    assert_close(torch.autograd.grad(loss, leaves), expected, rtol=0, atol=0)
