"""Reaching the `F.batch_norm` inside a norm's own forward, and leaving the rest of it alone."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ._modules import normalize_in


def _from_functional(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Any, ...]:
    return (input, weight, bias, running_mean, running_var, None, None), training, momentum, eps


def _from_builtin(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> tuple[Any, ...]:
    return _from_functional(input, running_mean, running_var, weight, bias, training, momentum, eps)


class _Redirect(TorchFunctionMode):
    is_numbns = True

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.batch_norm:
            return normalize_in(self.norm, *_from_functional(*args, **kwargs))
        if func is torch.batch_norm:
            return normalize_in(self.norm, *_from_builtin(*args, **kwargs))
        return func(*args, **kwargs)


def can_reach(kind: type) -> bool:
    """Does the class's own code mention a batch norm, or another forward?"""
    methods = [
        method
        for base in kind.__mro__
        if base not in _BatchNorm.__mro__ and not base.__module__.startswith("torch.nn.")
        for method in vars(base).values()
        if isinstance(method, FunctionType)
    ]
    return any({"batch_norm", "forward"} & {*method.__code__.co_names} for method in methods)


def redirected(forward: Callable[..., Any]) -> Callable[..., Any]:
    """TorchScript reads the source that this wraps, and looks its names up in the same globals."""
    redirect = _Redirect

    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with redirect(self):
            return forward(self, *args, **kwargs)

    names = getattr(forward, "__globals__", globals())
    copy = FunctionType(wrapper.__code__, names, closure=wrapper.__closure__)
    return functools.update_wrapper(copy, forward)
