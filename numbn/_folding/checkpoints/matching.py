"""From the names and patterns in a plan to the layers and norms that they mean."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Generic, NamedTuple, TypeVar

from ..algebra import FoldError, about
from .naming import Inventory, LayerKeys, ModuleKeys, NormKeys
from .plan import Pair, did_you_mean

_M = TypeVar("_M", bound=ModuleKeys)


class Match(NamedTuple):
    pair: Pair
    layer: LayerKeys
    norm: NormKeys

    @property
    def title(self) -> str:
        """The name of this match in messages. For a pattern, it adds the layer that matched."""
        return self.pair.title + (f" at {self.layer.name!r}" if "*" in self.pair.layer else "")


class Directory(Generic[_M]):
    """Finds a module by its full name, or by an alias that no other has."""

    def __init__(self, modules: Mapping[str, _M], noun: str) -> None:
        self.modules = modules
        self._noun = noun
        self._by_alias: dict[str, list[_M]] = defaultdict(list)
        for module in modules.values():
            for alias in set(module.aliases):
                self._by_alias[alias].append(module)

    def __contains__(self, name: str) -> bool:
        return name in self.modules or name in self._by_alias

    def __getitem__(self, name: str) -> _M:
        name = name if name in self else name.strip()
        if name not in self:
            hint = did_you_mean(name, [*self.modules, *self._by_alias])
            raise FoldError(f"it matches nothing: there is no {self._noun} {name!r}{hint}")
        first, *others = self._candidates(name)
        if others:
            owners = [module.name for module in (first, *others) if module.label == name]
            hint = f". It is the own name of {owners[0]!r}" if len(owners) == 1 else ""
            raise FoldError(
                f"{name!r} could be {first.name!r} or {others[0].name!r}: use the full name{hint}"
            )
        return first

    def short_name(self, module: _M) -> str:
        """Return the module's first alias, if that is enough to find it."""
        alias = module.aliases[0]
        return alias if self._candidates(alias) == [module] else module.name

    def _candidates(self, name: str) -> list[_M]:
        return [self.modules[name]] if name in self.modules else self._by_alias[name]


def match_pairs(pairs: Iterable[Pair], inventory: Inventory) -> list[Match]:
    """Return what `pairs` match, if each matches something and nothing is claimed twice."""
    layers, norms = Directory(inventory.layers, "layer"), Directory(inventory.norms, "batch norm")
    matches = []
    for pair in pairs:
        with about(pair.title):
            names = _expand(pair, layers, norms) if "*" in pair.layer else [(pair.layer, pair.norm)]
            # A pattern may reach the same two modules by several of their names.
            found = dict.fromkeys((layers[layer], norms[norm]) for layer, norm in names)
        matches += [Match(pair, layer, norm) for layer, norm in found]

    claims: dict[ModuleKeys, Match] = {}
    for match in matches:
        for noun, module in (("layer", match.layer), ("norm", match.norm)):
            if (first := claims.setdefault(module, match)) is not match:
                raise FoldError(
                    f"the {noun} {module.name!r} is claimed twice: by {first.title} and by "
                    f"{match.title}"
                )
    return matches


def _expand(
    pair: Pair, layers: Directory[LayerKeys], norms: Directory[NormKeys]
) -> list[tuple[str, str]]:
    """Return the names that a pattern stands for: full names if any match, or else aliases."""
    aliases = [alias for layer in layers.modules.values() for alias in layer.aliases]
    spellings = (pair.layer, pair.norm), (pair.layer.strip(), pair.norm.strip())
    for (layer_like, norm_like), candidates in product(spellings, (layers.modules, aliases)):
        pattern = re.compile("(.*)".join(map(re.escape, layer_like.split("*"))), re.DOTALL)
        first, *rest = norm_like.split("*")
        names = []
        for match in filter(None, map(pattern.fullmatch, candidates)):
            norm = first + "".join(a + b for a, b in zip(match.groups(), rest, strict=True))
            if norm in norms:
                names.append((match[0], norm))
        if names:
            return names
    raise FoldError(
        f"it matches nothing: no layer like {pair.layer!r} has a batch norm like {pair.norm!r}"
    )
