"""What a module is known to compute, and copies of modules and of their tensors."""

import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.parametrize import is_parametrized

from ..._folding.algebra import Array, FoldError
from ..._folding.algebra.tensors import to_tensor
from .. import _private
from .._convert import revert
from .._modules import Norm
from .code import is_library

T = TypeVar("T")

ARRAYS = ("running_mean", "running_var", "weight", "bias")  # in the order of F.batch_norm
# A norm that has been taken out keeps its arrays as neutral ones, and gains a tensor of this name.
MARK = "folded"

POOLS = {
    f"{kind}_pool{n}d": getattr(nn, f"{kind.title().replace('_', '')}Pool{n}d")
    for kind in ("avg", "max", "adaptive_avg", "adaptive_max")
    for n in (1, 2, 3)
}
PAD_MODES = {
    getattr(nn, f"{kind}Pad{n}d"): mode
    for kind, mode in zip(
        ("Constant", "Reflection", "Replication", "Circular"),
        ("constant", "reflect", "replicate", "circular"),
        strict=True,
    )
    for n in (1, 2, 3)
}
# The function that each class computes, whose arguments are the module's attributes.
_FUNCTIONS: dict[type[nn.Module], str] = {
    nn.Conv1d: "conv1d",
    nn.Conv2d: "conv2d",
    nn.Conv3d: "conv3d",
    nn.ConvTranspose1d: "conv_transpose1d",
    nn.ConvTranspose2d: "conv_transpose2d",
    nn.ConvTranspose3d: "conv_transpose3d",
    nn.Linear: "linear",
    _private.BatchNorm: "batch_norm",
    nn.SyncBatchNorm: "batch_norm",
    Norm: "batch_norm",
    nn.Dropout: "dropout",
    nn.Dropout1d: "dropout",
    nn.Dropout2d: "dropout",
    nn.Dropout3d: "dropout",
    nn.Identity: "clone",
    nn.Flatten: "flatten",
    nn.Unflatten: "unflatten",
    nn.Upsample: "interpolate",
    **dict.fromkeys(PAD_MODES, "pad"),
    **{kind: function for function, kind in POOLS.items()},
}


def function_of(module: nn.Module) -> str | None:
    """Name the function that `module` computes. A subclass with its own forward has none."""

    def inherits(kind: type, method: str) -> bool:
        own = getattr(type(module), method, None)
        is_patched = kind is not Norm and not is_library(own)
        return method not in vars(module) and own is getattr(kind, method, None) and not is_patched

    for kind, function in _FUNCTIONS.items():
        if isinstance(module, kind) and all(
            inherits(kind, m) for m in ("forward", "_conv_forward")
        ):
            return function
    return None


def is_compiled(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or _private.wraps_compiled(module)


def pruned(module: nn.Module) -> list[str]:
    """Name the tensors that `torch.nn.utils.prune` computes before each call of `module`."""
    hooks = _private.forward_hooks(module)
    return [_private.pruned_name(hook) for hook in hooks if _is_pruning(hook)]


def hooks_of(module: nn.Module) -> list[Any]:
    """Return the hooks that run around `forward`, global ones too, but not those of pruning."""
    return [hook for hook in _private.forward_hooks(module) if not _is_pruning(hook)]


def _is_pruning(hook: Any) -> bool:
    return isinstance(hook, prune.BasePruningMethod)


def why_sealed(module: nn.Module) -> str:
    """Say why `module` cannot be changed, as a phrase that follows "it". Empty if it can be."""
    if is_compiled(module):
        return "is compiled, so fold before compiling"
    if is_parametrized(module):
        return "is parametrized, so call remove_parametrizations first"
    if hooks_of(module) or _private.has_backward_hooks(module):
        return "has hooks, so fold before adding them"
    if is_norm(module) and pruned(module):
        return "is pruned, so call torch.nn.utils.prune.remove on it first"
    return ""


def geometry_of(settings: Mapping[str, Any], kind: str, axes: int) -> dict[str, Any]:
    """Give a convolution's `settings` as `fold.into_next` takes them. Its kernel has `axes`."""
    padding = settings.get("padding", 0)
    if settings.get("padding_mode", "zeros") != "zeros":
        padding = 0  # it pads with copies of the input, which are shifted like it
    elif kind == "deconv":
        before = np.broadcast_to(padding, axes)
        padding = np.c_[before, before - settings.get("output_padding", 0)]
    return {"padding": padding} | {name: settings.get(name, 1) for name in ("stride", "dilation")}


def is_norm(module: nn.Module) -> bool:
    """Tell batch norms, with the frozen ones that libraries write for themselves."""
    if isinstance(module, _private.BatchNorm):
        return True
    is_other = isinstance(module, _private.InstanceNorm) or is_folded(module)
    return "running_var" in vars(module)[_private.BUFFERS] and not is_other


def is_folded(module: nn.Module) -> bool:
    """Tell a module that stands where a norm has been taken out."""
    return any(MARK in vars(module)[kind] for kind in (_private.BUFFERS, _private.PARAMETERS))


def key(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def tensors_of(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the parameters and buffers, a tied one under each of its names."""
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def tensor_like(
    array: Array, old: torch.Tensor | None, device: torch.device, *, trained: bool | None
) -> torch.Tensor:
    """Return `array` in the memory order of `old`, as a parameter unless `trained` is None."""
    tensor = to_tensor(array).to(device)
    if old is not None and old.shape == tensor.shape:
        tensor = torch.empty_like(old, dtype=tensor.dtype).copy_(tensor)
    return tensor if trained is None else nn.Parameter(tensor, trained)


def same_random_numbers(model: nn.Module) -> Any:
    """Return a context that puts the random number generators back as it found them."""
    return torch.random.fork_rng({t.device for _, t in tensors_of(model) if t.is_cuda})


def check_loaded(model: nn.Module) -> None:
    if isinstance(model, torch.export.ExportedProgram):
        raise FoldError("an exported program calls operators, not modules: fold before exporting")
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if is_compiled(model):
        raise FoldError(f"the model {why_sealed(model)}")
    for name, tensor in tensors_of(model):
        if nn.parameter.is_lazy(tensor):
            raise FoldError(f"{name!r} is lazy and has no values yet: run the model once")
        if tensor.is_meta:
            raise FoldError(f"{name!r} is on the meta device: move the model to a real one")


def check_fits(model: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"the example inputs do not fit the model's forward: {error}") from None


def without_numbn(model: nn.Module) -> nn.Module:
    """Return `model` as it was before `convert`: a copy, whose tensors share the model's memory."""
    shared = {
        id(t): nn.Parameter(t.detach(), t.requires_grad) if type(t) is nn.Parameter else t
        for _, t in tensors_of(model)
        if not t.is_inference()
    }
    return reverted(copied(model, shared))


def reverted(model: nn.Module) -> nn.Module:
    """Undo `convert` in place, but leave each module in its mode."""
    modes = [(module, module.training) for module in model.modules()]
    with warnings.catch_warnings(action="ignore"):  # a norm with an activation stays numbn's
        revert(model)
    for module, mode in modes:
        module.training = mode
    return model


def release_from_numbn(model: nn.Module) -> None:
    """Undo `convert` once no norm is left, so that a pickle of the model opens without numbn."""
    if not any(map(is_norm, model.modules())):
        reverted(model)


def copied(original: T, shared: dict[int, Any] | None = None) -> T:
    """Return a deep copy of a model or of its inputs, even if they are part of a computation."""
    memo = dict(shared or {})
    held: list[Any] = [original]
    for module in original.modules() if isinstance(original, nn.Module) else ():
        held.append(vars(module))  # pruning, for one, keeps a computed weight there
        group = vars(module).get("process_group")
        memo[id(group)] = group
    for item in _private.tree_leaves(held):
        if isinstance(item, torch.Tensor) and not item.is_leaf:
            memo[id(item)] = item.detach().clone()
    try:
        return copy.deepcopy(original, memo)
    except Exception as error:  # a __deepcopy__ or __reduce__ may raise anything
        raise FoldError(f"numbn works on a copy, but copy.deepcopy fails: {error}") from error
