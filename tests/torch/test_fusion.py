"""`convert(model, fuse=True)` fuses what the code shows it can, and never changes a result."""

import copy
import gc
import importlib.util
import inspect
import pickle
import queue
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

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
NO_SITE = "no activation directly follows it"


class Swish(nn.Module):
    def forward(self, input):
        """As libraries write their own activations."""
        return nn.functional.silu(input)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.bns = nn.BatchNorm1d(3), nn.ModuleList(nn.BatchNorm1d(3) for _ in range(2))
        self.conv, self.drop, self.act = nn.Conv1d(3, 3, 1), nn.Identity(), nn.ReLU(inplace=True)
        self.swish, self.function, self.nothing = Swish(), F.gelu, None
        self.seq = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.0), nn.Identity(), nn.ReLU())


def block(forward):
    """A class with this forward, which pickles can find."""
    name = f"Block{forward.__code__.co_firstlineno}"
    return globals().setdefault(name, type(name, (Block,), {"forward": forward}))


def twins(forward):
    stock = (forward if isinstance(forward, type) else block(forward))().double()
    for tensor in stock.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return nbt.convert(copy.deepcopy(stock), fuse=True), stock


def batch():
    return (
        torch.arange(420.0, dtype=torch.float64).square().sin().reshape(4, 3, 35).requires_grad_()
    )


def outcome(model):
    leaves = [x := batch(), *model.parameters()]
    y = model(x)
    state = copy.deepcopy(model.state_dict())
    first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True, materialize_grads=True)
    second = torch.autograd.grad(first[0].square().sum(), leaves, materialize_grads=True)
    with torch.no_grad():
        return y, state, first, second, model(x)


def assert_same(ours, stock):
    for training in (True, False):
        assert_close(outcome(ours.train(training)), outcome(stock.train(training)), **CLOSE)


def unfused(model):
    with torch.profiler.profile() as profile:
        model(batch())
    return {event.name for event in profile.events()} & ACTIVATION_EVENTS


def row_of(model, name):
    return next(row for row in nbt.report(model) if row.name == name)


def nested(self, x):
    return self.act(self.bn(self.conv(x)))


def statements(self, x):
    x = self.bn(x)
    x = self.drop(x)
    x = self.act(x)
    return self.conv(x)


def returned(self, x):
    y = self.bn(x)
    return F.hardtanh(y, 0, 6.0)


def two_names(self, x):
    normalized = self.bn(x)
    activated = self.swish(normalized)
    return activated + x


def optional(self, x):
    if self.bn is not None:
        x = self.bn(x)
    if self.act is not None:
        x = self.act(x)
    return x


def in_a_loop(self, x):
    for _, (conv, norm) in enumerate(zip([self.conv] * 2, self.bns, strict=True)):
        x = norm(conv(x))
        x = x.relu()
    return x


def sequential(self, x):
    return self.seq(x)


class WithEverything(Block):
    """Its helper method has a private name, defaults, a closure and a comprehension."""

    def forward(self, x):
        return self.__helper(x)

    def __helper(self, x, times=2, *, scale=3.0):
        self.__seen = super().extra_repr()
        return sum([torch.relu(self.bn(x * n)) for n in range(1, 1 + times)]) * scale


def relu_call(self, x):
    return F.relu(self.bn(x), inplace=True)


def leaky(self, x):
    return nn.functional.leaky_relu(self.bn(x), 0.2)


def method(self, x):
    return self.bn(x).relu_()


def stored_function(self, x):
    return self.function(self.bn(x))


def indexed(self, x):
    return F.hardswish(self.bns[1](x))


FUSED = [
    (nested, "bn", "relu"),
    (statements, "bn", "relu"),
    (returned, "bn", "relu6"),
    (two_names, "bn", "silu"),
    (optional, "bn", "relu"),
    (in_a_loop, "bns.1", "relu"),
    (sequential, "seq.0", "relu"),
    (WithEverything, "bn", "relu"),
    (relu_call, "bn", "relu"),
    (leaky, "bn", ("leaky_relu", 0.2)),
    (method, "bn", "relu"),
    (stored_function, "bn", "gelu"),
    (indexed, "bns.1", "hardswish"),
]


@pytest.mark.parametrize(("forward", "name", "activation"), FUSED)
def test_what_is_fused(forward, name, activation):
    ours, stock = twins(forward)
    row = row_of(ours, name)
    assert (row.activation, row.residual, row.reason) == (activation, False, None)
    assert unfused(stock)
    assert not unfused(ours)
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)
    assert_same(ours, stock)


def test_a_sum_is_fused_where_it_is_passed_as_a_residual():
    def passed(self, x):
        return self.act(self.bn(self.conv(x), residual=x))

    def written(self, x):
        return self.act(self.bn(self.conv(x)) + x)

    (ours, _), (left, stock) = twins(passed), twins(written)
    ours.load_state_dict(stock.state_dict())
    assert str(row_of(ours, "bn")) == "'bn': norm + sum + relu"
    assert row_of(left, "bn").reason == NO_SITE
    assert_same(ours, stock)


def second_reader(self, x):
    y = self.bn(x)
    z = F.relu(y)
    return z * y


def looked_at(self, x):
    y = self.bn(x)
    assert type(y) is torch.Tensor
    kept = torch.zeros(1, dtype=y.dtype)
    kept.data = y.detach().clone()
    return F.relu(y) + kept + torch.from_dlpack(y.detach())


def late_gradient_hook(self, x):
    y = self.bn(x)
    z = F.relu(y)
    if y.grad_fn:
        y.grad_fn.register_prehook(lambda g: (2 * g[0],))
    return z


def residual_changed(self, x):
    memory = torch.ones_like(x)
    z = self.bn(x) + memory
    memory.data.copy_(x)
    return F.relu(z)


def read_in_finally(self, x):
    try:
        x = self.bn(x)
        return F.relu(x)
    finally:
        self.conv.bias.data = x.detach().mean((0, 2))


def in_a_closure(self, x):
    def read():
        return y

    y = self.bn(x)
    z = F.relu(y)
    return z + read()


def in_locals(self, x):
    y = self.bn(x)
    z = F.relu(y)
    return z + locals()["y"]


def shadowed(self, x, F=torch.special):
    return F.expit(self.bn(x))


def tanh_gelu(self, x):
    return F.gelu(self.bn(x), approximate="tanh")


def no_activation(self, x):
    x = self.bn(x)
    if self.nothing is not None:
        x = self.nothing(x)
    return x


LEFT = [second_reader, looked_at, late_gradient_hook, residual_changed, read_in_finally]
LEFT += [in_a_closure, in_locals, shadowed, tanh_gelu, no_activation]


@pytest.mark.parametrize("forward", LEFT)
def test_what_is_left(forward):
    ours, stock = twins(forward)
    row = row_of(ours, "bn")
    assert (row.converted, row.activation, row.reason) == (True, None, NO_SITE)
    assert_same(ours, stock)


def test_a_norm_that_is_called_in_two_ways():
    def forward(self, x):
        return self.bn(F.relu(self.bn(x)))

    ours, stock = twins(forward)
    assert str(row_of(ours, "bn")) == "'bn': norm + relu (not in all of its calls)"
    assert_same(ours, stock)


def test_convert_and_report_run_none_of_the_models_code():
    class Waiting(Block):
        @property
        def late(self):
            raise AssertionError

        def forward(self, x):
            self.calls += 1
            return self.late(self.bn(self.act(self.bn(x)) + self.inbox.get()))

    model = Waiting()
    model.calls, model.inbox = 0, queue.Queue()
    assert row_of(nbt.convert(model, fuse=True), "bn").activation == "relu"
    assert model.calls == 0


PLACES = [(statements, name) for name in ("bn", "drop", "act")] + [(nested, "bn"), (nested, "act")]
PLACES += [(sequential, f"seq.{place}") for place in range(4)]


@pytest.mark.parametrize(("forward", "name"), PLACES)
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_a_hook_added_later_sees_what_it_would_have(forward, name, kind):
    seen, models, norm = ([], []), twins(forward), "seq.0" if "seq" in name else "bn"
    for model, log in zip(models, seen, strict=True):
        model.act.inplace = False
        register = getattr(model.get_submodule(name), f"register_{kind}")
        register(lambda _, *values, log=log: log.append(values))
        model(batch()).sum().backward()
    assert seen[0]
    assert_close(*seen, **CLOSE)
    assert row_of(models[0], norm).reason == "a hook reads its output"


def test_a_global_hook_sees_every_module():
    seen, (ours, _) = [], twins(sequential)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        ours(batch())
    assert seen == [*ours.seq, ours.seq, ours]
    assert not unfused(ours)


@pytest.mark.parametrize(
    ("new", "activation"), [(nn.Tanh(), None), (nn.SiLU(), "silu"), (nn.Identity(), None)], ids=str
)
@pytest.mark.parametrize(("forward", "name"), [(sequential, "seq.3"), (statements, "act")])
def test_an_activation_swapped_later(forward, name, new, activation):
    ours, stock = models = twins(forward)
    for model in models:
        model.set_submodule(name, new)
    assert row_of(ours, "bn" if name == "act" else "seq.0").activation == activation
    assert_same(ours, stock)


@pytest.mark.parametrize("forward", [nested, statements, sequential])
def test_a_norm_swapped_later(forward):
    models = twins(forward)
    for model in models:
        model.bn = model.seq[0] = nn.GroupNorm(1, 3).double()
    assert_same(*models)


def test_a_dropout_that_drops_stands_in_the_way():
    ours, stock = models = twins(sequential)
    ours.seq[1].p = stock.seq[1].p = 0.5
    assert_close(*((torch.manual_seed(0), model(batch()))[1] for model in models), **CLOSE)
    assert [row_of(ours.train(mode), "seq.0").activation for mode in (True, False)] == [
        None,
        "relu",
    ]


def test_a_class_that_is_renamed_stays_fused_and_one_that_is_changed_runs_its_new_code(monkeypatch):
    ours, stock = twins(nested)
    ours.__class__ = type("Sharded", (type(ours),), {})
    assert unfused(stock)
    assert not unfused(ours)
    monkeypatch.setattr(nested, "__code__", statements.__code__)  # as a notebook's reload does
    assert_same(ours, stock)
    monkeypatch.setattr(type(stock), "forward", leaky)
    assert_same(ours, stock)
    assert row_of(ours, "bn").activation is None


def test_a_function_that_is_replaced_later_is_called(monkeypatch):
    models = twins(leaky)
    monkeypatch.setattr(F, "leaky_relu", torch.mul)
    assert_same(*models)


def test_a_method_whose_file_has_changed_is_left(tmp_path):
    text = "def forward(self, x):\n    return self.act(self.bn(x)) + 1\n"
    (path := tmp_path / "model.py").write_text(text)
    spec = importlib.util.spec_from_file_location("model", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(text.replace("1", "2"))
    ours, stock = twins(type("Edited", (Block,), {"forward": module.forward}))
    assert row_of(ours, "bn").activation is None
    assert_same(ours, stock)


def test_an_error_names_the_users_own_line():
    with pytest.raises(RuntimeError) as caught:
        twins(statements)[0](torch.ones(4, 5, 2))
    assert "x = self.bn(x)" in [frame.line for frame in traceback.extract_tb(caught.tb)]


@pytest.mark.parametrize("training", [True, False])
def test_the_bias_and_the_statistics_may_change_before_the_backward_pass(training):
    (ours, stock), x = (model.train(training) for model in twins(nested)), batch()
    expected, loss = torch.autograd.grad(stock(x).sin().sum(), x), ours(x).sin().sum()
    ours.train()(3 * x)
    with torch.no_grad():
        ours.bn.bias.add_(1)
    assert_close(torch.autograd.grad(loss, x), expected, **CLOSE)


def test_a_sequential_frees_each_output_as_it_goes():
    model, seen = nn.Sequential(nn.BatchNorm1d(3), nn.ReLU(), nn.Tanh(), nn.Tanh()), []
    model[2].register_forward_pre_hook(lambda _, inputs: seen.append(weakref.ref(inputs[0])))
    model[3].register_forward_pre_hook(lambda *_: seen.append(seen[0]()))
    with torch.no_grad():
        nbt.convert(model, fuse=True)(torch.randn(4, 3))
    assert seen[1] is None
    alive, model = weakref.ref(model), None
    gc.collect()
    assert alive() is None


def test_two_threads():
    ours, stock = (model.eval() for model in twins(statements))
    inputs = [batch().detach() + n for n in range(200)]
    with ThreadPoolExecutor(2) as threads:
        assert_close(list(threads.map(ours, inputs)), list(map(stock, inputs)), **CLOSE)


def test_a_checkpoint_inside_a_forward():
    def forward(self, x):
        return checkpoint(self.seq, x, use_reentrant=False)

    assert_same(*twins(forward))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("forward", [statements, sequential])
def test_a_copy_is_fused_too(forward, duplicate):
    ours, stock = twins(forward)
    twin = duplicate(ours)
    assert_same(twin, stock)
    assert not unfused(twin)
    assert unfused(nbt.revert(twin))
    assert [set(vars(each)) for each in twin.modules()] == [set(vars(m)) for m in stock.modules()]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_rewritten_method_compiles():
    ours, stock = twins(statements)
    compiled = torch.compile(copy.deepcopy(ours), backend="eager", fullgraph=True)
    for model in (compiled, torch.jit.script(ours)):
        assert_close(model(batch()), stock(batch()), **CLOSE)


def test_autocast_and_inference_mode():
    ours, stock = (model.float() for model in twins(nested))
    with torch.autocast("cpu"):
        assert_close(ours(batch().float()), stock(batch().float()), atol=0.05, rtol=0.02)
    with torch.inference_mode():
        assert not unfused(ours.double().eval())
        assert_close(ours(batch()), stock.double().eval()(batch()), atol=0.01, rtol=0)


def test_a_fused_model_folds():
    ours, stock = (model.eval() for model in twins(nested))
    x = batch().detach()
    assert_close(nbt.fold(ours, x)[0](x), stock(x), **CLOSE)
    assert len(nbt.fold_in_place(ours, x).folded) == 1
    assert_close(ours(x), stock(x), **CLOSE)
