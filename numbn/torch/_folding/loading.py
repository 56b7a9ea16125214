"""Fitting a model to a weights file that `numbn fold` wrote."""

import math
import os
from collections import OrderedDict
from typing import Any, TypeVar

import numpy as np
import torch
from torch import fx, nn

from ..._folding.algebra import (
    Array,
    FoldError,
    Layout,
    ScaleShift,
    about,
    check_same_taps_everywhere,
    into_next,
)
from ..._folding.algebra.tensors import to_array, to_tensor
from ..._folding.checkpoints import FoldedPair, read_folded
from .. import _private
from .calls import LAYERS, call_of, reads_shapes_only
from .editing import GAINED
from .modules import (
    MARK,
    check_loaded,
    copied,
    function_of,
    geometry_of,
    is_folded,
    is_norm,
    key,
    pruned,
    release_from_numbn,
    tensors_of,
    why_sealed,
)
from .program import Program, read_program
from .remains import STATE, neutral_state, take_out

Model = TypeVar("Model", bound=nn.Module)
State = dict[str, torch.Tensor]


def load_folded(model: Model, path: str | os.PathLike[str]) -> Model:
    """Fit `model` to the weights file that `numbn fold` wrote at `path`, load it, and return it.

    The file may have kept its norms as neutral ones, or not. Either way each folded norm becomes
    whatever else it did, such as its activation, or `nn.Identity`, as in `fold_in_place`. Layers
    gain the biases that this takes. A neutral norm stays where the model's code depends on it, as
    hooks or a test of its class do, or where it adds a shift that its layer cannot take. Of a
    nested checkpoint, the state dict that was folded is loaded.

    Loading is strict. `numbn.fold.FoldError` is raised, and the model is as it was, if keys or
    shapes do not fit, if the fold took another eps, kind or number of groups than the model has, if
    it moved a shift into a layer whose padding or stride forbids that, if it changed one side of a
    tie, or if a layer's own forward does not show that it uses its weight and bias as they are.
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
            name.rpartition("/")[2]: to_tensor(array)
            for name, array in arrays.items()
            if name.rpartition("/")[0] == nest
        }
        program = read_program(model)
        names = dict(program.model.named_modules(remove_duplicate=False))
        for pair in record.folded:
            _check(program, names, pair)
        _check_aliases(names, {_paths(pair)[1] for pair in record.folded})
        # Loading can fail halfway, and modules have a say in it. So a copy goes first.
        _load(copied(model), program, state, record.folded)
        _load(model, program, state, record.folded)
    release_from_numbn(model)
    return model


def _nest_of(pairs: list[FoldedPair]) -> str:
    """Find the state dict within a checkpoint: it is the one that was folded."""
    nests = {name.rpartition("/")[0] for pair in pairs for name in (pair.layer, pair.norm)}
    if len(nests) > 1:
        found = ", ".join(map(repr, sorted(nests)))
        raise FoldError(f"it has several folded state dicts, {found}: fold only the one you need")
    return nests.pop() if nests else ""


def _paths(pair: FoldedPair) -> tuple[str, str]:
    return pair.layer.rpartition("/")[2], pair.norm.rpartition("/")[2]


def _load(model: nn.Module, program: Program, state: State, pairs: list[FoldedPair]) -> None:
    state = dict(state)
    for pair in pairs:
        with about("{!r} and {!r}".format(*_paths(pair))):
            _fit(model, program, state, pair)

    _check_ties(model, state)
    try:
        model.load_state_dict(_with_versions(state, model), strict=True)
    except RuntimeError as error:
        problems = " ".join(str(error).partition("\n")[2].split())
        raise FoldError(f"it does not fit the model. {problems}") from None


def _fit(model: nn.Module, program: Program, state: State, pair: FoldedPair) -> None:
    """Take the norm of `pair` out of `model` if that can be done, and make `state` fit the rest."""
    layer_path, path = _paths(pair)
    layer: Any = model.get_submodule(layer_path)
    norm, bias = model.get_submodule(path), key(layer_path, "bias")
    own = {name: key(path, name) for name in STATE}
    if not (pair.norm_removed or {own["running_mean"], own["running_var"]} <= state.keys()):
        raise FoldError("the file lacks the norm's arrays")

    # The fold's shift has two forms: `shift` for a neutral norm, and `gained` as the layer's bias.
    shift: Array | None = np.zeros(len(norm.running_var))  # type: ignore[arg-type]
    gained = state[bias] if pair.bias_added else None
    if pair.bias_added:
        shift = to_array(state[bias].double()) if pair.direction == "previous" else None
    elif not pair.norm_removed:
        shift = to_array(state.get(own["bias"], 0) - state[own["running_mean"]].double())
        gained = _as_bias(shift, state.get(key(layer_path, "weight")), pair)

    is_needed = shift is None or shift.any()
    can_go = is_folded(norm) or (path in program.norms and path not in program.obstacles)
    can_gain = gained is not None and layer_path not in program.obstacles
    if can_go and (can_gain or not is_needed):
        if gained is not None and (is_needed or pair.bias_added):
            state[bias] = gained
            if layer.bias is None:
                layer.bias = nn.Parameter(
                    layer.weight.new_zeros(len(gained)), layer.weight.requires_grad
                )
                setattr(layer, GAINED, True)
        neutral = neutral_state(norm, pair.eps, shift)
        if not is_folded(norm):
            take_out(norm, program.parts[path], shift)
        for name in own.values():
            state.pop(name, None)
        held = norm.state_dict()
        state |= {
            key(path, n): neutral.get(n, t)
            for n, t in held.items()
            if "." not in n and (n in neutral or n == MARK)
        }
    elif shift is None:
        raise FoldError("the norm must stay in this model, so fold without --no-keep-norms")
    elif pair.norm_removed:
        state |= {key(path, n): t for n, t in neutral_state(norm, pair.eps, shift).items()}
        if pair.bias_added:
            del state[bias]


def _as_bias(shift: Array, weight: torch.Tensor | None, pair: FoldedPair) -> torch.Tensor | None:
    """Return the bias that does what a neutral norm's `shift` did, if one is known."""
    if pair.direction == "previous":
        return to_tensor(shift)
    if weight is None or pair.direction != "next" or pair.kind == "deconv":
        return None
    if pair.kind == "affine" and weight.shape[1] != len(shift):
        return None  # the record does not say in which order the channels are flattened
    layout = Layout.of("pytorch", pair.kind, groups=pair.groups)
    _, bias = into_next(to_array(weight.double()), None, ScaleShift(1, shift), layout, padding=0)
    return to_tensor(bias)


def _with_versions(state: State, model: nn.Module) -> State:
    """Add the versions of the modules, which some insist on, if the keys are of those versions.

    Otherwise modules get to convert older keys. Norms always do: they supply a missing counter.
    """
    own, versioned = model.state_dict(), OrderedDict(state)
    if all(name in state or name.endswith("num_batches_tracked") for name in own):
        versions = vars(own).get("_metadata", {})
        norms = {
            name
            for name, m in model.named_modules(remove_duplicate=False)
            if hasattr(m, "num_batches_tracked")
        }
        vars(versioned)["_metadata"] = {k: v for k, v in versions.items() if k not in norms}
    return versioned


def _check(program: Program, names: dict[str, nn.Module], pair: FoldedPair) -> None:
    """Refuse a pair that does not describe the model."""
    layer_path, path = _paths(pair)
    for name in (layer_path, path):
        if name not in names:
            raise FoldError(f"its fold involves {name!r}, but the model has no such module")
    layer, norm = names[layer_path], names[path]
    with about(f"{layer_path!r} and {path!r}"):
        _check_forward(layer, pair)
        _check_layer(layer, pair)
        if not (is_norm(norm) or is_folded(norm)):
            raise FoldError(f"a {type(norm).__name__} is no batch norm")
        eps = program.parts[path].eps if path in program.parts else getattr(norm, "eps", pair.eps)
        if not math.isclose(eps, pair.eps, rel_tol=1e-6):
            raise FoldError(f"the norm's eps is {eps}, but the fold took {pair.eps}")


def _check_aliases(names: dict[str, nn.Module], folded: set[str]) -> None:
    norms = {id(names[path]): path for path in folded}
    for name, module in names.items():
        if id(module) in norms and name not in folded:
            raise FoldError(
                f"the norm {norms[id(module)]!r} is also {name!r}, which was not folded"
            )


def _check_forward(layer: nn.Module, pair: FoldedPair) -> None:
    """The fold is right only if the layer applies its weight and bias right next to the norm."""
    if reason := why_sealed(layer) or ("is pruned" if pruned(layer) else ""):
        raise FoldError(f"the layer {reason}")
    if function_of(layer) in LAYERS:
        return
    program = read_program(layer, only_forward=True)
    calls = [] if "" in program.obstacles else program.layers.get("", [])
    if len(calls) == 1 and (call := call_of(calls[0], layer)):
        if pair.direction == "previous":
            is_direct = _readers(calls[0]) == list(program.results)
        else:  # the settings are checked by the layer's attributes, so they must be those
            x, *_ = program.graph.find_nodes(op="placeholder")
            padding = call.arguments.get("padding", 0)
            is_direct = _readers(x) == calls and padding == getattr(layer, "padding", 0)
        if is_direct:
            return
    kind = type(layer).__name__
    raise FoldError(f"the forward of a {kind} does not just apply its weight and bias as they are")


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if not reads_shapes_only(user)]


def _check_layer(layer: nn.Module, pair: FoldedPair) -> None:
    """Refuse a pair whose kind, groups or padding are not the layer's. No file shows those."""
    if isinstance(layer, _private.ConvNd):
        kind = "deconv" if layer.transposed else "conv"
        # Groups do not move a conv's output channels.
        is_exempt = pair.kind == "depthwise" or (kind, pair.direction) == ("conv", "previous")
        if not is_exempt and layer.groups != pair.groups:
            raise FoldError(f"the layer has {layer.groups} groups, but the fold took {pair.groups}")
    elif isinstance(layer, nn.Linear):
        kind = "affine"
    else:
        return
    if kind != pair.kind.replace("depthwise", "conv"):
        raise FoldError(f"the layer's kind is {kind}, but the fold took it for {pair.kind}")
    if isinstance(layer, _private.ConvNd) and pair.direction == "next":
        geometry = geometry_of(vars(layer), kind, len(layer.kernel_size))  # the plan's may be wrong
        check_same_taps_everywhere(kind, layer.kernel_size, **geometry)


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
