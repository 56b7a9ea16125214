"""How each framework names the arrays of its layers and norms."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from ...algebra import FoldError
from . import keras
from .modules import Arrays, Inventory, LayerKeys, NormKeys, by_module


def take_inventory(arrays: Arrays, labels: Mapping[str, str], framework: str | None) -> Inventory:
    """Find the layers and norms. `labels` holds the names that Keras keeps beside the paths."""
    found = []
    for name in [framework] if framework else FRAMEWORKS:
        inventory = Inventory(name)
        for module in _FINDERS[name](arrays, labels):
            if isinstance(module, LayerKeys):
                inventory.layers[module.name] = module
            else:
                inventory.norms[module.name] = module
        if inventory.norms:
            found.append(inventory)
    if not found:
        raise FoldError(
            f"found no batch norm: no arrays are named as {framework or ', '.join(FRAMEWORKS)} "
            "would name a running mean and variance. Are the weights folded already?"
        )
    # nnabla and Flax both call the statistics mean and var, but name their weights differently.
    found = [inventory for inventory in found if inventory.layers] or found
    if len(found) > 1:
        names = " and ".join(inventory.framework for inventory in found)
        raise FoldError(f"the names fit {names}: state the framework")
    return found[0]


@dataclass(frozen=True)
class _Names:
    """What a framework calls the arrays of a module."""

    weight: str
    bias: str
    gamma: str
    beta: str
    mean: str
    var: str
    counter: str = ""
    optional: str = ""  # a pattern for the part of a path that users may leave out
    collection: str = ""  # a pattern for the part of a key that is not the module's path
    kinds: Mapping[str, str] = field(default_factory=dict)  # by the last part of the path


def _find_by_names(
    names: _Names, arrays: Arrays, _: Mapping[str, str]
) -> Iterator[LayerKeys | NormKeys]:
    for path, members in by_module(arrays, names.collection).items():
        aliases = (re.sub(names.optional, "", path),)
        if names.mean in members and names.var in members:
            known = (names.gamma, names.beta, names.mean, names.var, names.counter)
            yield NormKeys(
                name=path,
                aliases=aliases,
                unknown=tuple(key for part, key in members.items() if part not in known),
                gamma=members.get(names.gamma),
                beta=members.get(names.beta),
                mean=members[names.mean],
                var=members[names.var],
                keys=tuple(members.values()),
            )
        elif (weight := members.get(names.weight)) and arrays[weight].ndim > 1:
            known_parts = (names.weight, names.bias)
            yield LayerKeys(
                name=path,
                aliases=aliases,
                unknown=tuple(key for part, key in members.items() if part not in known_parts),
                weight=weight,
                bias=members.get(names.bias, weight.removesuffix(names.weight) + names.bias),
                kind=names.kinds.get(path.rpartition("/")[2]),
            )


_PYTORCH = _Names(
    weight="weight",
    bias="bias",
    gamma="weight",
    beta="bias",
    mean="running_mean",
    var="running_var",
    counter="num_batches_tracked",
    optional=r"^(.*/)?((module|_orig_mod)\.)*",
)
_CHAINER = _Names(
    weight="W", bias="b", gamma="gamma", beta="beta", mean="avg_mean", var="avg_var", counter="N"
)
_NNABLA = _Names(
    weight="W",
    bias="b",
    gamma="gamma",
    beta="beta",
    mean="mean",
    var="var",
    optional=r"/(bn|conv|deconv|depthwise_conv|affine)$",
    kinds={"conv": "conv", "deconv": "deconv", "depthwise_conv": "depthwise", "affine": "affine"},
)
_FLAX = _Names(
    weight="kernel",
    bias="bias",
    gamma="scale",
    beta="bias",
    mean="mean",
    var="var",
    collection=r"(?<![^./])(params|batch_stats)[./]",
)
_FINDERS: dict[str, Callable[[Arrays, Mapping[str, str]], Iterator[LayerKeys | NormKeys]]] = {
    "pytorch": partial(_find_by_names, _PYTORCH),
    "chainer": partial(_find_by_names, _CHAINER),
    "nnabla": partial(_find_by_names, _NNABLA),
    "keras": keras.find_modules,
    "flax": partial(_find_by_names, _FLAX),
}
FRAMEWORKS = tuple(_FINDERS)
