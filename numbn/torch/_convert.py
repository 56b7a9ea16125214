"""Giving the norms of an existing model numbn's `forward`."""

import functools
import warnings
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _LazyNormBase

from ._modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, Norm, SyncBatchNorm

_Model = TypeVar("_Model", bound=nn.Module)

_OURS: dict[type, type] = {  # the first that a norm is an instance of decides
    nn.SyncBatchNorm: SyncBatchNorm,
    SyncBatchNorm: SyncBatchNorm,
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
    _BatchNorm: Norm,
}
_USUAL_FORWARDS = (_BatchNorm.forward, nn.SyncBatchNorm.forward, Norm.forward)


def convert(model: _Model, *, sync: bool = False, process_group: Any = None) -> _Model:
    """Put every batch norm of `model` on numbn's kernels, in place, and return it.

    Each norm stays the same object and only changes class, so parameters, hooks, modes and an
    optimizer that holds them are all as they were. A norm with a `forward` of its own is left.

    Args:
        model: Any module, or a norm itself.
        sync: Whether the norms become `SyncBatchNorm`. One that is synchronized stays so.
        process_group: The processes to synchronize with; by default, all.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if process_group is not None and not sync:
        raise ValueError("process_group has no effect without sync=True")

    for name, module in model.named_modules():
        if not isinstance(module, _BatchNorm):
            continue
        # A lazy norm takes its final class at the first call.
        is_lazy = isinstance(module, _LazyNormBase) and module.cls_to_become
        attribute = "cls_to_become" if is_lazy else "__class__"
        theirs = getattr(module, attribute)
        if theirs.forward not in _USUAL_FORWARDS or "forward" in vars(module):
            if sync:
                message = f"{name or 'the model'} has its own forward, and is not synchronized"
                warnings.warn(message, stacklevel=2)
            continue
        ours = next(ours for base, ours in _OURS.items() if issubclass(theirs, base))
        setattr(module, attribute, _combined(theirs, SyncBatchNorm if sync else ours))
        if sync:
            module.process_group = process_group
    return model


@functools.cache
def _combined(theirs: type, ours: type) -> type:
    """`ours`, or for a user's subclass, a class that keeps what that one adds."""
    if issubclass(theirs, ours):
        return theirs
    if theirs in _OURS or theirs in _OURS.values():
        return ours
    theirs = vars(theirs).get("_converted_from", theirs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (theirs, ours), self.__getstate__()

    return type(
        theirs.__name__, (ours, theirs), {"__reduce_ex__": reduce, "_converted_from": theirs}
    )


def _blank(theirs: type, ours: type) -> object:
    """What unpickling starts from, since a class made by `_combined` cannot be found by name.

    Stored pickles name this function, so it must stay here.
    """
    return object.__new__(_combined(theirs, ours))
