"""With the rest of PyTorch, a converted model gives right results. `test_drop_in` has more uses."""

import copy
import pickle

import pytest
import torch
from torch import func, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import numbn.torch as nbt

from ..processes import run_python


@pytest.fixture
def models():
    theirs = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Tanh()).double()
    theirs(torch.randn(4, 2, 3, 3).double())
    return nbt.convert(copy.deepcopy(theirs)), theirs


@pytest.fixture
def x():
    return torch.randn(4, 2, 3, 3, dtype=torch.float64)


def step(model, x):
    y = model(x)
    return y, torch.autograd.grad(y.square().sum(), list(model.parameters())), list(model.buffers())


@pytest.mark.parametrize(("backend", "training"), [("inductor", True), ("aot_eager", False)])
def test_compiles_as_one_graph(models, x, backend, training):
    ours, theirs = (model.train(training) for model in models)
    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    for batch in (x, x[1:]):
        assert_close(step(compiled, batch), step(theirs, batch))


@pytest.mark.parametrize("options", [{}, {"affine": False}, {"momentum": None}], ids=str)
def test_a_compiled_layer_keeps_the_kernels_accuracy(options):
    x = 1e4 + torch.randn(4096, 3)
    layer = torch.compile(nbt.BatchNorm1d(3, **options), backend="aot_eager")
    assert_close(layer(x), nbt.BatchNorm1d(3, **options)(x), rtol=0, atol=0)


@pytest.mark.parametrize("training", [True, False])
def test_nested_func_grad_through_functional_call(models, x, training):
    def outer_gradient(model):
        def loss(parameters, buffers):
            buffers = {name: tensor.clone() for name, tensor in buffers.items()}
            return func.functional_call(model, (parameters, buffers), x).square().sum()

        def adapted_loss(parameters, buffers):
            gradients = func.grad(loss)(parameters, buffers)
            return loss({n: p - 0.1 * gradients[n] for n, p in parameters.items()}, buffers)

        return func.grad(adapted_loss)(dict(model.named_parameters()), dict(model.named_buffers()))

    assert_close(*(outer_gradient(model.train(training)) for model in models))


def test_vjp_checkpointing_and_inference_mode(models, x):
    def outcomes(model):
        leaf = x.clone().requires_grad_()
        recomputed = torch.autograd.grad(checkpoint(model, leaf, use_reentrant=False).sum(), leaf)
        y, pull_back = func.vjp(model.eval(), x)
        with torch.inference_mode():
            inferred = model(x)
        return recomputed, pull_back(y), inferred

    assert_close(*map(outcomes, models))


def test_copies_and_pickles(models, x):
    ours, theirs = models
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(twin[1]) is nn.BatchNorm2d
        assert nbt.report(twin)[0].converted
        assert_close(twin(x), theirs(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "trace",
    [
        torch.jit.trace,
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: make_fx(model)(x),
    ],
    ids=["jit", "export", "make_fx"],
)
def test_tracers_record_pytorchs_own_operator(models, x, trace):
    ours, theirs = (model.eval() for model in models)
    assert_close(trace(ours, x)(2 * x), theirs(2 * x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamo", [False, True])
def test_exports_to_onnx(models, x, tmp_path, dynamo):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript" if dynamo else "onnx")
    (ours, theirs), x = (model.float().eval() for model in models), x.float()
    torch.onnx.export(ours, (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo)
    (y,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": 2 * x.numpy()})
    assert_close(torch.from_numpy(y), theirs(2 * x))


def test_follows_pytorchs_threads_and_works_in_forked_workers():
    run_python(
        """
        import numba, pytest, torch
        import numbn.torch

        x = torch.randn(32, 8, 32, 32)
        normalize = lambda *_: numbn.torch.batch_norm(x, None, None, training=True)
        torch.set_num_threads(1)
        alone = normalize()
        with pytest.raises(ValueError, match="not initialized"):
            numba.threading_layer()

        torch.set_num_threads(2)
        assert torch.equal(normalize(), alone)
        assert numba.threading_layer() and torch.get_num_threads() == 2

        loader = torch.utils.data.DataLoader(
            range(4), num_workers=2, collate_fn=normalize, multiprocessing_context="fork"
        )
        assert [torch.equal(y, alone) for y in loader] == [True] * 4
    """,
        NUMBA_NUM_THREADS="3",
    )


def test_recompute_under_fsdp():
    """FSDP renames each block's class, and frees its parameters after its forward pass."""
    run_python(
        """
        import copy, torch, torch.distributed as dist
        from torch import nn
        from torch.distributed.fsdp import fully_shard
        import numbn.torch

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        block = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.SiLU())
        stock, x = nn.Sequential(block, nn.Linear(3, 2)).double(), torch.randn(5, 3).double()
        for training in (True, False):
            ours = numbn.torch.convert(copy.deepcopy(stock.train(training)), fuse=True)
            fully_shard(ours[0]), fully_shard(ours)
            assert numbn.torch.report(ours)[0].activation == "silu"
            with numbn.torch.recompute():
                loss = ours(x).sin().sum()
            loss.backward()
            expected = torch.autograd.grad(stock(x).sin().sum(), list(stock.parameters()))
            torch.testing.assert_close([p.grad.to_local() for p in ours.parameters()], expected)
    """,
        GLOO_SOCKET_IFNAME="lo",
    )
