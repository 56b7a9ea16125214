"""Holding an argument for a later call, which must see the values that it has now."""

from collections.abc import Mapping

from .. import cpu
from ..work import Array
from . import adopt
from .library import Library


def copies(named: Mapping[str, Array | None], x: Array) -> dict[str, Array | None]:
    """Dense copies of some small arguments, made by the library of the x that they go with."""
    library, arrays = adopt(["x", *named], {**named, "x": x})
    return {name: _dense_copy(library, arrays[name]) if name in arrays else None for name in named}


def _dense_copy(library: Library, array: Array) -> Array:
    spec = library.spec(array)
    copy = library.empty(spec.shape, spec.order, spec.dtype)
    library.copy(copy, array)
    return copy


class Held:
    """A full-size array, or None. On the CPU a checksum notices a change, and costs no memory.

    On a GPU, comparing checksums would wait for the device, so this holds a copy.
    """

    def __init__(self, name: str, array: Array | None) -> None:
        self._name, self._array, self._checksum = name, array, None
        if array is not None:
            self._library, arrays = adopt([name], {name: array})
            self._array = arrays[name]
            if self._library.is_gpu:
                self._array = _dense_copy(self._library, self._array)
            else:
                self._checksum = self._sum()

    def get(self) -> Array | None:
        if self._checksum is not None and self._sum() != self._checksum:
            raise RuntimeError(
                f"{self._name} has changed since the layer was given it, so the gradients would be "
                f"wrong; pass {self._name}.copy(), or change it only afterwards"
            )
        return self._array

    def _sum(self) -> int:
        library, array = self._library, self._array
        if not library.order(array)[1]:
            array = _dense_copy(library, array)
        return cpu.checksum(library.address(array), array.nbytes)  # type: ignore[union-attr]
