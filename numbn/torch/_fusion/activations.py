"""Which of numbn's activations a module or a function computes, if any."""

import ast
import functools
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._engine import checks
from .._functional import NO_ACTIVATION, Activated
from .._private import CHILDREN, calls_only_forward
from .._source import codes_in, syntax_tree

_RELU, _RELU6, _HARDSWISH, _SILU, _GELU = map(
    checks.activation, ("relu", "relu6", "hardswish", "silu", "gelu")
)


def _leaky(negative_slope: Any = 0.01, inplace: bool = False) -> Activated | None:
    is_number = isinstance(negative_slope, int | float) and abs(negative_slope) < torch.inf
    return ("leaky_relu", float(negative_slope)) if is_number else None


def _bounded(min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Activated | None:
    return _RELU6 if (min_val, max_val) == (0, 6) else None


def _gelu(*, approximate: str = "none") -> Activated | None:
    return _GELU if approximate == "none" else None


def relu(y: Tensor) -> Tensor:
    return y.relu()


def relu_(y: Tensor) -> Tensor:
    return y.relu_()


METHODS = {"relu": relu, "relu_": relu_}

# Each of these takes the function's arguments after the first.
_FUNCTIONS: dict[Any, Any] = {
    **dict.fromkeys((torch.relu, torch.relu_, relu, relu_), lambda: _RELU),
    F.relu: lambda inplace=False: _RELU,
    F.relu6: lambda inplace=False: _RELU6,
    F.hardswish: lambda inplace=False: _HARDSWISH,
    F.silu: lambda inplace=False: _SILU,
    F.gelu: _gelu,
    **dict.fromkeys((F.hardtanh, F.hardtanh_), _bounded),
    **dict.fromkeys((F.leaky_relu, F.leaky_relu_), _leaky),
}
# Each of these takes the module. NO_ACTIVATION is for one that returns its input itself.
_FORWARDS: dict[Any, Callable[[Any], Activated | None]] = {
    nn.ReLU.forward: lambda _: _RELU,
    nn.Hardswish.forward: lambda _: _HARDSWISH,
    nn.SiLU.forward: lambda _: _SILU,
    nn.GELU.forward: lambda module: _gelu(approximate=module.approximate),
    nn.Hardtanh.forward: lambda module: _bounded(module.min_val, module.max_val),
    nn.LeakyReLU.forward: lambda module: _leaky(module.negative_slope),
    nn.Identity.forward: lambda _: NO_ACTIVATION,
    nn.Dropout.forward: lambda module: None if module.training and module.p else NO_ACTIVATION,
}


class Global(NamedTuple):
    """A dotted name in a method, such as `F.relu`. It is looked up anew at each call."""

    names: dict[str, Any]  # the method's globals
    path: tuple[str, ...]

    def value(self) -> Any:
        found = self.names.get(self.path[0])
        for name in self.path[1:]:
            found = found.__dict__.get(name) if isinstance(found, ModuleType) else None
        return found


class Follower(NamedTuple):
    """A call in a method's source that takes one tensor, and otherwise only constants."""

    callee: Any  # the name of an attribute of `self`, a `Global`, or one of METHODS
    args: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()


def member(owner: nn.Module, name: str) -> Any:
    """Return an attribute that is stored on `owner`. A property is not run, and gives None."""
    stored = owner.__dict__
    if hasattr(type(owner), name):
        return None
    return stored[name] if name in stored else stored[CHILDREN].get(name)


def activation_of(follower: Any, owner: Any, *, is_called: bool = True) -> Activated | None:
    """Return what a module or a `Follower` of `owner` computes, or None if that is not known.

    Args:
        is_called: Whether a module counts as unknown if a hook would see its call.
    """
    if type(follower) is Follower:
        follower, args, keywords = follower
        if type(follower) is str:
            follower = member(owner, follower)
        elif type(follower) is Global:
            follower = follower.value()
        if not isinstance(follower, nn.Module):
            try:
                return _FUNCTIONS[follower](*args, **dict(keywords))
            except (KeyError, TypeError):  # another function, or arguments that it will refuse
                return None
        if args or keywords:
            return None
    if not isinstance(follower, nn.Module) or "forward" in follower.__dict__:
        return None
    if is_called and not calls_only_forward(follower):
        return None
    forward = getattr(type(follower), "forward", None)
    if read := _FORWARDS.get(forward):
        return read(follower)
    inner = _only_follower(forward, forward.__code__) if type(forward) is FunctionType else None
    return inner and activation_of(inner, follower, is_called=is_called)


def follow(followers: Iterable[Any], owner: Any) -> tuple[Activated, int]:
    """Return the activation that `followers` begin with, and how many of them it covers."""
    for count, follower in enumerate(followers, 1):
        if (found := activation_of(follower, owner)) is not NO_ACTIVATION:
            return (found, count) if found else (NO_ACTIVATION, 0)
    return NO_ACTIVATION, 0


@functools.lru_cache(maxsize=1024)
def _only_follower(forward: FunctionType, code: CodeType) -> Follower | None:
    """Read a `forward` that only returns one call on its input, as libraries' activations do."""
    tree = syntax_tree(forward) if code.co_argcount == 2 and len(code.co_names) <= 3 else None
    if isinstance(tree, ast.FunctionDef):
        match tree.body[bool(ast.get_docstring(tree)) :]:
            case [ast.Return(call)] if found := follower_in(call, forward):
                return found[0] if ast.unparse(found[1]) == code.co_varnames[1] else None
    return None


def follower_in(call: ast.expr | None, method: FunctionType) -> tuple[Follower, ast.expr] | None:
    """If `call` may be an activation, return it as a follower, with the expression it reads."""
    match call:
        case ast.Call(ast.Attribute(value, name), [], []) if name in METHODS:
            return Follower(METHODS[name]), value
        case ast.Call(callee, [value, *args], keywords) if not isinstance(value, ast.Starred):
            try:
                constants = tuple(map(ast.literal_eval, args))
                named = tuple((each.arg or "", ast.literal_eval(each.value)) for each in keywords)
            except (ValueError, TypeError):
                return None
            if name := attribute_of_self(callee, method):
                return Follower(name, constants, named), value
            if any(resolved(callee, method) is known for known in _FUNCTIONS):
                return Follower(_global(callee, method), constants, named), value
    return None


def attribute_of_self(node: ast.expr, method: FunctionType) -> str:
    """Return `name` if `node` is `self.name`, and otherwise an empty string."""
    match node:
        case ast.Attribute(ast.Name(owner), name) if (owner,) == method.__code__.co_varnames[:1]:
            return "" if name.startswith("__") else name
    return ""


def resolved(node: ast.expr, method: FunctionType) -> Any:
    """Return what a global name such as `torch.nn.functional.relu` means in `method`, or None."""
    return found.value() if (found := _global(node, method)) else None


def _global(node: ast.expr, method: FunctionType) -> Global | None:
    match node:
        case ast.Name(name):
            codes = codes_in(method.__code__)
            is_local = any(name in (*c.co_varnames, *c.co_cellvars, *c.co_freevars) for c in codes)
            return None if is_local else Global(method.__globals__, (name,))
        case ast.Attribute(base, name) if found := _global(base, method):
            return Global(found.names, (*found.path, name))
    return None
