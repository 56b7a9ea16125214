"""Whatever runs with torch.nn's layer runs with ours, with the same result.

Each use is run on a stock model and on its converted twin. A new use is one more row.
"""

import copy
import io
import pickle

import pytest
import torch
from torch import func, fx, nn
from torch.ao import quantization
from torch.ao.quantization.quantize_fx import fuse_fx
from torch.autograd import forward_ad, functional, grad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import numbn.torch as nbt

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class NormAndActivation(nn.BatchNorm2d):
    """As timm's are."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        arrays = self.running_mean, self.running_var, self.weight, self.bias
        y = nn.functional.batch_norm(x, *arrays, self.training or self.running_mean is None)
        return nn.functional.gelu(y)


class Net(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.conv, self.bn, self.relu = nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3, **options), nn.ReLU()
        self.last = NormAndActivation(3, **options)
        self.tail = nn.Sequential(nn.BatchNorm2d(3, **options), nn.LeakyReLU(0.3))

    def forward(self, x):
        return self.tail(self.last(self.relu(self.bn(self.conv(x))).sin()))


def loss_of(model):
    return lambda x: model(x).pow(3).sum()


def gradients(y, model, *others, **options):
    return grad(y.pow(3).sum(), [*others, *model.parameters()], **options)


def step(model, x, call=None):
    y = (model if call is None else call)(x)
    return y, gradients(y, model, x), list(model.buffers())


def penalty(model, x, call=None):
    (slope, *_) = gradients((model if call is None else call)(x), model, x, create_graph=True)
    return gradients(slope, model, x)


def with_state(model):
    return lambda state, x: func.functional_call(model, state, x).pow(3).sum()


def maml(model, x):
    def adapted_loss(state, task):
        inner = func.grad(with_state(model))(state, task)
        return with_state(model)({n: p - 0.01 * inner[n] for n, p in state.items()}, task.cos())

    tasks = torch.stack([x, x.square()]).detach()
    losses = func.vmap(adapted_loss, (None, 0))(dict(model.named_parameters()), tasks)
    return losses, grad(losses.sum(), list(model.parameters()))


def ensemble(model, x, dim=None):
    twins = [copy.deepcopy(model) for _ in range(3)]
    with torch.no_grad():
        twins[1].bn.weight.neg_()
    state = func.stack_module_state(twins)
    inputs = x if dim is None else torch.stack([x, -x, 2 * x], dim)
    y = func.vmap(lambda state, x: func.functional_call(model, state, x), (0, dim))(state, inputs)
    return y, grad(y.pow(3).sum(), list(state[0].values())), state[1]


def dual_numbers(model, x):
    with forward_ad.dual_level():
        y = model(forward_ad.make_dual(x, x.cos()))
        (slope,) = grad(y.pow(3).sum(), x)
        return [forward_ad.unpack_dual(each).tangent for each in (y, slope)]


def batched_gradients(model, x):
    y = model(x)
    (rows,) = grad(y, x, torch.stack([y.cos(), y]), is_grads_batched=True, create_graph=True)
    return rows, gradients(rows, model)


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def compiled_autograd(model, x):
    loss = loss_of(model)(x)
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(
        torch.compile(backend="aot_eager", fullgraph=True)
    ):
        loss.backward()
    return x.grad, [parameter.grad for parameter in model.parameters()]


class Watcher(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def checkpointed(around, reentrant=False):
    def use(model, x):
        with around():
            y = checkpoint(model, x, use_reentrant=reentrant)
        y.pow(3).sum().backward()
        return y, x.grad, list(model.buffers())

    return use


def under(around):
    def use(model, x):
        with around():
            return step(model, x), penalty(model, x)

    return use


def counted(model, x):
    with FlopCounterMode(display=False) as counter:
        loss_of(model)(x).backward()
    return counter.get_total_flops(), x.grad, list(model.buffers())


def scripted(model, x):
    torch.jit.save(torch.jit.script(model), stream := io.BytesIO())
    stream.seek(0)
    return step(torch.jit.load(stream), x)


def parametrized(model, x):
    parametrize.register_parametrization(model.bn, "weight", nn.Softplus())
    if nbt.report(model)[0].converted:  # do that again, with the parametrization on
        nbt.convert(nbt.revert(model), fuse=True)
    before = step(model, x), step(copy.deepcopy(model), x)
    parametrize.remove_parametrizations(model.bn, "weight")
    return before, step(model, x)


def quantized(model, x, names):
    model = nn.Sequential(quantization.QuantStub(), model.conv, model.bn, model.relu).float()
    model.qconfig = quantization.default_qconfig
    if names:
        model = quantization.fuse_modules(model, names)
    quantization.prepare(model, inplace=True)(x := x.detach().float())
    return quantization.convert(model)(x).int_repr()


def replicated(model, x):
    """As `nn.DataParallel` does for each GPU. The replica has other weights than the original."""
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in replicas.items():
        replica._modules.update({name: replicas[each] for name, each in module.named_children()})
        replica._buffers.update({n: b.clone() for n, b in module.named_buffers(recurse=False)})
        for name, parameter in module.named_parameters(recurse=False):
            setattr(replica, name, 2 * parameter)
    return step(model, x, replicas[model]), list(replicas[model].buffers())


def shallow_copy(model, x):
    twin = copy.copy(model.bn)
    twin.eps = 0.5
    return twin(model.conv(x)), model(x)


def pruned(model, x):
    prune.l1_unstructured(model.bn, "weight", 1)
    return step(model, x)


def with_a_graph_break(model, x):
    torch.compiler.reset()
    model.tail.insert(1, nn.Identity())
    model.tail[1].forward = torch.compiler.disable(torch.sin)
    return step(model, x, torch.compile(model, backend="aot_eager"))


def small(x):
    return x.detach()[:3, :, :1]


# Uses that PyTorch allows with running statistics too.
WITH_BUFFERS = {
    "a step": step,
    "a gradient penalty": penalty,
    "functional.hvp": lambda m, x: functional.hvp(loss_of(m), x, x.cos()),
    "functional.vhp": lambda m, x: functional.vhp(loss_of(m), x, x.cos()),
    "functional.jvp": lambda m, x: functional.jvp(m, x, x.cos()),
    "a vectorized jacobian": lambda m, x: functional.jacobian(m, small(x), vectorize=True),
    "a forward-mode jacobian": lambda m, x: functional.jacobian(
        m, small(x), vectorize=True, strategy="forward-mode"
    ),
    "a vectorized hessian": lambda m, x: functional.hessian(loss_of(m), small(x), vectorize=True),
    "is_grads_batched": batched_gradients,
    "dual numbers": dual_numbers,
    "an ensemble": ensemble,
    "an ensemble on its own inputs": lambda m, x: ensemble(m, x, 2),
    "compiled, eager": lambda m, x: penalty(m, x, compiled(m, "eager")),
    "compiled, aot_eager": lambda m, x: step(m, x, compiled(m)),
    "compiled, dynamic": lambda m, x: step(m, x, compiled(m, dynamic=True)),
    "compiled autograd": compiled_autograd,
    "checkpoint": checkpointed(torch.enable_grad),
    "a reentrant checkpoint": checkpointed(torch.enable_grad, reentrant=True),
    "checkpoint, counting flops": checkpointed(lambda: FlopCounterMode(display=False)),
    "checkpoint, in a function mode": checkpointed(Watcher),
    "counting flops": counted,
    "a function mode": under(Watcher),
    "a default device": under(lambda: torch.device("cpu")),
    "saved on the CPU": under(torch.autograd.graph.save_on_cpu),
    "anomaly mode": under(lambda: torch.autograd.set_detect_anomaly(True)),
    "symbolic_trace": lambda m, x: step(fx.symbolic_trace(m), x),
    "make_fx": lambda m, x: make_fx(m)(x)(2 * x),
    "jit.script": scripted,
    "jit.trace": lambda m, x: torch.jit.trace(m, x, check_trace=False)(2 * x),
    "export": lambda m, x: torch.export.export(m, (x,)).module()(2 * x),
    "strict export": lambda m, x: torch.export.export(m, (x,), strict=True).module()(2 * x),
    "a deep copy": lambda m, x: step(copy.deepcopy(m), x),
    "a pickle": lambda m, x: step(pickle.loads(pickle.dumps(m)), x),
    "a shallow copy": shallow_copy,
    "a replica": replicated,
    "pruning": pruned,
    "a graph break": with_a_graph_break,
    "a parametrization": parametrized,
    "convert_sync_batchnorm": lambda m, x: nn.SyncBatchNorm.convert_sync_batchnorm(m.bn)(m.conv(x)),
    "the meta device": lambda m, x: list(m.to("meta")(x.to("meta")).shape),
    "a view of the output": lambda m, x: m.bn(m.conv(x).mT).view(4, -1),
    "an empty batch": lambda m, x: m(x[:0]),
    "fuse_modules_qat": lambda m, x: step(quantization.fuse_modules_qat(m, ["conv", "bn"]), x),
}
# Transforms, which may not move the buffers that they capture.
TRANSFORMS = {
    "vmap": lambda m, x: func.vmap(m, 1)(torch.stack([x, x.cos()], 1)),
    "vmap of vmap": lambda m, x: func.vmap(func.vmap(m))(
        torch.stack([x, x.cos()]).expand(3, 2, *x.shape)
    ),
    "grad of grad": lambda m, x: func.grad(lambda x: func.grad(loss_of(m))(x).square().sum())(x),
    "jvp": lambda m, x: func.jvp(m, (x,), (x.cos(),)),
    "jvp of grad": lambda m, x: func.jvp(func.grad(loss_of(m)), (x,), (x.cos(),)),
    "grad of jvp": lambda m, x: func.grad(lambda v: func.jvp(m, (x,), (v,))[1].pow(3).sum())(x),
    "jacrev": lambda m, x: func.jacrev(m)(small(x)),
    "jacfwd": lambda m, x: func.jacfwd(m)(small(x)),
    "hessian": lambda m, x: func.hessian(loss_of(m))(small(x)),
    "jacrev of jacrev": lambda m, x: func.jacrev(func.jacrev(loss_of(m)))(small(x)),
    "vmap of jacrev": lambda m, x: func.vmap(func.jacrev(m))(torch.stack([small(x)] * 2)),
    "linearize": lambda m, x: func.linearize(m.requires_grad_(False), x.detach())[1](x.cos()),
    "functionalize": lambda m, x: func.functionalize(m)(x),
    "compiled grad": lambda m, x: compiled(func.grad(loss_of(m)))(x.detach()),
    "compiled vmap": lambda m, x: compiled(func.vmap(m.forward))(
        torch.stack([x, x.cos()]).detach()
    ),
    "a compiled penalty": lambda m, x: gradients(compiled(func.grad(loss_of(m)))(x.detach()), m),
}
IN_EVALUATION = {
    "fuse_modules": lambda m, x: quantization.fuse_modules(m, ["conv", "bn", "relu"])(x),
    "fuse_fx": lambda m, x: [len(list((fused := fuse_fx(m)).buffers())), fused(x)],
    "quantized with its conv": lambda m, x: quantized(m, x, ["1", "2"]),
    "quantized alone": lambda m, x: quantized(m, x, None),
}
MODES = {"training": {}, "evaluation": {}, "no buffers": {"track_running_stats": False}}
ROWS = [(name, "training") for name in WITH_BUFFERS] + [(name, "no buffers") for name in TRANSFORMS]
USES = WITH_BUFFERS | TRANSFORMS | IN_EVALUATION
ROWS += [(name, "evaluation") for name in USES if name != "fuse_modules_qat"]


def twins(mode, fuse=False):
    stock = Net(**MODES[mode]).double().train(mode != "evaluation")
    for tensor in stock.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
    return nbt.convert(copy.deepcopy(stock), fuse=fuse), stock


def batch():
    return (
        torch.arange(48.0, dtype=torch.float64).square().sin().reshape(4, 2, 3, 2).requires_grad_()
    )


@pytest.mark.parametrize(("name", "mode"), ROWS)
def test_a_use(name, mode):
    """With fusion, since all that a plain conversion does is done then too."""
    ours, stock = twins(mode, fuse=True)
    expected = USES[name](stock, batch())
    assert_close(USES[name](ours, batch()), expected, rtol=1e-9, atol=1e-9)


class Block(nn.Module):
    """With numbn's own layer, which the compiler calls as one operator, or with the same steps."""

    def __init__(self, activation, is_ours):
        super().__init__()
        self.conv, self.activation = nn.Conv2d(2, 3, 1), activation
        options = {"track_running_stats": False}
        ours = nbt.BatchNorm2d(3, activation=activation, **options)
        self.bn, self.is_ours = ours if is_ours else nn.BatchNorm2d(3, **options), is_ours

    def forward(self, x):
        h = self.conv(x)
        if self.is_ours:
            return self.bn(h, residual=h)
        return getattr(nn.functional, self.activation)(self.bn(h) + h)


def blocks(activation):
    ours, stock = Block(activation, True).double(), Block(activation, False).double()
    ours.load_state_dict(stock.state_dict())
    return ours, stock


COMPILED = ["compiled autograd", "compiled, eager", "compiled, dynamic", "a compiled penalty"]


@pytest.mark.parametrize(
    ("name", "activation"), [*zip(COMPILED, 2 * ["relu", "silu"], strict=True)]
)
def test_numbns_own_layer_under_the_compiler(name, activation):
    found = (USES[name](model, batch()) for model in blocks(activation))
    assert_close(*found, rtol=1e-9, atol=1e-9)


def test_the_compiler_is_given_the_graph_of_the_stock_model():
    def operations(model):
        def backend(graph, _):
            found.extend(node.target for node in graph.graph.nodes if node.op.startswith("call"))
            return graph

        found = []
        compiled(model, backend)(batch())
        return found

    ours, stock = twins("training", fuse=True)
    assert operations(ours) == operations(stock)
    assert {row.reason for row in nbt.report(compiled(ours))} == {"it is left to the compiler"}


def events_of(use, model):
    with torch.profiler.profile() as profile:
        use(model, batch())
    return {event.name for event in profile.events()}


ON_KERNELS = ["a gradient penalty", "functional.hvp", "dual numbers", "vmap", "MAML under vmap"]
ON_KERNELS += [
    "grad of grad",
    "jvp",
    "jvp of grad",
    "hessian",
    "compiled, aot_eager",
    "compiled grad",
]


@pytest.mark.parametrize("name", ON_KERNELS)
def test_the_kernels_serve(name):
    events = events_of(
        (USES | HIGHER)[name], blocks("silu")[0] if "compiled" in name else twins("no buffers")[0]
    )
    assert any(event.startswith("numbn::") for event in events)
    assert not {e for e in events if ("batch_norm" in e and "numbn" not in e) or "rsqrt" in e}


class Written(nn.Module):
    """A norm in ordinary operations. PyTorch's own is wrong beyond the second derivative, and
    under `vmap` at the second."""

    def __init__(self, norm):
        super().__init__()
        self.weight, self.bias = norm.weight, norm.bias

    def forward(self, x):
        centred = x - x.mean((0, 2, 3), keepdim=True)
        h = centred / (centred.square().mean((0, 2, 3), keepdim=True) + 1e-5).sqrt()
        return h * self.weight[:, None, None] + self.bias[:, None, None]


def by_autograd(model, x, order):
    value = model(x)
    for _ in range(order):
        value, *others = gradients(value / value.detach().abs().max(), model, x, create_graph=True)
    return value, others


HIGHER = {
    "MAML under vmap": maml,
    "third": lambda m, x: by_autograd(m, x, 3),
    "fourth": lambda m, x: by_autograd(m, x, 4),
    "jacfwd of jacfwd": lambda m, x: func.jacfwd(func.jacfwd(loss_of(m)))(small(x)),
    "jacrev of jacfwd": lambda m, x: func.jacrev(func.jacfwd(loss_of(m)))(small(x)),
    "jacrev of hessian": lambda m, x: func.jacrev(func.hessian(loss_of(m)))(small(x)),
    "jacfwd of hessian": lambda m, x: func.jacfwd(func.hessian(loss_of(m)))(small(x)),
    "jacfwd of jacrev twice": lambda m, x: func.jacfwd(func.jacrev(func.jacrev(loss_of(m))))(
        small(x)
    ),
}


@pytest.mark.parametrize("name", HIGHER)
def test_higher_derivatives_are_the_true_ones(name):
    ours, stock = twins("no buffers", fuse=True)
    stock.bn, stock.last = Written(stock.bn), nn.Sequential(Written(stock.last), nn.GELU())
    stock.tail[0] = Written(stock.tail[0])
    assert_close(HIGHER[name](ours, batch()), HIGHER[name](stock, batch()), rtol=1e-8, atol=1e-8)


def test_vmap_refuses_to_move_shared_statistics_as_pytorch_does():
    for model in twins("training"):
        with pytest.raises(
            RuntimeError, match="running_var, which will be updated in place, were not"
        ):
            func.vmap(model)(batch()[None])


def test_a_compiler_that_always_says_it_is_exporting_is_not_believed(monkeypatch):
    from torch._dynamo.variables import torch as variables

    known = variables.tracing_state_functions() | {torch.compiler.is_exporting: True}
    monkeypatch.setattr(variables, "tracing_state_functions", lambda: known)
    assert "numbn::batch_norm" in events_of(USES["compiled, aot_eager"], blocks("relu")[0])


def test_a_python_without_the_constant_for_huge_pages(monkeypatch):
    monkeypatch.delattr("mmap.MADV_HUGEPAGE", raising=False)
    x = torch.randn(16, 4, 128, 129)
    assert_close(nbt.BatchNorm2d(4)(x), nn.BatchNorm2d(4)(x))
