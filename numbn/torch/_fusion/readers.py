"""The calls of PyTorch's functions that a norm can take in, in all their spellings."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._engine import checks


class Activated(NamedTuple):
    name: str
    slope: float
    is_in_place: bool


def _plain(name: str, is_in_place: bool = False) -> Callable[..., Activated]:
    slope = checks.activation(name)[1]
    return lambda input, inplace=is_in_place: Activated(name, slope, bool(inplace))


def _leaky(is_in_place: bool) -> Callable[..., Activated | None]:
    def read(input: Any, negative_slope: Any = 0.01, inplace: bool = is_in_place) -> Any:
        is_number = isinstance(negative_slope, int | float)
        return Activated("leaky_relu", float(negative_slope), bool(inplace)) if is_number else None

    return read


def _bounded(is_in_place: bool) -> Callable[..., Activated | None]:
    def read(
        input: Any, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = is_in_place
    ) -> Any:
        are_numbers = isinstance(min_val, int | float) and isinstance(max_val, int | float)
        return (
            _plain("relu6")(input, inplace)
            if are_numbers and (min_val, max_val) == (0, 6)
            else None
        )

    return read


def _gelu(input: Any, approximate: str = "none") -> Activated | None:
    return _plain("gelu")(input) if approximate == "none" else None


_ACTIVATIONS: dict[Any, Callable[..., Activated | None]] = {
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu), _plain("relu")),
    **dict.fromkeys((torch.relu_, Tensor.relu_), _plain("relu", True)),
    F.relu6: _plain("relu6"),
    F.hardtanh: _bounded(False),
    F.hardtanh_: _bounded(True),
    F.leaky_relu: _leaky(False),
    F.leaky_relu_: _leaky(True),
    F.hardswish: _plain("hardswish"),
    F.silu: _plain("silu"),
    F.gelu: _gelu,
}
_SUMS = {torch.add: False, Tensor.add: False, Tensor.__add__: False, Tensor.__radd__: False}
_SUMS |= {Tensor.add_: True, Tensor.__iadd__: True}
_DROPOUTS = F.dropout, F.dropout1d, F.dropout2d, F.dropout3d

# What can be asked of a tensor without reading it.
QUESTIONS = {
    *(
        getattr(Tensor, name)
        for name in ("size", "dim", "numel", "stride", "is_contiguous", "__len__")
    ),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")),
    Tensor.requires_grad.__get__,  # type: ignore[attr-defined]
    Tensor.is_floating_point,
}
# What concerns a tensor's own place in autograd's graph.
GRADIENTS = {torch.autograd.grad, torch.autograd.backward, Tensor.backward, Tensor.register_hook}
GRADIENTS |= {Tensor.retain_grad, Tensor.grad.__get__}  # type: ignore[union-attr]


def activation_in(func: Any, args: Any, kwargs: Any) -> Activated | None:
    """What a call does to its first argument, if that is one of our activations."""
    read = _ACTIVATIONS.get(func)
    return read(*args, **kwargs) if read and args and "out" not in kwargs else None


def sum_in(func: Any, args: Any, kwargs: Any) -> bool | None:
    """None unless the call adds its two arguments, both tensors. Else, whether it is in place."""
    is_plain = len(args) == 2 and not kwargs and all(isinstance(each, Tensor) for each in args)
    return _SUMS.get(func) if is_plain else None


def passes_on(func: Any, args: Any, kwargs: Any) -> bool:
    """Does the call return its first argument itself, as a dropout that drops nothing does?"""
    return func in _DROPOUTS and len(args) == 1 and (not kwargs["training"] or kwargs["p"] == 0)
