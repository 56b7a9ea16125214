"""When a call on a GPU is left to PyTorch. These tests mock the GPU."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import numbn.torch as nbt
from numbn._engine import gpu_support
from numbn.torch import _devices, _passes, _usual

from .test_layers import three_passes


@pytest.fixture(autouse=True)
def _no_failure_yet(monkeypatch):
    monkeypatch.setattr(_devices, "_failures", [])
    monkeypatch.setattr(gpu_support, "why_unavailable", lambda: None)


def is_left(nbytes, is_worthwhile=False):
    sizes = {"numel": lambda: nbytes, "element_size": lambda: 1}
    x = SimpleNamespace(is_cuda=True, device=torch.device("cuda"), **sizes)
    return _devices.leaves_to_pytorch(x, is_worthwhile=is_worthwhile)


def test_a_small_input_is_left_unless_pytorch_has_no_operator_for_the_call():
    bound = gpu_support.SMALLEST_WORTHWHILE
    assert [is_left(bound - 1), is_left(bound), is_left(1, True)] == [True, False, False]


@pytest.mark.filterwarnings("error")
def test_rocm_is_left(monkeypatch):
    monkeypatch.setattr(_devices, "_IS_ROCM", True)
    assert is_left(1 << 30)


def test_without_the_kernels_there_is_one_warning(monkeypatch):
    monkeypatch.setattr(gpu_support, "why_unavailable", lambda: "numba-cuda is missing")
    with pytest.warns(UserWarning, match="on the GPU: numba-cuda is missing") as caught:
        assert [is_left(1 << 30), is_left(1 << 30)] == [True, True]
    assert len(caught) == 1


def test_the_report_gives_the_reason():
    (row,) = nbt.report(nbt.convert(nn.BatchNorm1d(3, device="meta")))
    assert row.reason == "it uses PyTorch's operator: numbn has no kernels for meta"


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("failing", ["forward", "backward", "second_order"])
def test_pytorch_takes_over_from_a_kernel_that_fails(monkeypatch, failing, training):
    def fail(*_):
        raise gpu_support.GpuKernelError("it failed its check")

    monkeypatch.setattr(_passes, failing, fail)
    if failing == "forward":
        monkeypatch.setattr(_usual, "_forward", fail)
    x = torch.randn(9, 3, dtype=torch.float64)
    ours, stock = (
        nn.Sequential(nn.BatchNorm1d(3), nn.SiLU()).double().train(training) for _ in range(2)
    )
    nn.init.normal_(stock[0].bias)
    nbt.convert(ours, fuse=True).load_state_dict(stock.state_dict())
    with pytest.warns(UserWarning, match="it failed its check") as caught:
        found = three_passes(ours, x), torch.autograd.grad(ours(x).sum(), ours[0].bias)
    expected = three_passes(stock, x), torch.autograd.grad(stock(x).sum(), stock[0].bias)
    assert_close(found, expected, rtol=1e-9, atol=1e-9)
    assert len(caught) == 1
    assert _devices.why_left_to_pytorch("cuda") == "it failed its check"
