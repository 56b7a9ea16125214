"""The fast path to the kernels for the tensors that a model's layer is usually given.

Those are dense in one of PyTorch's memory formats, with the channels on axis 1. The per-channel
ones have the type that the kernels compute in.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, empty_like, float32, float64, strided

from ..._common import float_types
from .. import cpu
from ..maths import REQUIRED, Operation
from ..view import View, ghosts_of, view_of
from .torch import HUGE_FROM, numpy_type, on_device, on_huge_pages, unbundle

# What a tensor must be: its type, shape and bytes, and its memory format if that is not the plain
# one. Then what the kernel is told of it besides its address, which starts with the itemsize.
Form = tuple[torch.dtype, tuple[int, ...], int, torch.memory_format | None, tuple[int, ...]]

PLAIN_TENSORS = Tensor, torch.nn.Parameter  # a subclass may give its memory another meaning
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# For each type of x: the type of the per-channel tensors, their largest value, and NumPy's types.
TYPES = {
    dtype: (number, torch.finfo(number).max, numpy_type(dtype), numpy_type(number))
    for dtype in (getattr(torch, name) for name in float_types.NAMES)
    for number in [float64 if dtype is float64 else float32]
}


def forms_for(x: Tensor) -> tuple[tuple[int, ...], Form, Form] | None:
    """The shape that `cpu.launch` takes, and the forms of the full-size and per-channel tensors."""
    if type(x) not in PLAIN_TENSORS or x.layout is not strided or x.is_nested:
        return None
    shape, dtype, size = x.shape, x.dtype, x.numel()
    if not size or len(shape) < 2 or dtype not in TYPES:
        return None
    channels, number, itemsize = shape[1], TYPES[dtype][0], dtype.itemsize
    if x.is_contiguous():
        layout, outer = None, shape[0]
    elif layout := _CHANNELS_LAST.get(len(shape)):
        outer = size // channels
    else:
        return None
    width = size // outer
    return (
        (outer, channels, width // channels, 1, outer),
        (dtype, shape, size * itemsize, layout, (itemsize, outer, width, width * itemsize)),
        (number, (channels,), channels * number.itemsize, None, (number.itemsize, channels)),
    )


def describe(
    operands: dict[str, Any], form: Form, device: torch.device, tensors: Iterable[tuple[str, Any]]
) -> bool:
    """Put the tensors into `operands` as the kernels take them, if all have this form."""
    dtype, shape, nbytes, layout, rest = form
    try:
        for name, tensor in tensors:
            if tensor is None:
                operands[name] = None
            elif (
                type(tensor) in PLAIN_TENSORS
                and tensor.dtype is dtype
                and tensor.shape == shape
                and tensor.device == device
                and (
                    tensor.is_contiguous(memory_format=layout) if layout else tensor.is_contiguous()
                )
                and not tensor.is_neg()
                and (address := tensor.data_ptr())
                and tensor.storage_offset() * rest[0] + nbytes <= tensor.untyped_storage().nbytes()
            ):
                operands[name] = (address,) + rest  # noqa: RUF005 (unpacking costs time)
            else:
                return False
    except RuntimeError:  # it has no memory of its own, as a sparse one or a transform's
        return False
    return True


def new_like(x: Tensor, form: Form) -> tuple[Tensor, tuple[int, ...]]:
    """An output for an x of this form, and its description."""
    _, shape, nbytes, layout, rest = form
    if 1 in shape:  # x's strides then may not be those of its memory format
        new = empty_like(x, memory_format=layout or torch.contiguous_format)
    else:
        new = empty_like(x)
    if nbytes >= HUGE_FROM:
        on_huge_pages(new)
    return new, (new.data_ptr(),) + rest  # noqa: RUF005


def launch_for(x: Tensor) -> Callable[..., None]:
    """`cpu.launch`, or its like on x's GPU."""
    return cpu.launch if x.is_cpu else on_device(x.device).launch_described  # type: ignore[attr-defined]


def run_dense(operation: Operation, named: Mapping[str, Any]) -> dict[str, Tensor] | None:
    """`calls.run` with the channels on axis 1, or None if some tensor is not of the usual kind.

    The caller has checked that they do not overlap.
    """
    x = named["x"]
    if operation.is_masked or not (found_forms := forms_for(x)):
        return None
    (outer, channels, inner, *ghosts), full_size, per_channel = found_forms
    if operation.per_ghost:
        if not x.is_cpu:
            return None
        ghosts = [*ghosts_of(x.shape[0], named["ghost"], outer, inner)]
    _, largest, element, number = TYPES[full_size[0]]
    if (example := named[operation.typed_by]) is not x:
        kind, largest, _, number = TYPES[float64 if example is None else example.dtype]
        per_channel = kind, (channels,), channels * kind.itemsize, None, (kind.itemsize, channels)
    rows = ghosts[0] if operation.per_ghost else len(operation.stats)
    size = rows * channels
    statistic: Form = float64, (channels,), 8 * channels, None, (8, channels)
    with_rows: Form = float64, (rows, channels), 8 * size, None, (8, size)
    forms = full_size, per_channel, statistic, with_rows  # by role

    operands: dict[str, Any] = {}
    device = x.device
    for name, role in operation.argument_roles:
        if not describe(operands, forms[role], device, ((name, named[name]),)):
            return None

    found: dict[str, Tensor] = {}
    for name in operation.outputs:
        if not found and operands.get("out"):
            found[name], operands[name] = named["out"], operands["out"]
        else:
            found[name], operands[name] = new_like(x, full_size)
    for name, is_statistic in operation.new_results:
        dtype, shape = (
            (float64 if is_statistic else per_channel[0]),
            forms[operation.roles[name]][1],
        )
        found[name] = new = torch.empty(shape, dtype=dtype, device=device)
        operands[name] = new.data_ptr(), dtype.itemsize, math.prod(shape)
    settings = operation.pick_settings(named) + (largest,) * len(operation.updated)
    if operation.is_bundled:
        unbundle(operation, operands, channels)
    sizes = outer, channels, inner, *ghosts
    launch_for(x)(operation, element, number, sizes, operands, settings, torch.get_num_threads)
    return found


def run_tensors(
    operation: Operation, named: Mapping[str, Any], axis: Any
) -> tuple[dict[str, Tensor], View] | None:
    """`calls.run_and_view` by way of `run_dense`, for tensors that nobody has checked yet."""
    x, given = named["x"], {name: named[name] for name in operation.arguments}
    if axis not in (None, 1, (1,)) or operation.per_ghost or not (x.is_cpu or x.is_cuda):
        return None
    tensors = {name: tensor for name, tensor in given.items() if tensor is not None}
    if not tensors.keys() >= given.keys() & REQUIRED:
        return None
    if not tensors.keys().isdisjoint(operation.written) and not (
        all(type(each) in PLAIN_TENSORS and each.layout is strided for each in tensors.values())
        and on_device(x.device).are_separate(tensors, operation.written)
    ):
        return None
    if not (found := run_dense(operation, named)):
        return None
    order = tuple(range(x.ndim)) if x.is_contiguous() else (0, *range(2, x.ndim), 1)
    return found, view_of(x.shape, order, (1,))
