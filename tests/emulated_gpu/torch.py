"""Passing PyTorch's CPU tensors off as tensors on the first emulated GPU.

numbn then takes its CUDA path for them, while PyTorch's own operators still run on the CPU.
"""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from numbn._engine.arrays import torch as tensors

from . import card

current = SimpleNamespace(cuda_stream=0)


class _OnTheEmulator(tensors.TorchCuda):
    def __init__(self, device):
        super().__init__(device)
        self.index = 0


def _lend(tensor):
    storage = tensor.untyped_storage()
    card.lent.append((storage.data_ptr(), storage.nbytes()))
    return torch._C.TensorBase.data_ptr(tensor)


@contextlib.contextmanager
def tensors_on_the_gpu(is_executed=True):
    """Unless kernels are executed, they need no leave to touch the tensors' memory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", False)
        patch.setattr(torch.Tensor, "is_cuda", True)
        patch.setattr(torch.cuda, "current_stream", lambda _: current)
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: current.cuda_stream, False)
        patch.setattr(tensors, "Torch", _OnTheEmulator)
        if is_executed:
            patch.setattr(torch.Tensor, "data_ptr", _lend)
        tensors.on_device.cache_clear()
        try:
            yield
        finally:
            tensors.on_device.cache_clear()
