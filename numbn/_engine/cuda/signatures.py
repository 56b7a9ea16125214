"""A kernel before it is compiled, and the types of its arguments."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numba.cuda import types

from ..maths import Reals, precision_for
from .tiling import Tiling

# A pointer's type says how to decode what it points at. Numba cannot cache its own bfloat16, so the
# two 16-bit floats go as the two 16-bit integers.
STORAGE = {
    "float16": types.int16,
    "bfloat16": types.uint16,
    "float32": types.float32,
    "float64": types.float64,
}
WORD = types.int64
BYTES = types.CPointer(types.uint8)
COUNTERS = types.CPointer(types.int32)
TILING = types.NamedUniTuple(WORD, len(Tiling._fields), Tiling)

Pointer = Any  # what kernels' annotations call these
Pointers = tuple[Pointer, ...]


class Source(NamedTuple):
    name: str
    function: Callable[..., None]
    arguments: tuple[Any, ...]  # their Numba types
    is_light: bool = False  # does it fit in 80 registers, which lets three blocks share an SM?


class Variant(NamedTuple):
    """What a kernel that streams the inputs is compiled for."""

    inputs: int
    element: str
    is_planar: bool
    width: int  # lanes in a pack
    is_masked: bool = False

    def __str__(self) -> str:
        layout = "planar" if self.is_planar else "interleaved"
        return f"{self.inputs}_{self.element}x{self.width}_{layout}{'_masked' * self.is_masked}"

    def positions(self) -> tuple[tuple[int, ...], ...]:
        """The lanes, the slots, and the slot of each lane, as tuples for `each` to unroll."""
        lanes = tuple(range(self.width))
        return (lanes, (0,), (0,) * self.width) if self.is_planar else (lanes, lanes, lanes)

    def arguments(self, settings: int, *others: Any) -> tuple[Any, ...]:
        """The types of the tiling, the spread, the channel count, the inputs, the mask and the
        settings, then `others`."""
        inputs = several(pointer(self.element), self.inputs)
        numbers = several(STORAGE[working(self.element)], settings)
        return TILING, WORD, WORD, inputs, BYTES, numbers, *others


def working(element: str) -> str:
    """The type that the streaming loops compute in."""
    return precision_for(element).name


def pointer(element: str) -> Any:
    return types.CPointer(STORAGE[element])


def several(member: Any, count: int) -> Any:
    return types.BaseTuple.from_types([member] * count)


def leaves(kinds: Iterable[Any]) -> list[Any]:
    """The types of a kernel's parameters, each of which is a member of some nested tuples."""
    groups = [leaves(kind) if isinstance(kind, types.BaseTuple) else [kind] for kind in kinds]
    return [leaf for group in groups for leaf in group]


def record(cls: Any, *members: Any) -> Any:
    """The type of a named tuple."""
    return types.BaseTuple.from_types(members, cls)


def zeros(element: str, count: int) -> Reals:
    """A constant of this kind tells a kernel the length and the type of a row."""
    return (np.dtype(element).type(0),) * count
