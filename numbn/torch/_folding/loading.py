"""Fitting a model to a weights file that `numbn fold` wrote."""

import math
import os
from collections import OrderedDict, defaultdict
from contextlib import suppress
from typing import TypeVar

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from ..._folding.algebra import FoldError, about, check_same_taps_everywhere
from ..._folding.algebra.tensors import to_tensor
from ..._folding.checkpoints import FoldedPair, read_folded
from .modules import check_loaded, copied, geometry_of, is_norm, tensors_of
from .remains import REMAINS, Parts, dissect, take_out

Model = TypeVar("Model", bound=nn.Module)
State = dict[str, torch.Tensor]


def load_folded(model: Model, path: str | os.PathLike[str]) -> Model:
    """Fit `model` to the weights file that `numbn fold` wrote at `path`, load it, and return it.

    Layers gain the biases that the fold gave them. A removed norm becomes what else it did, such
    as its activation, or `nn.Identity`. One with hooks, or with a forward that cannot be traced or
    has optional tensors, stays, with values that pass its input on in evaluation mode. So does
    every norm of a file that was written with `--keep-norms`. A layer with a forward of its own
    must use its weight and bias as they are. Of a nested checkpoint, the state dict that was folded
    is loaded.

    Loading is strict. `numbn.fold.FoldError` is raised, and the model is as it was, if keys or
    shapes do not fit, if the fold took another eps, kind or number of groups than the model has, if
    it moved a shift into a layer whose padding or stride forbids that, or if it changed one side of
    a tie.
    """
    check_loaded(model)
    arrays, record = read_folded(path)
    with about(os.fspath(path)):
        if record is None:
            raise FoldError("it holds no record of a fold: load it with model.load_state_dict")
        if record.framework != "pytorch":
            raise FoldError(f"it holds weights for {record.framework!r}, not for PyTorch")
        nest = _nest_of(record.folded)
        state = {
            key.rpartition("/")[2]: to_tensor(array)
            for key, array in arrays.items()
            if key.rpartition("/")[0] == nest
        }
        # Loading can fail halfway, and modules have a say in it. So a copy goes first.
        _load(copied(model), state, record.folded)
        _load(model, state, record.folded)
    return model


def _nest_of(pairs: list[FoldedPair]) -> str:
    """Find the state dict within a checkpoint: it is the one that was folded."""
    nests = {name.rpartition("/")[0] for pair in pairs for name in (pair.layer, pair.norm)}
    if len(nests) > 1:
        found = ", ".join(map(repr, sorted(nests)))
        raise FoldError(f"it has several folded state dicts, {found}: fold only the one you need")
    return nests.pop() if nests else ""


def _load(model: nn.Module, state: State, pairs: list[FoldedPair]) -> None:
    state = dict(state)
    modules = dict(model.named_modules(remove_duplicate=False))
    names = defaultdict(list)
    for name, module in modules.items():
        names[id(module)].append(name)
    folded_norms = {pair.norm.rpartition("/")[2] for pair in pairs}

    for pair in pairs:
        layer_name, norm_name = (name.rpartition("/")[2] for name in (pair.layer, pair.norm))
        for name in (layer_name, norm_name):
            if name not in modules:
                raise FoldError(f"its fold involves {name!r}, but the model has no such module")
        layer, norm = modules[layer_name], modules[norm_name]
        parts = None
        with suppress(FoldError):
            parts = dissect(norm) if is_norm(norm) else None
        with about(f"{layer_name!r} and {norm_name!r}"):
            _check_layer(layer, pair)
            _check_norm(norm, parts, pair)
            if others := set(names[id(norm)]) - folded_norms:
                raise FoldError(f"the norm is also {min(others)!r}, which was not folded")

        if pair.bias_added and layer.bias is None:
            weight = layer.get_parameter("weight")
            size = layer.out_channels if isinstance(layer, _ConvNd) else len(weight)
            layer.bias = nn.Parameter(weight.new_zeros(size), weight.requires_grad)
        if pair.norm_removed and parts:
            take_out(norm, parts)
        elif pair.norm_removed:
            state |= {f"{norm_name}.{key}": t for key, t in _neutral(norm, pair.eps).items()}

    _check_ties(model, state)
    try:
        model.load_state_dict(_with_versions(state, model), strict=True)
    except RuntimeError as error:
        problems = " ".join(str(error).partition("\n")[2].split())
        raise FoldError(f"it does not fit the model. {problems}") from None


def _with_versions(state: State, model: nn.Module) -> State:
    """Add the versions of the modules, which some insist on, if the keys are of those versions.

    Otherwise modules get to convert older keys. Norms always do: they supply a missing counter.
    """
    own, versioned = model.state_dict(), OrderedDict(state)
    if all(key in state or key.endswith("num_batches_tracked") for key in own):
        versions = vars(own).get("_metadata", {})
        norms = {
            name
            for name, m in model.named_modules(remove_duplicate=False)
            if hasattr(m, "num_batches_tracked")
        }
        vars(versioned)["_metadata"] = {k: v for k, v in versions.items() if k not in norms}
    return versioned


def _check_layer(layer: nn.Module, pair: FoldedPair) -> None:
    """The model knows what the file could not: a wrong kind would have scaled the wrong axis."""
    if isinstance(layer, _ConvNd):
        kind = "deconv" if layer.transposed else "conv"
        # Groups do not move a conv's output channels.
        is_exempt = pair.kind == "depthwise" or (kind, pair.direction) == ("conv", "previous")
        if not is_exempt and layer.groups != pair.groups:
            raise FoldError(f"the layer has {layer.groups} groups, but the fold took {pair.groups}")
    elif isinstance(layer, nn.Linear):
        kind = "affine"
    elif pair.bias_added:
        raise FoldError(f"a {type(layer).__name__} cannot be given a bias: fold with --keep-norms")
    else:
        return
    if kind != pair.kind.replace("depthwise", "conv"):
        raise FoldError(f"the layer's kind is {kind}, but the fold took it for {pair.kind}")
    if isinstance(layer, _ConvNd) and pair.direction == "next":
        geometry = geometry_of(vars(layer), kind, len(layer.kernel_size))  # the plan's may be wrong
        check_same_taps_everywhere(kind, layer.kernel_size, **geometry)


def _check_norm(norm: nn.Module, parts: Parts | None, pair: FoldedPair) -> None:
    if not is_norm(norm) and not (pair.norm_removed and isinstance(norm, REMAINS)):
        raise FoldError(f"a {type(norm).__name__} is no batch norm")
    eps = parts.eps if parts else getattr(norm, "eps", pair.eps)
    if not math.isclose(eps, pair.eps, rel_tol=1e-6):
        raise FoldError(f"the norm's eps is {eps}, but the fold took {pair.eps}")


def _neutral(norm: nn.Module, eps: float) -> State:
    """Return the state in which `norm` passes its input on, to whatever else the module does."""
    values = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1 - eps}
    values["num_batches_tracked"] = 0
    return {k: torch.full_like(t, values[k]) for k, t in norm.state_dict().items() if k in values}


def _check_ties(model: nn.Module, state: State) -> None:
    """Of two different arrays for one tensor, PyTorch would silently keep the last."""
    first_names: dict[int, str] = {}
    for name, tensor in tensors_of(model):
        if name in state:
            first = first_names.setdefault(id(tensor), name)
            if first != name and not torch.equal(state[first], state[name]):
                raise FoldError(
                    f"the model ties {name!r} to {first!r}, but in the file they differ"
                )
