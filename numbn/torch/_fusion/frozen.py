"""The `FrozenBatchNorm2d` classes of torchvision, timm and transformers.

Each writes the norm out as arithmetic on four buffers, and timm's then calls `drop` and `act`.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import _functional
from .._functional import Activated, Tensors

_LIBRARIES = "torchvision", "timm", "transformers"
_CLASSES = "FrozenBatchNorm2d.forward", "FrozenBatchNormAct2d.forward"
_NAMES = {"weight", "bias", "running_mean", "running_var", "reshape", "rsqrt", "eps", "drop", "act"}
_WRITTEN_EPS = 1e-5  # transformers has it in its source


@functools.lru_cache(maxsize=1024)
def names_in(forward: Any) -> frozenset[str]:
    """Return the attributes that a known frozen `forward` reads. Any other function gives none."""
    library = str(getattr(forward, "__module__", "")).partition(".")[0]
    if library not in _LIBRARIES or not getattr(forward, "__qualname__", "").endswith(_CLASSES):
        return frozenset()
    names = frozenset(forward.__code__.co_names)
    has_eps = "eps" in names or _WRITTEN_EPS in forward.__code__.co_consts
    return names if names <= _NAMES and has_eps else frozenset()


def _arguments(norm: Any, x: Tensor) -> tuple[Tensors, bool, float, float]:
    eps = norm.eps if "eps" in names_in(type(norm).forward) else _WRITTEN_EPS
    tensors = x, norm.weight, norm.bias, norm.running_mean, norm.running_var, None, None
    return tensors, False, 0.0, eps


def suits(norm: Any, x: Tensor) -> bool:
    """Return whether a batch norm of `x` has the shape, type and strides of the arithmetic's."""
    arguments = _arguments(norm, x)
    if not (
        _functional.suits(*arguments, True) and x.ndim == 4 and x.dtype == arguments[0][1].dtype
    ):
        return False
    return x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)


def run(norm: Any, activation: Activated, is_direct: bool, x: Tensor) -> Tensor:
    """Normalize an `x` that `suits`, and activate it."""
    tensors, *options = _arguments(norm, x)
    if torch.is_grad_enabled() and _functional.saves_input(tensors, activation):
        tensors = x.clone(), *tensors[1:]  # the arithmetic leaves the model free to change x
    return _functional.normalize(tensors, *options, activation, is_direct)  # type: ignore[arg-type, call-arg]
