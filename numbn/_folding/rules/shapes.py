"""Shapes that are known in part. None stands for an unknown length, or an unknown rank."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import TypeAlias

from ..algebra import FoldError

Shape: TypeAlias = tuple[int | None, ...] | None


def from_end(axis: int, shape: Shape) -> int:
    """Count `axis` from the end, as broadcasting does and the whole neutral view with it."""
    if axis < 0:
        return axis
    if shape is None or axis >= len(shape):
        raise FoldError("the rank of its input is unknown or too low")
    return axis - len(shape)


def length(shape: Shape, axis: int) -> int | None:
    return shape[axis] if shape is not None and -axis <= len(shape) else None


def with_length(shape: Shape, axis: int, size: int | None) -> Shape:
    if shape is None or -axis > len(shape):
        return None
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def refined(shape: Shape, other: Shape) -> Shape:
    """Fill the gaps in `shape` from `other`."""
    if shape is None or other is None or len(shape) != len(other):
        return other if shape is None else shape
    return tuple(a or b for a, b in zip(shape, other, strict=True))


def broadcast(shapes: Sequence[Shape]) -> Shape:
    if None in shapes:
        return None
    columns = zip_longest(*(reversed(shape or ()) for shape in shapes), fillvalue=1)
    sizes = [next((n for n in c if n and n > 1), None if None in c else 1) for c in columns]
    return tuple(reversed(sizes))


def joined(shapes: Sequence[Shape], axis: int) -> Shape:
    """Return the shape of a concatenation."""
    common: Shape = None
    for shape in shapes:
        common = refined(common, shape)
    sizes = [length(shape, axis) for shape in shapes]
    return with_length(common, axis, sum(filter(None, sizes)) if all(sizes) else None)
