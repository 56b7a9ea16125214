"""NumPy arrays."""

import ctypes
import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import empty, ndarray

from .. import cpu
from ..maths import REQUIRED, Operation
from ..view import Axes, View, ghosts_of
from ..work import Array
from .library import BOOL, FLOAT32, FLOAT64, Library, Spec, dense_strides

_ALIGNED_FROM = 64 * cpu.PAGE  # bytes
_IN_ORDER = [tuple(range(rank)) for rank in range(65)]  # NumPy has at most 64 axes
_LARGEST = {dtype: float(np.finfo(dtype).max) for dtype in (FLOAT32, FLOAT64)}
# For each type of x, that of the per-channel arrays. Naming bfloat16 would import its package.
_NUMBERS: dict[Any, Any] = {np.dtype(np.float16): FLOAT32, FLOAT32: FLOAT32, FLOAT64: FLOAT64}
_form = operator.attrgetter("shape", "strides", "dtype")
_offsets = itertools.cycle([0, cpu.PAGE // 2])


class NumPy(Library):
    form = _form  # type: ignore[assignment]

    def __str__(self) -> str:
        return "a NumPy array"

    def spec(self, array: Array) -> Spec:
        return Spec(array.shape, array.strides, array.dtype)

    def order(self, array: Array) -> tuple[Axes, bool]:
        return (_IN_ORDER[array.ndim], True) if array.flags.c_contiguous else super().order(array)

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def empty(self, shape: tuple[int, ...], order: Axes, dtype: Any) -> Array:
        """A large array starts at a page. From `malloc`, an output would start just after its
        input, modulo a page. Half its stores would then straddle cache lines, and loads would wait
        for them as if they overlapped. Maps run a fifth faster without that. Every other one starts
        half a page on, since the two outputs of a call would compete for the cache too."""
        nbytes, is_in_order = math.prod(shape) * dtype.itemsize, order == _IN_ORDER[len(order)]
        if nbytes < _ALIGNED_FROM and is_in_order:
            return empty(shape, dtype)
        strides = None if is_in_order else dense_strides(shape, order, dtype.itemsize)
        if nbytes < _ALIGNED_FROM:
            return ndarray(shape, dtype, None, 0, strides)
        memory = empty(nbytes + cpu.PAGE, np.uint8)
        start = (
            next(_offsets) - ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
        ) % cpu.PAGE
        return ndarray(shape, dtype, memory, start, strides)

    def copy(self, target: Array, source: Array) -> None:
        with np.errstate(invalid="ignore"):  # widening a signalling NaN is no fault
            np.copyto(target, source, casting="unsafe")

    def copy_mask(self, target: Array, mask: Array, view: Spec) -> None:
        self.copy(target, mask.reshape(view.shape) if mask.size == target.size else mask)

    def launch(
        self,
        operation: Operation,
        view: View,
        arrays: Mapping[str, Array],
        number: Any,
        settings: tuple[float, ...],
        may_have_gaps: bool = False,
    ) -> None:
        (outer, channels, inner), order = sizes, _ = view[:2]
        x, operands = arrays["x"], dict.fromkeys(operation.roles) | dict(arrays)
        if x.shape != (outer, channels * inner) or order != (0, 1):
            for name in operation.inputs + operation.outputs:
                if name in arrays:
                    operands[name] = arrays[name].transpose(order).reshape(outer, channels * inner)
        if "mask" in arrays:
            operands["mask"] = arrays["mask"].transpose(order).reshape(outer, inner)
        if len(view.channel_axes) != 1 or operation.per_ghost:
            for name in operation.given + operation.updated + operation.results:
                if name in arrays:
                    operands[name] = arrays[name].ravel("K")  # a view, as the array is dense
        cpu.launch(operation, x.dtype, number, sizes + view.ghosts, operands, settings)

    def are_separate(self, arrays: Mapping[str, Array], written: Sequence[str]) -> bool:
        return _are_separate(arrays, arrays, written)

    def is_writable(self, array: Array) -> bool:
        return array.flags.writeable

    def overlapping(self, array: Array, others: Sequence[Array | None]) -> list[int]:
        """Exact for slices of a common array. Only contrived strides need more work than this."""
        return [
            position
            for position, other in enumerate(others)
            if other is not None and np.may_share_memory(array, other, 100_000)  # type: ignore[arg-type]
        ]


NUMPY = NumPy()


def _are_separate(arrays: Mapping[str, Any], names: Iterable[str], written: Sequence[str]) -> bool:
    """Two arrays share no memory if different arrays own it. The `written` names come last."""
    owners = []
    for name in names:
        if (array := arrays[name]) is not None:
            if (owner := array.base) is None:
                owner = array
            elif type(owner) is not ndarray or owner.base is not None:
                return False
            if name in written and (id(owner) in owners or not array.flags.writeable):
                return False
            owners.append(id(owner))
    return True


def run_arrays(operation: Operation, named: Any, axis: Any) -> tuple[dict[str, Array], View] | None:
    """The fast path of `calls.run_and_view` for the usual call, or None if this is not one.

    That has a C-contiguous x and one channel axis. The other arrays are contiguous, and have the
    types that the kernels work in. A mask has a boolean for each position.
    """
    x = named["x"]
    shape, strides, dtype = form = _form(x)
    rank, size = len(shape), x.size
    if type(axis) is not int:
        axis = 1 if axis is None else axis[0] if len(axis) == 1 else rank
    number = _NUMBERS.get(getattr(named[operation.typed_by], "dtype", None))
    if number is None or not (size and -rank <= axis < rank and x.flags.c_contiguous):
        return None
    itemsize, channels, axis = dtype.itemsize, shape[axis], axis % rank
    inner = strides[axis] // itemsize if channels > 1 else size  # as `view_of` has it
    matrix = outer, _ = size // (channels * inner), channels * inner

    ghosts = 1, outer
    each: tuple[int, ...] = (channels,)  # the shape of a per-channel result
    if operation.per_ghost:
        if not axis or channels == 1:
            return None
        ghosts = ghosts_of(shape[0], named["ghost"], outer, inner)
        each = ghosts[0], channels
    forms = (  # by role
        form,
        ((channels,), (number.itemsize,), number),
        ((channels,), (8,), FLOAT64),
        (each, (8 * channels, 8), FLOAT64),
    )
    arrays, found = named.copy(), {}
    for name, role in operation.argument_roles:
        if (array := arrays[name]) is None:
            if name in REQUIRED:
                return None
        elif type(array) is not ndarray:
            return None
        elif name == "mask":
            before, after = shape[:axis], shape[axis + 1 :]
            full = *before, 1, *after
            if array.dtype is not BOOL or array.shape not in (full, before + after):
                return None
            is_kept = "r" in operation.results  # for the gradients, whatever becomes of the user's
            found[name] = np.array(array, copy=is_kept or None, order="C").reshape(full)
            arrays[name] = found[name].reshape(outer, inner)
        elif name != "x" and _form(array) != forms[role]:
            return None
    settings, out = operation.pick_settings(named), named["out"] if operation.in_place else None
    if out is not None or operation.updated or operation.updated_later:
        settings += (_LARGEST[number],) * len(operation.updated)
        if out is not None and out is named[operation.in_place]:
            named = named | {operation.in_place: None}
        if not _are_separate(named, operation.arguments, operation.written):
            return None

    order, is_small = _IN_ORDER[rank], size * itemsize < _ALIGNED_FROM
    for name in operation.outputs:
        if out is None:
            out = empty(shape, dtype) if is_small else NUMPY.empty(shape, order, dtype)
        found[name], arrays[name], out = out, out, None
    for name, is_statistic in operation.new_results:
        found[name] = arrays[name] = empty(each, FLOAT64 if is_statistic else number)
    for name in operation.inputs + operation.outputs if shape != matrix else ():
        if (array := arrays[name]) is not None:
            arrays[name] = array.reshape(matrix)
    for name in operation.per_ghost:
        arrays[name] = arrays[name].ravel()
    sizes = outer, channels, inner
    cpu.launch(operation, dtype, number, sizes + ghosts, arrays, settings)
    view = sizes, order, axis, (axis,), (0,), ghosts
    return found, tuple.__new__(View, view)
