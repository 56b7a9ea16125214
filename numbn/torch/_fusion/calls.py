"""What runs at a site. Each function makes the calls as they were written unless it can fuse them.

The functions for the sites in a method's source return the result, and the number of followers
that it has already been through.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F

from .. import _modules
from .._calls import PLAIN_TENSORS
from .._functional import NO_ACTIVATION, Activated
from .._instances import SETTINGS, is_replaced, settings_of
from .._modules import USUAL_FORWARDS, Norm
from .._private import CHILDREN, calls_only_forward, is_direct
from .._recompute import pack
from . import frozen
from .activations import Follower, follow

Run = Callable[..., Tensor]  # takes a norm, an activation, `is_direct`, and the norm's arguments

OWN_FOLLOWERS = Follower("drop"), Follower("act")  # of timm's frozen norm
_BUILTIN = "input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps"
# For a method of a norm's base class, its code and the copy of it that uses the kernels.
inherited: dict[Any, tuple[Any, Any]] = {}


def run_of(norm: Any) -> Run | None:
    """Return a function that does all that calling `norm` does, and an activation as well."""
    if not isinstance(norm, nn.Module) or SETTINGS not in norm.__dict__:
        return None
    if getattr(norm.forward, "__func__", None) is _modules.forward:
        has_activation = isinstance(norm, Norm) and norm._activation
        is_plain = not (has_activation or _modules.is_sharing(norm))
        if is_plain and type(norm).forward in USUAL_FORWARDS and calls_only_forward(norm):
            return _modules.run
    elif (names := frozen.names_in(type(norm).forward)) and "act" not in names:
        return frozen.run if is_replaced(norm, "forward") and calls_only_forward(norm) else None
    return None


def _fused(
    norm: Any, followers: Iterable[Any], owner: Any, x: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Return the activated output and the number of followers taken, or None if nothing was run."""
    if type(x) in PLAIN_TENSORS and (run := run_of(norm)) and is_direct(pack):
        activation, count = follow(followers, owner)
        if count and (run is _modules.run or frozen.suits(norm, x)):
            return run(norm, activation, True, x, *args, **kwargs), count
    return None


def sequential(self: nn.Sequential, input: Any) -> Any:
    """The `forward` of an `nn.Sequential` that holds a converted norm."""
    if is_dynamo_compiling():
        return nn.Sequential.forward(self, input)
    modules, done = self.__dict__[CHILDREN].values(), 0
    for place, module in enumerate(modules, 1):
        if place <= done:
            continue
        is_norm = SETTINGS in getattr(module, "__dict__", ()) and type(module) is not nn.Sequential
        if is_norm and (
            found := _fused(module, itertools.islice(modules, place, None), self, input)
        ):
            input, done = found[0], place + found[1]
        else:
            input = module(input)
        found = None  # or it would keep this output alive
    return input


def call_norm(
    owner: Any, followers: Any, norm: Any, /, *args: Any, **kwargs: Any
) -> tuple[Any, int]:
    """Stand for `norm(*args, **kwargs)`, where `norm` is a submodule of `owner`."""
    if (
        args
        and not is_dynamo_compiling()
        and (found := _fused(norm, followers, owner, *args, **kwargs))
    ):
        return found
    return norm(*args, **kwargs), 0


def call_inside(
    norm: Any, followers: Any, callee: Any, /, *args: Any, **kwargs: Any
) -> tuple[Any, int]:
    """Stand for a call of `F.batch_norm`, or of a base class's `forward`, in a norm's own code."""
    run: Any = None
    if callee is F.batch_norm or callee is torch.batch_norm:
        run = _functional_call
        if callee is torch.batch_norm:
            args, kwargs = _from_builtin(*args, **kwargs), {}
    else:
        if hasattr(callee, "__func__"):
            callee, args = callee.__func__, (callee.__self__, *args)
        if callee in USUAL_FORWARDS and args and args[0] is norm and not isinstance(norm, Norm):
            run, args = _modules.run, args[1:]
    if run is None:
        code, copy = inherited.get(callee, (None, None))
        return (copy if copy and callee.__code__ is code else callee)(*args, **kwargs), 0
    activation, count = NO_ACTIVATION, 0
    is_plain = not is_dynamo_compiling() and args and type(args[0]) in PLAIN_TENSORS
    if is_plain and is_direct(pack) and not _modules.is_sharing(norm):
        activation, count = follow(followers, norm)
    return run(norm, activation, count > 0, *args, **kwargs), count


def finish(activation: Any, found: tuple[Any, int], /, *args: Any, **kwargs: Any) -> Any:
    """Stand for `activation(y, *args, **kwargs)`, where `found` came from one of the two above."""
    return found[0] if found[1] else activation(found[0], *args, **kwargs)


def frozen_forward(self: Any, x: Any) -> Any:
    """The `forward` of a library's frozen norm."""
    if is_dynamo_compiling() or not (is_direct(pack) and frozen.suits(self, x)):
        return type(self).forward(self, x)
    followers = OWN_FOLLOWERS if "act" in frozen.names_in(type(self).forward) else ()
    activation, count = follow(followers if settings_of(self).fuse else (), self)
    y = frozen.run(self, activation, True, x)
    for follower in followers[count:]:
        y = getattr(self, follower.callee)(y)
    return y


def _functional_call(
    norm: nn.Module,
    activation: Activated,
    is_direct: bool,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    tensors = input, weight, bias, running_mean, running_var, None, None
    return _modules.normalize_in(norm, tensors, training, momentum, eps, activation, is_direct)


def _from_builtin(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Put the arguments of `torch.batch_norm` in the order of `F.batch_norm`."""
    x, weight, bias, mean, var, *options = *args, *(kwargs[n] for n in _BUILTIN[len(args) :])
    return x, mean, var, weight, bias, *options[:3]
