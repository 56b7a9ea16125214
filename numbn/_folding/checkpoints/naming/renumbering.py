"""Keras's order of layers in a weights file, and where it will look for the norms that stay.

It stores a layer under the attribute that holds it, or in a list under its class and its count in
that class: `layers/dense_2`. A layer that it has stored already still counts in later lists, and
leaves a gap there.
"""

import re
from collections import defaultdict
from collections.abc import Mapping

from ...algebra import FoldError
from .keras import find_modules
from .modules import Arrays, NormKeys

_NUMBERED = re.compile(r"(.*?)(?:_([1-9]\d{0,8}))?", re.DOTALL)
_ADVICE = "Keep the norms: leave out --no-keep-norms"


def maybe_saved_last(labels: Mapping[str, str]) -> set[str]:
    """Return the layers that Keras may have saved last. A shard can end within such a layer.

    Keras saves attributes in the order of their names, with private ones last. The file does not
    show the order of a list, except within each class.
    """
    children: dict[str, set[str]] = defaultdict(set)
    for path in labels:
        while path:
            children[_parent(path)].add(path)
            path = _parent(path)
    last, pending = set(), [""]
    while pending:
        if not (inner := children[path := pending.pop()]):
            last.add(path)
        elif path in labels:
            pending.append(max(inner, key=lambda child: re.sub("(^|/)_", r"\1~_", child)))
        else:
            pending += (family[max(family)] for family in _families(inner).values())
    return last


def renumbering(arrays: Arrays, labels: Mapping[str, str], removed: set[str]) -> dict[str, str]:
    """Return the new paths of the layers that must move, in an order in which they can."""
    paths = {key.rpartition("/vars/")[0] for key in arrays} | labels.keys()
    with_layers_inside = {_parent(path) for path in paths}
    with_layers_inside |= {_parent(path) for path in with_layers_inside}  # in a list
    norms = {module.name for module in find_modules(arrays, labels) if isinstance(module, NormKeys)}
    places_of_removed = {_parent(path) for path in removed}

    moves = {}
    for stem, family in _families(paths).items():
        if norms.isdisjoint(family.values()) or not _is_in_list(stem, labels):
            continue
        may_fill_gaps = any(place != _parent(stem) for place in places_of_removed)
        is_movable = with_layers_inside.isdisjoint(family.values())
        gone = 0
        for position, (number, path) in enumerate(sorted(family.items())):
            if path in removed:
                gone += 1
            elif number > position and may_fill_gaps:
                raise FoldError(
                    f"the norm {path!r} stays, and the file does not show whether Keras counted a "
                    f"folded norm before it. {_ADVICE}"
                )
            elif gone and not is_movable:
                raise FoldError(f"the norms like {path!r} have layers inside. {_ADVICE}")
            elif gone:
                moves[path] = f"{stem}_{number - gone}" if number > gone else stem
    return moves


def _families(paths: set[str]) -> dict[str, dict[int, str]]:
    """Group the paths that differ only in their number, as layers of one class in a list do."""
    families: dict[str, dict[int, str]] = defaultdict(dict)
    for path in sorted(paths):
        if match := _NUMBERED.fullmatch(path):
            families[match[1]][int(match[2] or 0)] = path
    return families


def _is_in_list(stem: str, labels: Mapping[str, str]) -> bool:
    if "" in labels:  # Keras's own file, which shows every layer and model. The rest are lists.
        return _parent(stem) not in labels
    return bool(re.search(r"(^|/)layers/[^/]*$|/batch_normalization$", stem))


def _parent(path: str) -> str:
    return path.rpartition("/")[0]
