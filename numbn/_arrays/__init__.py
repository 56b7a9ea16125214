"""The array libraries that the engine can work on. None is imported unless the user has."""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .library import Array, Library
from .numpy import NUMPY


def adopt(
    names: Sequence[str], values: Sequence[object], written: int
) -> tuple[Library, Sequence[Array | None]]:
    """The library of the arguments, and each as an array of it. The last `written` are outputs."""
    for value in values:
        if type(value) is not np.ndarray and value is not None:
            break
    else:
        return NUMPY, values

    first: tuple[str, Library] | None = None
    arrays: list[Array | None] = []
    for position, (name, value) in enumerate(zip(names, values, strict=True)):
        if value is not None:
            library, value = _adopt_one(name, value, position >= len(values) - written)
            first = first or (name, library)
            if library is not first[1]:
                raise TypeError(
                    f"{name} is {library}, but {first[0]} is {first[1]}; move one to the other"
                )
        arrays.append(value)
    assert first
    return first[1], arrays


def _adopt_one(name: str, value: object, is_written: bool) -> tuple[Library, Array]:
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        from . import torch as tensors

        return tensors.adopt(name, value)

    if is_written and not isinstance(value, np.ndarray):
        raise TypeError(f"{name} is written in place, so it must be an array, not {_kind(value)}")
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; fill it first")
    try:
        return NUMPY, np.asarray(value)
    except ValueError as error:
        raise TypeError(f"{name} must be an array, and this {_kind(value)} is not one") from error


def _kind(value: object) -> str:
    return type(value).__name__


class Placement(NamedTuple):
    """How a layer keeps its arrays on a device."""

    from_numpy: Callable[[np.ndarray], Array]
    to_numpy: Callable[[Array], np.ndarray]  # always a copy
    assign: Callable[[Array, np.ndarray], None]


def placement(device: str) -> Placement:
    if device != "cpu":
        raise ValueError(f"device must be 'cpu', not {device!r}")
    return Placement(np.asarray, np.array, np.copyto)
