"""A converted model on the CUDA kernels, on a GPU or on the emulated one."""

import contextlib
import copy

import pytest

from numbn._engine import gpu_support

from ...devices import EMULATING

torch = pytest.importorskip("torch")
if not (EMULATING or torch.cuda.is_available()):
    pytest.skip("needs a GPU, and PyTorch built for it", allow_module_level=True)

from torch import nn  # noqa: E402

import numbn.torch  # noqa: E402
from numbn._engine.cuda import Launcher  # noqa: E402


@pytest.fixture
def operations(monkeypatch):
    """The names of the operations that reach the CUDA back end, however small their input."""
    names, launch = [], Launcher.queue

    def noting(launcher, *arguments):
        launch(launcher, *arguments)
        names.append(launcher._work.operation.name)

    monkeypatch.setattr(Launcher, "queue", noting)
    monkeypatch.setattr(gpu_support, "SMALLEST_WORTHWHILE", 0)
    return names


def on_the_gpu():
    if not EMULATING:
        return contextlib.nullcontext()
    from ...emulated_gpu.torch import tensors_on_the_gpu

    return tensors_on_the_gpu()


def step(model, x, gy):
    x = x.detach().requires_grad_()
    y = model(x)
    return y, *torch.autograd.grad(y, [x, *model.parameters()], gy), *model.buffers()


def assert_like_the_stock_model(dtype, layout, training=True, fuse=False, channels=8):
    torch.manual_seed(0)
    stock = nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU()).train(training)
    for tensor in (*stock.parameters(), stock[0].running_mean, stock[0].running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    device = "cpu" if EMULATING else "cuda"
    ours = numbn.torch.convert(copy.deepcopy(stock).to(device), fuse=fuse)
    x, gy = (torch.randn(16, channels, 12, 12).to(dtype, memory_format=layout) for _ in range(2))
    expected = step(stock.double(), x.double(), gy.double())
    with on_the_gpu():
        found = step(ours, x.to(device), gy.to(device))
    assert found[0].is_contiguous(memory_format=layout)
    for actual, wanted in zip(found, expected, strict=True):
        bound = max(2e-6, torch.finfo(actual.dtype).eps) if actual.is_floating_point() else 0
        assert (actual.cpu() - wanted).abs().max() <= bound * wanted.abs().max()
    return ours


@pytest.mark.parametrize(
    ("dtype", "layout", "fuse"),
    [
        (torch.float32, torch.contiguous_format, False),
        (torch.bfloat16, torch.channels_last, False),
        (torch.float32, torch.channels_last, True),
    ],
    ids=["float32", "bfloat16-last", "fused-last"],
)
@pytest.mark.parametrize("training", [True, False], ids=["training", "evaluation"])
def test_a_converted_model_on_cuda_gives_the_stock_results(
    operations, training, dtype, layout, fuse
):
    assert_like_the_stock_model(dtype, layout, training, fuse)
    assert [name.removeprefix("fixed_") for name in operations] == ["forward", "backward"]


def test_a_small_input_on_cuda_is_left_to_pytorch(operations, monkeypatch):
    monkeypatch.setattr(gpu_support, "SMALLEST_WORTHWHILE", 8 << 20)
    assert_like_the_stock_model(torch.float32, torch.contiguous_format)
    assert not operations
