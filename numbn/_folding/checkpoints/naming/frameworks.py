"""How each framework names the arrays of its layers and norms."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from ...algebra import FoldError
from . import keras
from .modules import Arrays, Inventory, LayerKeys, Members, NormKeys, by_module, keys_under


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


class _NormNames(NamedTuple):
    gamma: str
    beta: str
    mean: str
    var: str
    counters: tuple[str, ...] = ()

    def unknown(self, members: Members) -> tuple[str, ...]:
        known = (self.gamma, self.beta, self.mean, self.var, *self.counters)
        return tuple(key for part, key in members.items() if part not in known)


@dataclass(frozen=True)
class _Names:
    """What a framework calls the arrays of a module."""

    weight: str
    bias: str
    norm: _NormNames
    optional: str = ""  # a pattern for the part of a path that users may leave out
    plain: Callable[[str], str] = str  # from a key to the module's path and the array's name
    kinds: Mapping[str, str] = field(default_factory=dict)  # by the last part of the path


def _find_by_names(
    names: _Names, arrays: Arrays, _: Mapping[str, str]
) -> Iterator[LayerKeys | NormKeys]:
    modules = by_module(arrays, names.plain)
    inside = keys_under(modules)
    for path, members in modules.items():
        aliases = (re.sub(names.optional, "", path),)
        # numbn's own layer may stand beside the weights of any framework.
        norm = _NUMBN if len(members) > 2 and not _NUMBN.unknown(members) else names.norm
        if norm.mean in members and norm.var in members:
            yield NormKeys(
                name=path,
                aliases=aliases,
                unknown=norm.unknown(members),
                gamma=members.get(norm.gamma),
                beta=members.get(norm.beta),
                mean=members[norm.mean],
                var=members[norm.var],
                keys=tuple(members.values()),
            )
        elif (weight := members.get(names.weight)) and arrays[weight].ndim > 1:
            known_parts = (names.weight, names.bias)
            yield LayerKeys(
                name=path,
                aliases=aliases,
                unknown=tuple(key for part, key in members.items() if part not in known_parts),
                weight=weight,
                bias=members.get(names.bias, names.bias.join(weight.rsplit(names.weight, 1))),
                kind=names.kinds.get(path.rpartition("/")[2]),
                inner=inside(path),
            )


def _find_in_flax(arrays: Arrays, labels: Mapping[str, str]) -> Iterator[LayerKeys | NormKeys]:
    modules = list(_find_by_names(_FLAX, arrays, labels))
    # nnx boxes every array, and so a new bias. linen boxes only the weights that it shards.
    boxes_all = any(_BOX.search(norm.mean) for norm in modules if isinstance(norm, NormKeys))
    # WeightNorm and SpectralNorm rescale a kernel at each call, which would undo a fold. They hold
    # their layer as `layer_instance`, or else stand beside it and name their arrays after it.
    wrappers = {
        (found[1] or "") + found[2]: key
        for key in arrays
        if (found := _OF_A_WRAPPER.fullmatch(_FLAX.plain(key)))
    }
    for module in modules:
        if isinstance(module, LayerKeys):
            if module.bias not in arrays and not boxes_all:
                module = replace(module, bias=_BOX.sub("", module.bias))
            is_held = module.name.endswith("layer_instance")
            if key := module.weight if is_held else wrappers.get(module.name):
                module = replace(module, unknown=(*module.unknown, key))
        yield module


_COLLECTION = re.compile(r"(?<![^./])(params|batch_stats)[./]")
_BOX = re.compile(r"[./]value$")  # what a box of Flax's adds to a key when it is stored
_OF_A_WRAPPER = re.compile(r"(.*[./])?[^./]+[./]([^./]+)/kernel/(?:scale|u|sigma)", re.DOTALL)
_NUMBN = _NormNames("gamma", "beta", "running_mean", "running_var", ("batches", "version"))
_PYTORCH = _Names(
    weight="weight",
    bias="bias",
    norm=_NormNames("weight", "bias", "running_mean", "running_var", ("num_batches_tracked",)),
    optional=r"^(.*/)?((module|_orig_mod)\.)*",
)
_CHAINER = _Names(
    weight="W", bias="b", norm=_NormNames("gamma", "beta", "avg_mean", "avg_var", ("N",))
)
_NNABLA = _Names(
    weight="W",
    bias="b",
    norm=_NormNames("gamma", "beta", "mean", "var"),
    optional=r"/(bn|conv|deconv|depthwise_conv|affine)$",
    kinds={"conv": "conv", "deconv": "deconv", "depthwise_conv": "depthwise", "affine": "affine"},
)
_FLAX = _Names(
    weight="kernel",
    bias="bias",
    norm=_NormNames("scale", "bias", "mean", "var"),
    plain=lambda key: _BOX.sub("", _COLLECTION.sub("", key, count=1)),
)
_FINDERS: dict[str, Callable[[Arrays, Mapping[str, str]], Iterator[LayerKeys | NormKeys]]] = {
    "pytorch": partial(_find_by_names, _PYTORCH),
    "chainer": partial(_find_by_names, _CHAINER),
    "nnabla": partial(_find_by_names, _NNABLA),
    "keras": keras.find_modules,
    "flax": _find_in_flax,
}
FRAMEWORKS = tuple(_FINDERS)
