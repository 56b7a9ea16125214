"""The layers and `batch_norm` do what PyTorch's do."""

import copy
import functools
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import numbn.torch as nbt

DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available()


def pair(name, *arguments, **options):
    """PyTorch's layer with a random state, and ours with the same."""
    theirs = getattr(nn, name)(*arguments, **options)
    for tensor in theirs.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    ours = getattr(nbt, name)(*arguments, **options)
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def check_all_derivatives(function, leaves, **options):
    batched = {"check_batched_grad": True, **options}
    assert gradcheck(
        function, leaves, check_forward_ad=True, check_batched_forward_grad=True, **batched
    )
    assert gradgradcheck(function, leaves, check_fwd_over_rev=True, **batched)


def three_passes(layer, x):
    """The output, both orders of gradient, and the state afterwards."""
    x = x.detach().requires_grad_()
    leaves = [x, *layer.parameters()]
    y = layer(x)
    first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
    second = torch.autograd.grad(sum(each.square().sum() for each in first), leaves)
    return y, first, second, layer.state_dict()


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("BatchNorm1d", (9, 3)),
        ("BatchNorm1d", (4, 3, 37)),
        ("BatchNorm2d", (4, 3, 5, 7)),
        ("BatchNorm3d", (2, 3, 4, 5, 2)),
        ("SyncBatchNorm", (9, 3, 2)),
    ],
)
def test_matches_pytorch(where, training, options, name, shape):
    theirs, ours = pair(name, 3, dtype=torch.float64, device=where, **options)
    for x in torch.randn(2, *shape, dtype=torch.float64, device=where):
        expected = three_passes(theirs.train(training), x)
        assert_close(three_passes(ours.train(training), x), expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_matches_pytorch_with_autograd_off(mode, training):
    layers, x = pair("BatchNorm1d", 3), torch.randn(9, 3, requires_grad=True)
    with mode():
        expected, actual = (layer.train(training)(x) for layer in layers)
    assert not actual.requires_grad
    assert_close((actual, layers[1].state_dict()), (expected, layers[0].state_dict()))


def test_the_kernels_do_the_work():
    """At this mean, PyTorch's float32 errs by 1e-2."""
    x = (1e4 + torch.randn(32, 4, 28, 28)).contiguous(memory_format=torch.channels_last)
    y = nbt.BatchNorm2d(4)(x)
    assert y.stride() == x.stride()
    assert_close(y.double(), nn.BatchNorm2d(4).double()(x.double()), rtol=0, atol=2e-6)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(5, 3), (2, 3, 9)])
def test_gradcheck_and_gradgradcheck(training, shape):
    leaves = [torch.randn(size, dtype=torch.float64) for size in (shape, 3, 3, 3)]
    leaves += [torch.rand(3, dtype=torch.float64) + 0.5]
    leaves = [leaf.requires_grad_() for leaf in leaves[: 3 if training else 5]]

    def function(x, gamma, beta, mean=None, var=None):
        return nbt.batch_norm(x, mean, var, gamma, beta, training)

    check_all_derivatives(function, leaves)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [True, False])
def test_half_types(half, autocast):
    theirs, ours = pair("BatchNorm2d", 3, dtype=torch.float32 if autocast else half)
    theirs.double()
    x, gy = torch.randn(2, 8, 3, 6, 6).to(half)
    results = []
    for layer, leaf in ((ours, x.requires_grad_()), (theirs, x.double())):
        with torch.autocast("cpu", half, enabled=autocast):
            y = layer(leaf)
        gradients = torch.autograd.grad(y, [leaf, layer.weight], gy.to(y.dtype))
        results.append([y, *gradients, layer.running_var])
    assert [each.dtype for each in results[0]] == [half, half, *[ours.weight.dtype] * 2]
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected.to(actual.dtype))


def test_gradients_that_are_not_stored_as_they_read():
    """The derivative of `sgn` is a tensor of zeros with no memory, and a sum's has stride 0."""
    theirs, ours = pair("BatchNorm1d", 3)
    x = torch.randn(9, 3, requires_grad=True)
    for loss in (lambda y: y.sgn().sum(), torch.sum):
        assert_close(*(torch.autograd.grad(loss(n(x)), [x, n.bias]) for n in (ours, theirs)))
    negated = torch.randn(9, 3, dtype=torch.complex64).conj().imag
    assert_close(ours(negated), theirs(negated))


@pytest.mark.parametrize(
    "x",
    [
        torch.ones(2, 3),
        torch.ones(1, 3, 1, 1),
        torch.ones(2, 4, 2, 2),
        torch.ones(2, 3, 2, 2, dtype=torch.float64),
        torch.ones(2, 3, 2, 2, dtype=torch.int64),
    ],
    ids=["rank", "one value", "channels", "float64", "integers"],
)
def test_errors_are_pytorchs(x):
    theirs, ours = pair("BatchNorm2d", 3)
    with pytest.raises((ValueError, RuntimeError)) as expected:
        theirs(x)
    with pytest.raises(expected.type) as actual:
        ours(x)
    assert str(actual.value) == str(expected.value)


def test_a_changed_input_is_noticed_by_backward():
    x = torch.randn(9, 3, requires_grad=True) * 1
    y = nbt.BatchNorm1d(3)(x).relu_()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@functools.cache
def pytorchs_samples():
    pytest.importorskip("expecttest")
    from torch.testing._internal import common_methods_invocations, common_modules

    return common_methods_invocations.op_db, common_modules.module_db


def test_pytorchs_operator_samples():
    info = next(op for op in pytorchs_samples()[0] if op.name == "nn.functional.batch_norm")
    samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=True))
    assert len(samples) > 10
    for sample in samples:
        outcomes = []
        for function in (nbt.batch_norm, nn.functional.batch_norm):
            arguments = copy.deepcopy([sample.input, *sample.args])
            y = function(*arguments, **sample.kwargs)
            leaves = [each for each in arguments if each is not None and each.requires_grad]
            outcomes.append((y, torch.autograd.grad(y.sin().sum(), leaves), arguments))
        assert_close(*outcomes, rtol=1e-10, atol=1e-10)
        check_sample(sample)


def check_sample(sample):
    x, mean, var, *parameters = sample.input, *sample.args

    def function(x, *parameters):
        running = [None if each is None else each.clone() for each in (mean, var)]
        return nbt.batch_norm(x, *running, *parameters, **sample.kwargs)

    if x.numel():
        check_all_derivatives(function, [x, *parameters], fast_mode=True)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"])
def test_pytorchs_module_samples(name, training):
    info = next(each for each in pytorchs_samples()[1] if each.module_cls is getattr(nn, name))
    samples = info.module_inputs_func(info, "cpu", torch.float64, False, training)
    assert len(samples) > 5
    for sample in samples:
        made = sample.constructor_input
        layers = pair(name, *made.args, **made.kwargs | {"dtype": torch.float64})
        x = sample.forward_input.args[0]
        assert_close(*((layer.train(training)(x), layer.state_dict()) for layer in layers))
        if x.numel():
            check_layer(layers[1], x)


def check_layer(layer, x):
    names, parameters = [name for name, _ in layer.named_parameters()], list(layer.parameters())

    def function(x, *parameters):
        return torch.func.functional_call(layer, dict(zip(names, parameters, strict=True)), x)

    check_all_derivatives(function, [x.detach().requires_grad_(), *parameters], fast_mode=True)


def strided(shape):
    """Inputs in every order of their axes, with gaps and without."""
    for order in itertools.permutations(range(len(shape))):
        dense = torch.randn([shape[axis] for axis in order])
        wide = torch.randn([2 * shape[axis] for axis in order])[
            (slice(None, None, 2),) * len(shape)
        ]
        yield from (each.permute(np.argsort(order).tolist()) for each in (dense, wide))


@pytest.mark.parametrize(
    "shape",
    [(4, 3), (4, 3, 5), (2, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1), (1, 3, 4, 1), (2, 3, 2, 1, 4)],
    ids=str,
)
@pytest.mark.parametrize("training", [True, False])
def test_outputs_have_pytorchs_strides(shape, training):
    theirs, ours = (
        each.train(training) for each in pair(f"BatchNorm{max(len(shape) - 2, 1)}d", shape[1])
    )
    for x in strided(shape):
        assert_close(ours(x), theirs(x), check_stride=True)
