"""PyTorch tensors. This is imported only once the user has passed one."""

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Mapping
from typing import Any

import torch

from ..._common import float_types
from .. import cpu
from ..maths import Operation, Role
from ..view import Axes, View, view_of
from ..work import Array
from .gpu import Gpu
from .library import Library, Spec, dense_strides

_MASK_TYPES = "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_NAMES = {getattr(torch, name): name for name in (*float_types.NAMES, *_MASK_TYPES)}
_FULL_SIZE, _OTHER = Role.FULL_SIZE, Role.OTHER  # a member of an enum is slow to look up
_HUGE_FROM = 4 << 20  # bytes
_MADV_HUGEPAGE = 14  # Linux's. Python's `mmap` has it only if it was built against recent headers
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


def _on_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """As NumPy does for its arrays. `malloc` often maps a large block anew, and faulting that in by
    small pages takes longer than the work itself."""
    if tensor.nbytes >= _HUGE_FROM and _madvise and tensor.is_cpu:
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
        return _on_huge_pages(new)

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
        operands: dict[str, tuple[Any, ...]] = {}
        for name, tensor in arrays.items():
            address, role = tensor.data_ptr(), roles[name]
            if role is _FULL_SIZE:
                pitch = self.spec(tensor).pitch(view) if may_have_gaps else width * element.itemsize
                operands[name] = address, element.itemsize, outer, width, pitch
            elif role is not _OTHER:
                operands[name] = address, tensor.itemsize, channels
            elif name == "mask":
                operands[name] = address, 1, outer, inner, inner
            elif name != "stats":
                operands[name] = address, tensor.itemsize, tensor.numel()
            else:
                for row in operation.stats:
                    operands[row], address = (address, 8, channels), address + 8 * channels
        cpu.launch(
            operation,
            element,
            number,
            view.sizes + view.ghosts,
            operands,
            settings,
            torch.get_num_threads,
        )


class TorchCuda(Torch, Gpu):
    is_gpu, launch = True, Gpu.launch

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.index = device.index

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


_LARGEST = {kind: torch.finfo(kind).max for kind in (torch.float32, torch.float64)}
_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_ORDERS = {rank: ((*range(rank),), (0, *range(2, rank), 1)) for rank in range(2, 6)}


def run_dense(operation: Operation, named: Mapping[str, Any]) -> dict[str, Array] | None:
    """`run` with the channels on axis 1, for what a model's layer is usually given; or else None.

    That is dense tensors in one of PyTorch's memory formats, with per-channel ones in the type that
    the kernels compute in. The caller has checked that they share a device and do not overlap.
    """
    x, roles = named["x"], operation.roles
    shape, dtype, size, layout = x.shape, x.dtype, x.numel(), torch.contiguous_format
    if not size or len(shape) not in _ORDERS or operation.is_masked or operation.per_ghost:
        return None
    channels, (order, last_order) = shape[1], _ORDERS[len(shape)]
    if not x.is_contiguous():
        layout, order = _LAST.get(len(shape), layout), last_order
    number = torch.float64 if dtype is torch.float64 else torch.float32
    rows = len(operation.stats)
    wanted = (
        (dtype, size),
        (number, channels),
        (torch.float64, channels),
        (torch.float64, rows * channels),
    )

    arrays = {}
    for name in operation.arguments:
        if (tensor := named[name]) is not None:
            kind, count = wanted[role := roles[name]]
            is_dense = (
                tensor.is_contiguous() if role else tensor.is_contiguous(memory_format=layout)
            )
            if (
                not is_dense
                or tensor.dtype is not kind
                or tensor.numel() != count
                or tensor.is_neg()
            ):
                return None
            end = (tensor.storage_offset() + count) * kind.itemsize
            if not tensor.data_ptr() or end > tensor.untyped_storage().nbytes():
                return None
            arrays[name] = tensor

    found: dict[str, Array] = {}
    for name in operation.outputs:
        found[name] = (
            arrays.get("out")
            if not found and "out" in arrays
            else _on_huge_pages(torch.empty_like(x, memory_format=layout))
        )
    for name, is_statistic in operation.new_results:
        sizes = (rows, channels) if name == "stats" else channels
        found[name] = x.new_empty(sizes, dtype=torch.float64 if is_statistic else number)
    settings = operation.pick_settings(named)
    for name in operation.updated:
        settings += (_LARGEST[arrays[name].dtype] if name in arrays else math.inf,)
    view, library = view_of(shape, order, (1,)), on_device(x.device)
    library.launch(operation, view, arrays | found, numpy_type(number), settings)
    return found
