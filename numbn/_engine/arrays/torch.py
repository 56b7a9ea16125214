"""PyTorch tensors. This is imported only once the user has passed one."""

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ..._common import float_types
from .. import cpu
from ..work import Array, Launch, Work
from .gpu import Gpu
from .library import Axes, Library, Spec, dense_strides

_MASK_TYPES = "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_NAMES = {getattr(torch, name): name for name in (*float_types.NAMES, *_MASK_TYPES)}
_HUGE_FROM = 4 << 20  # bytes
_MADV_HUGEPAGE = 14  # Linux's. Python's `mmap` has it only if it was built against recent headers
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


def _on_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """As NumPy does for its arrays. `malloc` often maps a large block anew, and faulting that in by
    small pages takes longer than the work itself."""
    if _madvise:
        start = ctypes.c_void_p(tensor.data_ptr() & -mmap.PAGESIZE)
        _madvise(start, ctypes.c_size_t(tensor.nbytes), _MADV_HUGEPAGE)
    return tensor


class Torch(Library):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __str__(self) -> str:
        return f"a PyTorch tensor on {self.device}"

    def key(self, arrays: Sequence[Array | None]) -> Hashable:
        return tuple([a if a is None else (a.shape, a.stride(), a.dtype) for a in arrays])

    def spec(self, array: Array) -> Spec:
        strides = tuple(stride * array.itemsize for stride in array.stride())
        name = _NAMES.get(array.dtype)
        return Spec(tuple(array.shape), strides, float_types.named(name) if name else array.dtype)

    def address(self, array: Array) -> int:
        return array.data_ptr()

    def allocator(self, shape: tuple[int, ...], order: Axes, dtype: Any) -> Callable[[], Array]:
        strides = dense_strides(shape, order, 1)
        options = {"dtype": getattr(torch, dtype.name), "device": self.device}
        empty = functools.partial(torch.empty_strided, shape, strides, **options)
        is_large = self.device.type == "cpu" and math.prod(shape) * dtype.itemsize >= _HUGE_FROM
        return (lambda: _on_huge_pages(empty())) if is_large else empty

    def copy(self, target: Array, source: Array) -> None:
        target.detach().copy_(source.detach())

    def copy_mask(self, target: Array, mask: Array, view: Spec) -> None:
        target.copy_(mask.as_strided(view.shape, [step // mask.itemsize for step in view.strides]))

    def launcher(self, work: Work) -> Launch:
        return cpu.Launcher(work, torch.Tensor.data_ptr, torch.get_num_threads).launch


class TorchCuda(Torch, Gpu):
    is_gpu, launcher = True, Gpu.launcher

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.index = device.index

    def stream(self) -> int:
        return torch.cuda.current_stream(self.device).cuda_stream


@functools.cache
def on_device(device: torch.device) -> Torch:
    return TorchCuda(device) if device.type == "cuda" else Torch(device)


def adopt(name: str, tensor: torch.Tensor) -> tuple[Library, Array]:
    if tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(
            f"{name} is a {tensor.layout} tensor on {tensor.device}; "
            "pass a dense one on the CPU or on an NVIDIA GPU"
        )
    if tensor.is_neg() or (tensor.data_ptr() == 0 and tensor.numel()):
        raise TypeError(f"{name} is a tensor whose values are not in memory; pass {name}.clone()")
    return on_device(tensor.device), tensor
