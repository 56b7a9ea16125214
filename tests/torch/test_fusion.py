"""`convert(model, fuse=True)` fuses what it can, and never changes what a model computes."""

import copy
import functools
import gc
import pickle
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import numbn.torch as nbt

CLOSE = {"rtol": 1e-9, "atol": 1e-9}
ACTIVATION_EVENTS = {
    f"aten::{name}{end}"
    for end in ("", "_")
    for name in ("relu", "relu6", "hardtanh", "leaky_relu", "hardswish", "silu", "gelu")
}


class Block(nn.Module):
    """Its forward is a function of the block and x."""

    def __init__(self, body):
        super().__init__()
        self.body, self.flag = body, False
        self.conv, self.relu = nn.Conv1d(3, 3, 1), nn.ReLU(inplace=True)
        self.bn, self.other = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
        self.seq = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0), nn.Identity(), nn.ReLU())

    def forward(self, x):
        return self.body(self, self.conv(x))


class Doubled(torch.autograd.Function):
    """It gets its argument without a word to `__torch_function__`."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


def twins(body):
    stock = Block(body).double()
    for tensor in stock.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return nbt.convert(copy.deepcopy(stock), fuse=True), stock


def batch():
    return (
        torch.arange(420.0, dtype=torch.float64).square().sin().reshape(4, 3, 35).requires_grad_()
    )


def outcome(model, call=None):
    leaves = [x := batch(), *model.parameters()]
    y = (call or model)(x)
    state = copy.deepcopy(model.state_dict())
    options = {"materialize_grads": True}
    first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True, **options)
    second = torch.autograd.grad(first[0].square().sum(), leaves, **options)
    with torch.no_grad():
        return y, state, first, second, (call or model)(x)


def assert_same(ours, stock):
    for training in (True, False):
        assert_close(outcome(ours.train(training)), outcome(stock.train(training)), **CLOSE)


def unfused(model, call=None):
    with torch.profiler.profile() as profile:
        (call or model)(batch())
    return {event.name for event in profile.events()} & ACTIVATION_EVENTS


def residual_block(m, x):
    out = m.bn(x)
    identity = m.other(x.cos())
    out += identity
    return m.relu(out)


def without_rebinding(m, x):
    out = m.bn(x)
    alias = out
    out.add_(x)
    m.relu(out)
    return Doubled.apply(alias)


def residual_changed_later(m, x):
    y = F.silu(m.bn(x) + (residual := 2 * x))
    return y + residual.mul_(3)


def questions_first(m, x):
    _, channels, _ = (y := m.bn(x)).shape
    assert y.dim() == 3
    assert y.size(1) == channels
    return y.relu()


FUSED = {
    "function": (lambda m, x: F.relu(m.bn(x)), "relu", False),
    "method in place": (lambda m, x: m.bn(x).relu_(), "relu", False),
    "relu6": (lambda m, x: nn.ReLU6()(m.bn(3 * x)), "relu6", False),
    "leaky": (lambda m, x: F.leaky_relu(m.bn(x), 0.2, True), ("leaky_relu", 0.2), False),
    "hardswish": (lambda m, x: F.hardswish(m.bn(x)), "hardswish", False),
    "gelu": (lambda m, x: F.gelu(m.bn(x)), "gelu", False),
    "questions first": (questions_first, "relu", False),
    "residual": (residual_block, "relu", True),
    "residual first": (lambda m, x: torch.relu(x + m.bn(x)), "relu", True),
    "without rebinding": (without_rebinding, "relu", True),
    "residual changed later": (residual_changed_later, "silu", True),
}


@pytest.mark.parametrize("name", FUSED)
def test_what_is_fused(name):
    body, activation, residual = FUSED[name]
    ours, stock = twins(body)
    row = nbt.report(ours)[0]
    assert (row.name, row.activation, row.residual, row.reason) == (
        "bn",
        activation,
        residual,
        None,
    )
    assert unfused(stock)
    assert not unfused(ours)
    assert type(ours(batch())) is type(stock(batch()))
    assert_same(ours, stock)


def kept(m, x):
    m.kept = m.bn(x)
    return F.relu(m.kept)


LEFT = {
    "second reader": (lambda m, x: F.relu(y := m.bn(x)) * y, "read by mul"),
    "second reader of a sum's term": (lambda m, x: F.relu((y := m.bn(x)) + x) * y, "read by mul"),
    "two activations": (lambda m, x: F.relu(y := m.bn(x)) + F.relu(y), "read by relu"),
    "kept": (kept, "kept by Block"),
    "returned": (lambda m, x: m.bn(x), "is returned"),
    "tanh gelu": (lambda m, x: F.gelu(m.bn(x), approximate="tanh"), "read by gelu"),
    "scaled sum": (lambda m, x: F.relu(torch.add(m.bn(x), x, alpha=2)), "read by add"),
    "residual changed by a module": (
        lambda m, x: (t := m.bn(x) + (r := 2 * x), m.relu(r) * F.relu(t))[1],
        "changed in place",
    ),
    "called twice": (lambda m, x: F.silu(m.bn(F.relu(m.bn(x)))), "more than once"),
    "not called": (lambda m, x: x, "no forward"),
}


@pytest.mark.parametrize("name", LEFT)
def test_what_is_left_and_why(name):
    body, reason = LEFT[name]
    ours, stock = twins(body)
    row = nbt.report(ours)[0]
    assert (row.converted, row.activation, hasattr(ours, "kept")) == (True, None, False)
    assert reason in row.reason
    assert_same(ours, stock)


def test_an_input_that_is_changed_meanwhile_leaves_the_site():
    ours, stock = twins(lambda m, x: (y := m.bn(x), x.mul_(2), F.relu(y + x))[2])
    assert "changed in place" in nbt.report(ours)[0].reason
    with torch.no_grad():
        assert_close(ours(batch()), stock(batch()), **CLOSE)


def changed_in_no_grad(y, x):
    with torch.no_grad():
        z = F.relu(y)
    return z * y


SURPRISES = {
    "returned": lambda y, x: y,
    "a second reader after": lambda y, x: F.relu(y) * y,
    "a second reader before": lambda y, x: y.cos() + F.relu(y),
    "another activation": lambda y, x: F.silu(y, inplace=True),
    "the activation twice": lambda y, x: F.relu(y).mul(2) + F.relu(y),
    "changed in place": lambda y, x: F.relu(y.mul_(2)),
    "changed through a view": lambda y, x: (y[0].neg_(), F.relu(y))[1],
    "in a list": lambda y, x: torch.cat([y, x])[:4],
    "an autograd function": lambda y, x: Doubled.apply(y),
    "a sum, into an autograd function": lambda y, x: Doubled.apply(y.add_(x)) + y,
    "a sum that is read twice": lambda y, x: F.relu(z := y + x) * z * y,
    "a sum with itself": lambda y, x: F.relu(y + y),
    "a broadcast sum": lambda y, x: F.relu(y + x[:1]),
    "a sum into the other": lambda y, x: F.relu(x.cos().add_(y)),
    "two sums": lambda y, x: F.relu(y + x + x),
    "TorchScript": lambda y, x: torch.jit.CompilationUnit("def f(y): return y.sin()\n").f(y),
    "no_grad": changed_in_no_grad,
    "a checkpoint": lambda y, x: checkpoint(F.relu, y, use_reentrant=False),
    "a copy": lambda y, x: y + copy.deepcopy(y.detach()) + torch.tensor(y.tolist(), dtype=y.dtype),
}


@pytest.mark.parametrize("has_residual", [False, True], ids=["", "residual"])
@pytest.mark.parametrize("name", SURPRISES)
def test_a_flag_that_changes_the_path(name, has_residual):
    def body(m, x):
        y = m.bn(x)
        return SURPRISES[name](y, x) if m.flag else F.relu(y + x if has_residual else y)

    ours, stock = twins(body)
    assert nbt.report(ours)[0].activation == "relu"
    ours.flag = stock.flag = True
    assert_same(ours, stock)


@pytest.mark.parametrize("activation", [F.relu, F.silu], ids=["relu", "silu"])
@pytest.mark.parametrize("has_residual", [False, True], ids=["", "residual"])
@pytest.mark.parametrize("ask", ["grad", "retain_grad", "inputs", "hook"])
def test_an_output_that_escapes_has_its_whole_gradient(activation, has_residual, ask):
    def body(m, x):
        y = m.bn(x)
        z = y + x if has_residual else y
        return (activation(z), y, z) if m.flag else activation(z)

    outcomes = []
    for model in twins(body):
        model.flag, seen = True, []
        out, *features = model(batch())
        for feature in features:
            feature.retain_grad() if ask == "retain_grad" else None
            feature.register_hook(seen.append) if ask == "hook" else None
        if ask == "grad":
            seen = torch.autograd.grad(out.sin().sum(), features, create_graph=True)
            seen = seen, torch.autograd.grad(seen[0].square().sum(), model.bn.weight)
        elif ask == "inputs":
            out.sin().sum().backward(inputs=features[:1])
        else:
            (out.sin().sum() + features[0].square().sum()).backward()
        kept = features[0].grad if ask in ("inputs", "retain_grad") else None
        outcomes.append((seen, kept, model.bn.weight.grad, [each.detach() for each in features]))
    assert_close(*outcomes, **CLOSE)


def test_an_output_that_escapes_in_evaluation_is_right_after_the_norm_has_moved_on():
    found = []
    for model in twins(lambda m, x: (F.relu(y := m.bn(x)), y) if m.flag else F.relu(m.bn(x))):
        model.flag = True
        y = model.eval()(batch())[1]
        model.train()(3 * batch())
        with torch.no_grad():
            model.bn.weight.mul_(2)
        found.append(y.detach())
    assert_close(*found, **CLOSE)


def test_a_training_call_does_not_change_the_gradient_of_an_earlier_evaluation():
    ours, stock = twins(sequential)
    x = batch()
    expected, loss = torch.autograd.grad(stock.eval()(x).sin().sum(), x), ours.eval()(x).sin().sum()
    ours.train()(3 * x)
    assert_close(torch.autograd.grad(loss, x), expected, **CLOSE)


def test_a_loop_that_never_ends_on_stand_ins_is_given_up():
    def body(m, x):
        while x.size(-1) > 1:
            x = F.avg_pool1d(m.seq(x), 2)
        return x

    assert_same(*twins(body))


def sequential(m, x):
    return m.seq(x)


@pytest.mark.parametrize("where", range(4))
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_a_hook_added_later_sees_what_it_would_have(where, kind):
    seen = [], []
    models = twins(sequential)
    for model, log in zip(models, seen, strict=True):
        getattr(model.seq[where], f"register_{kind}")(
            lambda _, *values, log=log: log.append(values)
        )
    assert_same(*models)
    assert_close(*seen, **CLOSE)
    assert {type(value) for value in torch.utils._pytree.tree_leaves(seen[0])} == {torch.Tensor}
    if (where, kind) != (0, "forward_pre_hook"):
        assert "hook" in nbt.report(models[0])[2].reason


def test_a_part_that_is_called_alone_gives_an_ordinary_tensor():
    ours, stock = twins(sequential)
    for part in (lambda m: m.seq[0], lambda m: m.seq[:2], lambda m: nn.Sequential(m.seq[0])):
        y = part(ours)(batch())
        assert type(y) is torch.Tensor
        assert_close(y, part(stock)(batch()), **CLOSE)
    assert not unfused(ours.seq)


@pytest.mark.parametrize("new", [nn.Tanh(), nn.SiLU(), nn.Identity()], ids=str)
def test_an_activation_swapped_later(new):
    ours, stock = twins(sequential)
    ours.seq[3] = stock.seq[3] = new
    assert nbt.report(ours)[2].reason == "'3' has been replaced"
    assert type(ours(batch())) is type(stock(batch()))
    assert_same(ours, stock)


def test_an_exception_half_way():
    def body(m, x):
        y = m.bn(x)
        if m.flag:
            raise KeyError
        return F.relu(y + x)

    ours, stock = models = twins(body)
    for model in models:
        model.flag = True
        with pytest.raises(KeyError):
            model(batch())
        model.flag = False
    assert_close(ours.state_dict(), stock.state_dict(), **CLOSE)
    assert_same(ours, stock)


def test_two_threads():
    ours, stock = (model.eval() for model in twins(residual_block))
    inputs = [batch().detach() + n for n in range(200)]
    with ThreadPoolExecutor(2) as threads:
        assert_close(list(threads.map(ours, inputs)), list(map(stock, inputs)), **CLOSE)


def checkpointed_part(m, x):
    return checkpoint(residual_block, m, x, use_reentrant=False)


def test_a_checkpoint_inside_a_forward():
    assert_same(*twins(checkpointed_part))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fused_too(duplicate):
    ours, stock = twins(residual_block)
    twin = duplicate(ours)
    assert_same(twin, stock)
    assert not unfused(twin)
    assert unfused(nbt.revert(twin))


def test_autocast_and_inference_mode():
    ours, stock = (model.float() for model in twins(lambda m, x: residual_block(m, x) + m.seq(x)))
    with torch.autocast("cpu"):
        assert_close(ours(batch().float()), stock(batch().float()), atol=0.05, rtol=0.02)
    with torch.inference_mode():
        assert_close(ours.eval()(batch().float()), stock.eval()(batch().float()), atol=0.01, rtol=0)


def test_finding_the_sites_leaves_no_trace():
    class Finalized(Block):
        def __del__(self):
            finalized.append(1)

    def body(m, x):
        m.calls.append(1)
        m.queue.append(x)
        m.box.x, m.flag = x, True
        model.other(m.partial(x))
        return x

    def part(m, x):
        return F.relu(m.bn(x + torch.rand(1) + np.random.rand()))  # noqa: NPY002

    model, finalized = Finalized(body), []
    model.calls, model.queue, model.box = [], deque(), SimpleNamespace()
    model.partial = functools.partial(part, model)
    before = copy.deepcopy((model.state_dict(), torch.get_rng_state(), np.random.get_state()[1:3]))  # noqa: NPY002
    assert nbt.report(nbt.convert(model, fuse=True))[0].activation == "relu"
    gc.collect()
    assert not any([model.calls, model.queue, vars(model.box), model.flag, finalized])
    after = model.state_dict(), torch.get_rng_state(), np.random.get_state()[1:3]  # noqa: NPY002
    assert_close(after, before, rtol=0, atol=0)


def test_a_fused_model_folds():
    ours, stock = (model.eval() for model in twins(lambda m, x: m.relu(m.bn(x))))
    x = batch().detach()
    assert_close(nbt.fold(ours, x)[0](x), stock(x), **CLOSE)
    assert len(nbt.fold_in_place(ours, x).folded) == 1
    assert_close(ours(x), stock(x), **CLOSE)
