"""Putting the norms of an existing model on numbn's kernels, and taking them off again."""

import functools
import inspect
import warnings
from collections.abc import Iterator
from types import FunctionType
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from . import _instances, _modules
from ._fusion import activations, calls, frozen, source
from ._instances import SETTINGS, VERSION, Settings, is_replaced, settings_of, standing_for
from ._modules import IS_SYNCHRONIZED, USUAL_FORWARDS, Norm, SyncBatchNorm
from ._private import CHILDREN, BatchNorm, LazyNorm

_Model = TypeVar("_Model", bound=nn.Module)

_STOCK: dict[type, type] = {
    _modules.BatchNorm1d: nn.BatchNorm1d,
    _modules.BatchNorm2d: nn.BatchNorm2d,
    _modules.BatchNorm3d: nn.BatchNorm3d,
    SyncBatchNorm: nn.SyncBatchNorm,
    Norm: BatchNorm,
}
_CLASS_BEFORE = "_class_before_numbn"  # of a norm that `sync=True` has given another
_BEFORE_FREEZING = "_numbn_before_freezing"  # the mode last asked for, and the parameters' flags
OLD_SITES = "_numbn_sites"  # of a norm that numbn 0.1 fused and pickled
# With its own way to copy itself, a module might copy methods that are bound to the original. With
# its own way to find attributes, it might call other submodules than a site checks.
_NOT_OVERRIDDEN = "__reduce__", "__reduce_ex__", "__copy__", "__deepcopy__", "__getattr__"


def convert(
    model: _Model, *, fuse: bool = False, sync: bool = False, process_group: Any = None
) -> _Model:
    """Put every batch norm of `model` on numbn's kernels, in place, and return it.

    Each norm stays the same object of the same class, and only gets a `forward` of its own, which
    also takes `residual=` and `mask=`. So parameters, hooks, modes, optimizers and tools that look
    for norms by class all work as before. Copies and pickles stay converted. None of the model's
    code is run. `report` says what became of each norm, and `revert` undoes it all. A converted
    module refers to itself, so after `del` it is freed by the garbage collector and not at once.

    A subclass with its own `forward` keeps it, and the `F.batch_norm` or `super().forward` inside
    goes to numbn. The `FrozenBatchNorm2d` of torchvision, timm and transformers is taken too.

    Args:
        model: Any module, or a norm itself.
        fuse: Whether each norm also takes in the activation that directly follows it.
        sync: Whether the norms become `SyncBatchNorm`. One that is synchronized stays so.
        process_group: The processes to synchronize with; by default, all.

    A norm is fused where the calling code shows that nothing else can see its output:

    - In an `nn.Sequential`, or a subclass that keeps its `forward`.
    - In a norm that holds its own activation, as timm's do.
    - In a module's method, as `self.act(self.bn(x))`, `F.relu(self.bn(x))`, or `x = self.bn(x)`
      and then `x = self.act(x)`. The method's source must be at hand, and it must not be wrapped
      by a decorator. A sum is fused only where it is passed as `residual=`.

    An `nn.Identity` or an idle `nn.Dropout` may stand between the two. Each call checks the modules
    again, and calls them one by one if either has a hook or has been swapped. So it does under
    `torch.func`, `torch.compile`, tracing, modes and saved-tensor hooks other than `recompute`'s,
    which include non-reentrant checkpointing, and while a norm synchronizes.

    A fused ReLU does not save its output. If that is overwritten through `.data` or NumPy, the
    gradient is still the ReLU's true one, where PyTorch would use the new values.
    """
    check_model(model)
    if process_group is not None and not sync:
        raise ValueError("process_group has no effect without sync=True")

    for name, module in model.named_modules():
        if not (isinstance(module, BatchNorm) or is_library_frozen(module)):
            continue
        if reason := why_not_convertible(module):
            if sync and not isinstance(module, nn.SyncBatchNorm):
                warnings.warn(f"{name or 'the model'} is not synchronized: {reason}", stacklevel=2)
            continue
        if sync and isinstance(module, BatchNorm):
            _synchronize(module, process_group)
        before = settings_of(module)
        _install(module, before._replace(fuse=fuse or before.fuse))
        if fuse:
            vars(module).pop(OLD_SITES, None)

    for module in model.modules() if fuse else ():
        kind = parametrize.type_before_parametrizations(module)
        is_usual = all(getattr(kind, n, 0) is getattr(nn.Module, n, 0) for n in _NOT_OVERRIDDEN)
        if is_usual and not isinstance(module, BatchNorm) and (norms := _fusable(module)):
            _install(module, Settings(fuse=True, norms=norms))
    return model


def freeze(model: _Model, *, parameters: bool = True) -> _Model:
    """Convert every batch norm of `model` and freeze it, in place, and return the model.

    A frozen norm uses its running statistics and leaves them alone, whatever `model.train()` says.
    If its weight and bias need no gradient, it does not hold its input for the backward pass,
    unless it is fused with a curved activation. `report` shows it, and `revert` undoes it.

    Args:
        model: Any module, or a norm itself.
        parameters: Whether the norms' weights and biases stop needing gradients too.

    >>> model = freeze(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))).train()
    >>> model[0].training, model[1].training, model[1].weight.requires_grad
    (True, False, False)
    """
    check_model(model)
    norms = {name: each for name, each in model.named_modules() if isinstance(each, BatchNorm)}
    for name, norm in norms.items():
        if norm.running_var is None or nn.parameter.is_lazy(norm.running_var):
            raise ValueError(f"{name or 'the model'} has no running statistics to be frozen at")
    convert(model)
    for norm in norms.values():
        mode, flags = vars(norm).get(_BEFORE_FREEZING, (norm.training, ()))
        if parameters:
            learning = [each for each in _own_parameters(norm) if each[1].requires_grad]
            flags = *flags, *(name for name, _ in learning)
            for _, parameter in learning:
                parameter.requires_grad_(False).grad = None  # or an optimizer would still apply it
        vars(norm)[_BEFORE_FREEZING], norm.training = (mode, flags), False
        _install(norm, settings_of(norm)._replace(is_frozen=True))
    return model


def revert(model: _Model) -> _Model:
    """Undo `convert` and `freeze` for every module of `model`, in place, and return it.

    A layer that was built as numbn's gets PyTorch's class, unless it has an option that PyTorch's
    lacks, such as `activation`: that one stays, with a warning.
    """
    check_model(model)
    for name, module in model.named_modules():
        _instances.restore(module)
        if _BEFORE_FREEZING in vars(module):
            module.training, flags = vars(module).pop(_BEFORE_FREEZING)
            for key, parameter in _own_parameters(module):
                parameter.requires_grad_(parameter.requires_grad or key in flags)
        for key in (
            (SETTINGS, OLD_SITES, IS_SYNCHRONIZED) if isinstance(module, BatchNorm) else (SETTINGS,)
        ):
            vars(module).pop(key, None)
        if isinstance(module, Norm) and (module.activation or module._has_options):
            what = "an activation" if module.activation else "renorm, ghost or allow_single"
            message = f"{name or 'the model'} has {what}, which PyTorch's layers have not"
            warnings.warn(message, stacklevel=2)
        elif issubclass(kind := _class_of(module), Norm):
            before = vars(module).pop(_CLASS_BEFORE, None) or vars(kind).get("_converted_from")
            _set_class(module, before or _STOCK.get(kind, kind))
    return model


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def is_library_frozen(module: nn.Module) -> bool:
    return bool(frozen.names_in(inspect.getattr_static(type(module), "forward")))


def is_converted(module: nn.Module) -> bool:
    if isinstance(module, Norm):
        return "forward" not in vars(module) or is_replaced(module, "forward")
    is_norm = isinstance(module, BatchNorm) or is_library_frozen(module)
    return (
        is_norm and bool(_instances.replaced_in(vars(module))) and not why_not_convertible(module)
    )


def why_not_convertible(norm: nn.Module) -> str:
    kind = type(norm)
    if "forward" in vars(norm) and not is_replaced(norm, "forward"):
        return "its forward has been replaced on the instance"
    if kind.forward in USUAL_FORWARDS or isinstance(norm, Norm) or is_library_frozen(norm):
        return ""
    if isinstance(norm, nn.SyncBatchNorm):
        return "it has its own forward around PyTorch's synchronization"
    # Each method that may normalize must be rewritten, or a synchronized norm might not be.
    reached = [
        source.INSIDE in source.norms_called(method)
        for _, method in methods_of(kind, hidden=True)
        if {"batch_norm", "forward"} & source.names_in(inspect.unwrap(method))
    ]
    if not reached:
        return "its own forward calls no batch norm"
    return "" if all(reached) else "its own forward is decorated, or its source is not at hand"


# Which methods a module is given


def methods_of(kind: type, *, hidden: bool = False) -> Iterator[tuple[str, FunctionType]]:
    """Yield the plain methods that a class has from outside PyTorch and numbn.

    Args:
        hidden: Whether to include those that a subclass overrides.
    """
    for base in kind.__mro__:
        if not base.__module__.startswith(("torch.nn.", "numbn.", "builtins")):
            for name, method in vars(base).items():
                is_plain = isinstance(method, FunctionType) and not name.startswith("__")
                if is_plain and (hidden or inspect.getattr_static(kind, name) is method):
                    yield name, method


def is_plain_sequential(kind: Any) -> bool:
    names = "forward", "__iter__"
    return all(inspect.getattr_static(kind, n, 0) is getattr(nn.Sequential, n) for n in names)


def norms_at(owner: nn.Module, path: str) -> list[nn.Module]:
    """Return the converted norms that the `norm` of a site in a method of `owner` may mean."""
    name, _, key = path.partition(".")
    found = [activations.member(owner, name)]
    if key and isinstance(found[0], nn.Module):
        members = vars(found[0])[CHILDREN]
        found = list(members.values()) if key == source.ANY else [members.get(key)]
    return [each for each in found if isinstance(each, nn.Module) and is_converted(each)]


def _fusable(owner: nn.Module) -> tuple[str, ...]:
    """Return the norms that have sites in the methods of `owner`, by their names there."""
    near = {n for n in vars(owner)[CHILDREN] if norms_at(owner, n) or norms_at(owner, f"{n}.*")}
    is_sequence = is_plain_sequential(type(owner))
    found = {source.ANY} if is_sequence and any(norms_at(owner, name) for name in near) else set()
    for _, method in methods_of(type(owner)):
        if near & source.names_in(method):
            norms = frozenset(path for path in source.norms_called(method) if norms_at(owner, path))
            for site in source.rewritten(method, norms, True)[1]:
                kinds = (
                    activations.activation_of(s, owner, is_called=False) for s in site.followers
                )
                if any(kind and kind[0] for kind in kinds):
                    found.add(site.norm)
    return tuple(sorted(found))


def sites_in(kind: type, settings: Settings) -> Iterator[tuple[str, Any, list[source.Site]]]:
    """Yield each method of a class that calls norms: its name, its copy or None, and its sites."""
    is_norm = issubclass(kind, BatchNorm) and not issubclass(kind, Norm)
    norms = frozenset([source.INSIDE] if is_norm else settings.norms)
    names = {path.partition(".")[0] for path in norms}
    for name, method in methods_of(kind):
        if is_norm or names & source.names_in(method):
            copy, sites = source.rewritten(method, norms, settings.fuse)
            yield name, copy, sites


def _install(module: nn.Module, settings: Settings) -> None:
    """Give `module` its methods. This reads only its class, so it also works on a blank object."""
    kind: Any = type(module)
    new = {name: copy for name, copy, _ in sites_in(kind, settings) if copy}
    if is_library_frozen(module):
        new["forward"] = calls.frozen_forward
    elif source.ANY in settings.norms and is_plain_sequential(kind):
        new["forward"] = calls.sequential
    elif isinstance(module, BatchNorm):
        for _, method in methods_of(kind, hidden=True):
            if copy := source.rewritten(method, frozenset([source.INSIDE]), False)[0]:
                calls.inherited[method] = method.__code__, copy

    methods: dict[str, Any] = {n: standing_for(getattr(kind, n), n, f) for n, f in new.items()}
    if kind.forward in USUAL_FORWARDS and not isinstance(module, Norm):
        methods["forward"] = _modules.forward
    if settings.is_frozen:
        methods["train"] = train
    vars(module)[SETTINGS] = tuple(settings)
    _instances.replace(module, methods and methods | {"__reduce_ex__": __reduce_ex__})


def train(self: Any, mode: bool = True) -> Any:
    """Set the mode of a frozen norm's submodules, and note it for `revert`."""
    type(self).train(self, mode)
    vars(self)[_BEFORE_FREEZING], self.training = (mode, vars(self)[_BEFORE_FREEZING][1]), False
    return self


def _own_parameters(norm: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """Return the weight and bias, or what they are computed from, but not an activation's."""
    prefixes = "weight", "bias", "parametrizations."
    return [each for each in norm.named_parameters() if each[0].startswith(prefixes)]


# Copies and pickles. Stored pickles name `_rebuilt` and `_blank`, so they must stay here.


def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Describe a converted module for `pickle` and `copy`, with its settings for its methods."""
    make, arguments, state, *rest = (*type(self).__reduce_ex__(self, protocol), None)[:5]
    if isinstance(state, dict):
        replaced = _instances.replaced_in(state)
        state = {name: value for name, value in state.items() if name not in replaced}
    return _rebuilt, (vars(self)[SETTINGS], make, arguments), state, *rest


def _rebuilt(settings: tuple[Any, ...], make: Any, arguments: tuple[Any, ...]) -> nn.Module:
    if settings[0] > VERSION:
        raise ValueError("this model was pickled by a later release of numbn: upgrade to open it")
    _install(module := make(*arguments), Settings(*settings))
    if isinstance(module, BatchNorm) and (reason := why_not_convertible(module)):
        message = f"a {type(module).__name__} is neither converted nor synchronized: {reason}"
        warnings.warn(message, stacklevel=2)
    return module


def _blank(theirs: Any, ours: type) -> nn.Module:
    """Return the object that a pickle of a user's subclass, in a class made for it, starts from."""
    if ours is SyncBatchNorm and theirs.forward in USUAL_FORWARDS:
        return object.__new__(_synchronized_class(theirs))
    _install(norm := object.__new__(theirs), Settings(fuse=True))
    if ours is SyncBatchNorm:
        vars(norm)[IS_SYNCHRONIZED] = True
    return norm


# Synchronization, which is all that changes a norm's class


def _synchronize(norm: Any, process_group: Any) -> None:
    kind, norm.process_group = _class_of(norm), process_group
    if kind.forward not in USUAL_FORWARDS:
        vars(norm)[IS_SYNCHRONIZED] = True
    elif not issubclass(kind, SyncBatchNorm):
        _set_class(norm, _synchronized_class(kind))
        vars(norm)[_CLASS_BEFORE] = _STOCK.get(kind, kind)


@functools.cache
def _synchronized_class(theirs: Any) -> Any:
    """Return `SyncBatchNorm`, or for a user's subclass, a class that keeps what that one adds."""
    if theirs in _STOCK or theirs in _STOCK.values():
        return SyncBatchNorm

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (theirs, SyncBatchNorm), self.__getstate__()

    members = {"__init__": theirs.__init__, "__reduce_ex__": reduce, "_converted_from": theirs}
    members["__constants__"] = [*dict.fromkeys([*theirs.__constants__, *Norm.__constants__])]
    return type(theirs.__name__, (SyncBatchNorm, theirs), members)


def _class_of(norm: nn.Module) -> Any:
    """A lazy norm takes its final class at the first call. A parametrized one has one on top."""
    if isinstance(norm, LazyNorm) and norm.cls_to_become:
        return norm.cls_to_become
    return parametrize.type_before_parametrizations(norm)


def _set_class(norm: nn.Module, kind: type) -> None:
    if isinstance(norm, LazyNorm) and norm.cls_to_become:
        norm.cls_to_become = kind
    elif parametrize.is_parametrized(norm):
        norm.__class__ = type(type(norm).__name__, (kind,), dict(vars(type(norm))))
    else:
        norm.__class__ = kind
