"""Every private name of PyTorch that numbn uses. A new release of PyTorch is checked against this.

The functions that the usual call needs are bound directly, since a wrapper would cost a call each.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch.autograd import forward_ad
from torch.nn.modules import _functions
from torch.nn.modules import module as _registry
from torch.nn.modules.batchnorm import _BatchNorm, _LazyNormBase
from torch.utils import _pytree
from torch.utils._device import DeviceContext

# Modules

BatchNorm = _BatchNorm
LazyNorm = _LazyNormBase

# Keys of `vars(module)`. Reading a tensor or a child from these avoids `Module.__getattr__`.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
# The method by which `nn.DataParallel` makes a shallow copy of a module.
REPLICATE = "_replicate_for_data_parallel"

_USUAL_CALL = nn.Module.__call__
_GLOBAL_HOOKS = (
    _registry._global_forward_pre_hooks,
    _registry._global_forward_hooks,
    _registry._global_backward_pre_hooks,
    _registry._global_backward_hooks,
)


def calls_only_forward(module: nn.Module) -> bool:
    """Return whether calling `module` runs its `forward` and nothing else."""
    return type(module).__call__ is _USUAL_CALL and not (
        any(_GLOBAL_HOOKS)
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
    )


def is_compiled(module: nn.Module) -> bool:
    """Return whether `module` came from `torch.compile`, or its `compile` method was called."""
    return wraps_compiled(module) or bool(module._compiled_call_impl)


def synchronize_by_pytorch(*arguments: Any) -> Tensor:
    """Run the autograd function behind `nn.SyncBatchNorm`."""
    return _functions.SyncBatchNorm.apply(*arguments)


# Tensors and autograd

version_of: Callable[[Tensor], int] = attrgetter("_version")
has_storage = torch._C._has_storage
is_legacy_batched = _functorch.is_legacy_batchedtensor
is_zero_tensor = torch._is_zerotensor  # is it only marked as all zeros, with no memory?
unwrap_if_dead = _functorch.unwrap_if_dead
will_execute = torch._C._will_engine_execute_node
is_profiling = torch._C._autograd._profiler_enabled
saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def shown_as(name: str) -> Callable[[Any], Any]:
    """Name an autograd function for the profiler and for `grad_fn`."""

    def rename(cls: Any) -> Any:
        cls.__name__, cls._backward_cls.__name__ = f"numbn::{name}", f"numbn::{name}Backward"
        return cls

    return rename


# What PyTorch is doing around a call

is_transforming = torch._C._are_functorch_transforms_active
dispatch_mode_count = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_tracing = torch._C._is_tracing


def is_eager() -> bool:
    """Return whether only ordinary autograd stands between the caller and the tensors' memory."""
    return not (is_transforming() or dispatch_mode_count() or forward_ad._current_level >= 0)


def is_direct(own_pack_hook: object) -> bool:
    """Return whether nothing at all follows the calls made now, apart from ordinary autograd."""
    if is_transforming() or dispatch_mode_count() or forward_ad._current_level >= 0:
        return False
    # Checkpointing must see the same steps in both of its runs, whatever else changes between them.
    if (hooks := saved_tensor_hooks(False)) and hooks[0] is not own_pack_hook:
        return False
    return not ((_is_tracing() or _has_function_mode()) and is_watched())


def is_watched() -> bool:
    """Return whether a tracer or a function mode follows along, and expects PyTorch's functions."""
    if _is_tracing():
        return True
    if not _has_function_mode():
        return False
    modes = torch.overrides._get_current_function_mode_stack()
    # Checkpointing runs a forward pass again, perhaps without the mode, and needs the same steps.
    return not all(isinstance(mode, DeviceContext) for mode in modes) and not saved_tensor_hooks(
        False
    )


def is_being_recorded() -> bool:
    """Return whether a graph is being made that will run without numbn, or the tensors are fake."""
    keys = torch._C._TorchDispatchModeKey
    modes = map(torch._C._get_dispatch_mode, (keys.PROXY, keys.FUNCTIONAL, keys.FAKE))
    if any(mode is not None for mode in modes) or torch.compiler.is_exporting():
        return True
    return _functorch.TransformType.Functionalize in _transforms()


def has_nested_tangents() -> bool:
    """PyTorch drops the outer tangents inside an autograd function's forward-mode rule."""
    return _transforms().count(_functorch.TransformType.Jvp) > 1


def _transforms() -> list[Any]:
    return [each.key() for each in _functorch.get_interpreter_stack() or ()]


# Folding

InstanceNorm = nn.modules.instancenorm._InstanceNorm
ConvNd = nn.modules.conv._ConvNd
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
pruned_name: Callable[[Any], str] = attrgetter("_tensor_name")


def forward_hooks(module: nn.Module) -> list[Any]:
    """Return the hooks that run before and after `module.forward`, the global ones among them."""
    groups = *_GLOBAL_HOOKS[:2], module._forward_pre_hooks, module._forward_hooks
    return [hook for group in groups for hook in group.values()]


def registered_names(module: nn.Module) -> set[str]:
    return {*module._modules, *module._parameters, *module._buffers}


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def wraps_compiled(module: nn.Module) -> bool:
    """Tell what `torch.compile(module)` returns."""
    return "_orig_mod" in module._modules
