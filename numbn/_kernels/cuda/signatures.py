"""A kernel before it is compiled, and the types of its arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba.cuda import types

# A pointer's type says how to decode what it points at. Numba cannot cache its own bfloat16, so the
# two 16-bit floats go as the two 16-bit integers.
STORAGE = {
    "float16": types.int16,
    "bfloat16": types.uint16,
    "float32": types.float32,
    "float64": types.float64,
}
WORD = types.int64


class Source(NamedTuple):
    name: str
    function: Callable[..., None]
    arguments: tuple[Any, ...]  # their Numba types


def working(element: str) -> str:
    """The type that the streaming loops compute in."""
    return "float64" if element == "float64" else "float32"


def pointer(element: str) -> Any:
    return types.CPointer(STORAGE[element])


def several(member: Any, count: int) -> Any:
    return types.BaseTuple.from_types([member] * count)


def record(cls: Any, member: Any) -> Any:
    return types.NamedUniTuple(member, len(cls._fields), cls)
