"""The array libraries that the engine can work on. None is imported unless the user has."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..maths import Operation
from ..view import Axes, View
from ..work import Array
from .library import BOOL, FLOAT32, FLOAT64, Library, Spec
from .numpy import NUMPY, run_arrays

__all__ = [
    "BOOL",
    "FLOAT32",
    "FLOAT64",
    "Array",
    "Axes",
    "Library",
    "Spec",
    "adopt",
    "dense_tensors",
    "holding",
    "placement",
    "run_usual",
    "torch",
]


def run_usual(operation: Operation, named: Any, axis: Any) -> tuple[dict[str, Array], View] | None:
    """The fast path of x's library, or None if it has none for this call."""
    if (kind := type(named["x"])) is np.ndarray:
        return run_arrays(operation, named, axis)
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):
        from .dense_tensors import run_tensors

        return run_tensors(operation, named, axis)
    return None


def adopt(
    names: Sequence[str], named: Mapping[str, object], written: Sequence[str] = ()
) -> tuple[Library, dict[str, Array]]:
    """The library of these arguments, and each that is not None as an array of it."""
    arrays, is_numpy = {}, True
    for name in names:
        if (value := named[name]) is not None:
            arrays[name] = value
            if type(value) is not np.ndarray:
                is_numpy = False
    if is_numpy:
        return NUMPY, arrays

    chosen: Library | None = None
    libraries: dict[Library, str] = {}  # each with its first argument
    for name, value in arrays.items():
        library, arrays[name] = _adopt_one(name, value, name in written)
        if library not in libraries:
            chosen = _joint(chosen, name, library, libraries) if chosen else library
            libraries[library] = name
    return chosen or NUMPY, arrays


def _joint(chosen: Library, name: str, library: Library, earlier: dict[Library, str]) -> Library:
    """The library that serves two kinds of array. Only Numba's device arrays mix with others."""
    numba = sys.modules.get(f"{__name__}.numba")
    if joint := numba and numba.joint(chosen, library):
        return joint
    other = chosen if chosen in earlier else next(iter(earlier))
    raise TypeError(f"{name} is {library}, but {earlier[other]} is {other}; move one to the other")


def _adopt_one(name: str, value: object, is_written: bool) -> tuple[Library, Array]:
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        from . import torch as tensors

        return tensors.adopt(name, value)
    if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
        from .cupy import adopt

        return adopt(name, value)
    if hasattr(value, "__cuda_ndarray__"):
        from .numba import adopt

        return adopt(name, value)
    if hasattr(value, "__cuda_array_interface__"):
        raise TypeError(
            f"{name} is a {_kind(value)} on a GPU; view it as a CuPy array, a PyTorch tensor or "
            "a Numba device array"
        )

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
