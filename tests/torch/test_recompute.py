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
