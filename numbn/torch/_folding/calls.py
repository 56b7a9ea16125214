"""A node of a graph as a function with named arguments, be it a module, function or method."""

import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx, nn
from torch.nn import functional

from ..._folding.algebra import FoldError
from ..._folding.rules import Role
from .code import choice
from .modules import PAD_MODES, POOLS, function_of

_CONV: tuple[str, ...] = ("weight", "bias", "stride", "padding", "dilation", "groups")
_DECONV = ("weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
CONVOLUTIONS = {f"conv{n}d": _CONV for n in (1, 2, 3)}
CONVOLUTIONS |= {f"conv_transpose{n}d": _DECONV for n in (1, 2, 3)}
RESHAPES_AS = ("reshape_as", "view_as")  # of their second argument, they read the shape alone
RESHAPES = ("flatten", "unflatten", "reshape", "view", "squeeze", "unsqueeze", *RESHAPES_AS)
LAYERS = (*CONVOLUTIONS, "linear")
ARITHMETIC = ("add", "sub", "mul", "div")
SUMS = {"add": 1, "add_": 1, "sub": -1, "sub_": -1}  # with the sign of the second term
REDUCTIONS = ("mean", "sum", "amax")
_POOL = ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override")

# The arguments after the first, which is called "input" here.
_SIGNATURES: dict[str, tuple[str, ...]] = {
    **CONVOLUTIONS,
    **dict.fromkeys((*ARITHMETIC, *SUMS), ("other",)),
    **dict.fromkeys(REDUCTIONS, ("dim", "keepdim")),
    **{name: _POOL if name.startswith("avg") else () for name in POOLS},
    **{name: ("output_size",) for name in POOLS if name.startswith("adaptive")},
    **dict.fromkeys((*RESHAPES, "clone", "contiguous", "permute", "interpolate"), ()),
    **dict.fromkeys(("squeeze", "unsqueeze"), ("dim",)),
    "flatten": ("start_dim", "end_dim"),
    "unflatten": ("dim", "unflattened_size"),
    "linear": ("weight", "bias"),
    "batch_norm": ("running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"),
    "dropout": ("p", "training"),
    "cat": ("dim",),
    "pad": ("pad", "mode", "value"),
    "transpose": ("dim0", "dim1"),
}
# What frozen norms do to their arrays. None draws a random number or changes an argument.
_PURE = {*ARITHMETIC, *RESHAPES, "sqrt", "rsqrt", "pow", "neg", "getitem", "t", "to", "float"}
_FUNCTIONS = {
    getattr(owner, name): name
    for owner in (operator, torch, functional)
    for name in (*_SIGNATURES, *_PURE)
    if callable(getattr(owner, name, None))
    and (owner, name) not in ((torch, "batch_norm"), (torch, "dropout"))  # other signatures
} | {operator.truediv: "div", operator.iadd: "add_", operator.isub: "sub_", torch.concat: "cat"}
_FUNCTIONS |= {getattr(functional, f"dropout{n}d"): "dropout" for n in (1, 2, 3)}


class NodeCall(NamedTuple):
    function: str
    arguments: dict[str, Any]  # a tensor is a node, or the module's own
    module: nn.Module | None = None


def call_of(node: fx.Node, model: nn.Module) -> NodeCall | None:
    """Return what `node` computes, if it is one of the functions that a fold can involve."""
    module = model.get_submodule(str(node.target)) if node.op == "call_module" else None
    function = _name(node) if module is None else function_of(module)
    if function not in _SIGNATURES or "out" in node.kwargs:
        return None
    names = _SIGNATURES[function]
    arguments: dict[str, Any]
    if module is None:
        arguments = dict(zip(("input", *names), node.args, strict=False))
    else:
        arguments = {name: getattr(module, name, None) for name in (*names, "padding_mode")}
        arguments |= zip(("input", "output_size"), node.args, strict=False)
        for kind, mode in PAD_MODES.items():
            if isinstance(module, kind):
                arguments |= {"pad": tuple(module.padding), "mode": mode}
    arguments |= {"input" if key == "tensors" else key: v for key, v in node.kwargs.items()}
    return NodeCall(function, arguments, module) if "input" in arguments else None


def is_layer(node: fx.Node) -> bool:
    return _name(node) in LAYERS


def is_pure(node: fx.Node) -> bool:
    return _name(node) in _PURE and "out" not in node.kwargs


def reads_shapes_only(node: fx.Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad")
    return node.op == "call_method" and node.target in ("size", "dim", "numel", "is_floating_point")


def changes_nothing(node: fx.Node, role: Role | None) -> bool:
    """Tell whether a node is known to leave every tensor as it is."""
    if _name(node) in ("add_", "sub_"):
        return False
    is_lookup = node.op == "get_attr" or node.target in (choice, getattr)
    is_counting = node.target in (operator.mod, operator.floordiv) or reads_shapes_only(node)
    return role is not None or is_lookup or is_counting or is_pure(node)


def names_in(arguments: Any) -> list[str]:
    names: list[str] = []
    fx.map_arg(arguments, lambda node: names.append(node.name))
    return names


def fixed(settings: Any) -> list[int]:
    if names_in(settings):
        raise FoldError("its settings are not constant")
    return [int(number) for number in np.ravel(settings)]


def _name(node: fx.Node) -> str | None:
    if node.op == "call_method":
        return {"__iadd__": "add_", "__isub__": "sub_"}.get(str(node.target), str(node.target))
    is_function = node.op == "call_function" and isinstance(node.target, Hashable)
    return _FUNCTIONS.get(node.target) if is_function else None
