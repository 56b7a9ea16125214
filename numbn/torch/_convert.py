"""Giving the norms of an existing model numbn's classes, and giving them back."""

import functools
import warnings
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _LazyNormBase
from torch.nn.utils import parametrize

from . import _fusion, _redirect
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
STOCK = {ours: theirs for theirs, ours in _OURS.items() if theirs is not ours}
_USUAL_FORWARDS = (_BatchNorm.forward, nn.SyncBatchNorm.forward, Norm.forward)
_BEFORE = "_class_before_numbn"  # where the new class does not tell


def convert(
    model: _Model, *, fuse: bool = False, sync: bool = False, process_group: Any = None
) -> _Model:
    """Put every batch norm of `model` on numbn's kernels, in place, and return it.

    Each norm stays the same object and only changes class, so parameters, hooks, modes and an
    optimizer that holds them are all as they were. A norm with a `forward` of its own keeps it,
    and only the `F.batch_norm` inside goes to numbn. A lazy norm changes at its first call, which
    still runs PyTorch's forward. `report` says what became of each norm, and `revert` undoes it.

    Args:
        model: Any module, or a norm itself.
        fuse: Whether each norm also takes in the activation, or the sum and activation, that
            follows it. To find those, every `forward` is run on stand-ins for its module and its
            tensors. The model computes what it did before, whatever changes later.
        sync: Whether the norms become `SyncBatchNorm`. One that is synchronized stays so.
        process_group: The processes to synchronize with; by default, all.

    A fused norm returns a placeholder, which hands the fused result to the predicted reader and
    turns into the ordinary output for any other. So a flag that changes the path costs only time.

    - A norm returns its ordinary output where a hook would see it, where the activation has been
      swapped, and where it is called apart from the module that holds its activation. Call that
      module, not its `forward`.
    - Nothing is fused under `torch.func`, `torch.compile`, non-reentrant checkpointing, other
      saved-tensor hooks or inference mode, or in a synchronized norm in training. The norms still
      run on numbn's kernels there.
    - Left unfused are a reshape between the norm and its activation, a sum of three terms, and
      `other += norm(x)`.
    - A `forward` that changes globals or its closure does so during `convert` too.
    - Three programs get an error where `torch.nn` has none. One takes a path that was not
      predicted, and on it changes a norm's input or residual in place before it reads the norm's
      output. One sends the output, on such a path, into `torch.compile(fullgraph=True)`. One
      changes a fused norm's bias alone between forward and backward.
    """
    check_model(model)
    if process_group is not None and not sync:
        raise ValueError("process_group has no effect without sync=True")

    for name, module in model.named_modules():
        if not isinstance(module, _BatchNorm):
            continue
        if reason := why_not_convertible(module):
            if sync and not isinstance(module, nn.SyncBatchNorm):
                warnings.warn(f"{name or 'the model'} is not synchronized: {reason}", stacklevel=2)
            continue
        theirs = class_of(module)
        ours = next(ours for base, ours in _OURS.items() if issubclass(theirs, base))
        is_shared = sync or getattr(theirs, "_is_synchronized", False)
        before, new = _class_before(module), _combined(theirs, SyncBatchNorm if is_shared else ours)
        _set_class(module, new)
        if _class_before(module) is not before:
            vars(module)[_BEFORE] = before
        if sync:
            module.process_group = process_group
    if fuse:
        _fusion.find_sites(model, is_converted)
    return model


def revert(model: _Model) -> _Model:
    """Give every norm of `model` the class that it had before `convert`, in place, and return it.

    Nothing stays fused. A layer that was built as numbn's gets PyTorch's class, unless it has an
    `activation`: that one stays, with a warning.
    """
    check_model(model)
    for name, module in model.named_modules():
        if not is_converted(module):
            continue
        vars(module).pop(_fusion.SITES, None)
        if isinstance(module, Norm) and module.activation:
            message = f"{name or 'the model'} has an activation, which PyTorch's layers have not"
            warnings.warn(message, stacklevel=2)
        else:
            _set_class(module, _class_before(module))
            vars(module).pop(_BEFORE, None)
    return model


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def is_converted(module: nn.Module) -> bool:
    return hasattr(class_of(module), "_is_synchronized")


def why_not_convertible(norm: nn.Module) -> str:
    theirs = class_of(norm)
    if "forward" in vars(norm):
        return "its forward has been replaced on the instance"
    if theirs.forward in _USUAL_FORWARDS or is_converted(norm):
        return ""
    if issubclass(theirs, nn.SyncBatchNorm):
        return "it has its own forward around PyTorch's synchronization"
    return "" if _redirect.can_reach(theirs) else "its own forward calls no batch norm"


def class_of(norm: nn.Module) -> Any:
    """A lazy norm takes its final class at the first call. A parametrized one has one on top."""
    if isinstance(norm, _LazyNormBase) and norm.cls_to_become:
        return norm.cls_to_become
    return parametrize.type_before_parametrizations(norm)


def _set_class(norm: nn.Module, kind: type) -> None:
    if isinstance(norm, _LazyNormBase) and norm.cls_to_become:
        norm.cls_to_become = kind
    elif parametrize.is_parametrized(norm):
        norm.__class__ = type(type(norm).__name__, (kind,), dict(vars(type(norm))))
    else:
        norm.__class__ = kind


def _class_before(norm: nn.Module) -> type:
    kind = class_of(norm)
    return vars(norm).get(_BEFORE) or vars(kind).get("_converted_from") or STOCK.get(kind, kind)


@functools.cache
def _combined(theirs: Any, ours: Any) -> type:
    """`ours`, or for a user's subclass, a class that keeps what that one adds."""
    is_as_shared = getattr(theirs, "_is_synchronized", None) == ours._is_synchronized
    if issubclass(theirs, ours) or (is_as_shared and not issubclass(theirs, Norm)):
        return theirs
    if theirs in _OURS or theirs in _OURS.values():
        return ours
    theirs = vars(theirs).get("_converted_from", theirs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (theirs, ours), self.__getstate__()

    members = {"__init__": theirs.__init__, "__reduce_ex__": reduce, "_converted_from": theirs}
    if theirs.forward in _USUAL_FORWARDS:
        members["__constants__"] = [*dict.fromkeys([*theirs.__constants__, *ours.__constants__])]
        return type(theirs.__name__, (ours, theirs), members)
    members["_is_synchronized"] = ours._is_synchronized
    if not issubclass(theirs, Norm):
        members["forward"] = _redirect.redirected(theirs.forward)
    return type(theirs.__name__, (theirs,), members)


def _blank(theirs: type, ours: type) -> object:
    """What unpickling starts from, since a class made by `_combined` cannot be found by name.

    Stored pickles name this function, so it must stay here.
    """
    return object.__new__(_combined(theirs, ours))
