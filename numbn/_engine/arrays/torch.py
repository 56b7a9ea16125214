"""PyTorch tensors. This is imported only once the user has passed one."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..._common import float_types
from .. import cpu
from ..maths import Operation, Role
from ..view import Axes, View
from ..work import Array
from .gpu import Gpu
from .library import Library, Spec, dense_strides

_MASK_TYPES = "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_NAMES = {getattr(torch, name): name for name in (*float_types.NAMES, *_MASK_TYPES)}
HUGE_FROM = 4 << 20  # bytes
_MADV_HUGEPAGE = 14  # Linux's. Python's `mmap` has it only if it was built against recent headers
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


def on_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """Ask for huge pages, as NumPy does. `malloc` often maps a large block anew, and faulting that
    in by small pages takes longer than the work itself."""
    if tensor.nbytes >= HUGE_FROM and _madvise and tensor.is_cpu:
        start = ctypes.c_void_p(tensor.data_ptr() & -mmap.PAGESIZE)
        _madvise(start, ctypes.c_size_t(tensor.nbytes), _MADV_HUGEPAGE)
    return tensor


@functools.cache
def numpy_type(dtype: torch.dtype) -> Any:
    """NumPy's type of the same name, or `dtype` itself if the engine has no use for it."""
    return float_types.named(_NAMES[dtype]) if dtype in _NAMES else dtype


@functools.cache
def _torch_type(dtype: Any) -> torch.dtype:
    return getattr(torch, dtype.name)


def unbundle(operation: Operation, operands: dict[str, Any], channels: int) -> None:
    """Describe each row of "stats" for the CPU kernel, from the description of the whole."""
    address = operands["stats"][0]
    for row in operation.stats:
        operands[row], address = (address, 8, channels), address + 8 * channels


class Torch(Library):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __str__(self) -> str:
        return f"a PyTorch tensor on {self.device}"

    def spec(self, array: Array) -> Spec:
        itemsize = array.itemsize
        strides = tuple([stride * itemsize for stride in array.stride()])
        return Spec(tuple(array.shape), strides, numpy_type(array.dtype))

    def address(self, array: Array) -> int:
        return array.data_ptr()

    def empty(self, shape: tuple[int, ...], order: Axes, dtype: Any) -> Array:
        strides = dense_strides(shape, order, 1)
        new = torch.empty_strided(shape, strides, dtype=_torch_type(dtype), device=self.device)
        return on_huge_pages(new)

    def copy(self, target: Array, source: Array) -> None:
        target.detach().copy_(source.detach())

    def copy_mask(self, target: Array, mask: Array, view: Spec) -> None:
        target.copy_(mask.as_strided(view.shape, [step // mask.itemsize for step in view.strides]))

    def launch(
        self,
        operation: Operation,
        view: View,
        arrays: Mapping[str, Array],
        number: Any,
        settings: tuple[float, ...],
        may_have_gaps: bool = False,
    ) -> None:
        (outer, channels, inner), roles = view.sizes, operation.roles
        element, width = numpy_type(arrays["x"].dtype), channels * inner
        operands: dict[str, Any] = dict.fromkeys(roles)
        for name, tensor in arrays.items():
            address, role = tensor.data_ptr(), roles[name]
            if role is Role.FULL_SIZE:
                pitch = self.spec(tensor).pitch(view) if may_have_gaps else width * element.itemsize
                operands[name] = address, element.itemsize, outer, width, pitch
            elif name == "mask":
                operands[name] = address, 1, outer, inner, inner
            else:
                operands[name] = address, tensor.itemsize, tensor.numel()
        if operation.is_bundled:
            unbundle(operation, operands, channels)
        sizes = view.sizes + view.ghosts
        cpu.launch(operation, element, number, sizes, operands, settings, torch.get_num_threads)


class TorchCuda(Torch, Gpu):
    is_gpu, launch = True, Gpu.launch

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.index = device.index

    def workspace(self, nbytes: int) -> Callable[[], Array]:
        return functools.partial(torch.empty, nbytes, dtype=torch.uint8, device=self.device)

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.index)  # current_stream builds an object


@functools.cache
def on_device(device: torch.device) -> Torch:
    return TorchCuda(device) if device.type == "cuda" else Torch(device)


def adopt(name: str, tensor: torch.Tensor) -> tuple[Library, Array]:
    if tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(
            f"{name} is a {tensor.layout} tensor on {tensor.device}; "
            "pass a dense one on the CPU or on an NVIDIA GPU"
        )
    library, start = on_device(tensor.device), int(tensor.storage_offset()) * tensor.itemsize
    if (
        tensor.dtype in _NAMES
        and library.spec(tensor).span(start).stop > tensor.untyped_storage().nbytes()
    ):
        raise RuntimeError(f"{name}'s storage was freed or shrunk, and no longer holds its values")
    if tensor.is_neg() or (tensor.data_ptr() == 0 and tensor.numel()):
        raise TypeError(f"{name} is a tensor whose values are not in memory; pass {name}.clone()")
    return library, tensor
