"""Nested mappings, seen as flat: the keys on the way to a leaf are joined by slashes."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

from ...algebra import FoldError
from .edit import Edit, Entry
from .source import MAX_DEPTH, check_entries

_MAX_CHARACTERS = 1 << 28  # of all paths. Each repeats the names of the mappings around it.


class Tree:
    """The leaves of `root` that are `wanted`. An empty mapping counts as a leaf."""

    def __init__(
        self, root: Mapping[Any, Any], wanted: Callable[[Any], bool] = lambda _: True
    ) -> None:
        self.leaves: dict[str, Any] = {}
        self.routes: dict[str, tuple[Any, ...]] = {}  # the keys that lead to each leaf
        characters = 0
        for count, (key, route, leaf) in enumerate(_walk(root, "", ()), start=1):
            check_entries(count)
            if (characters := characters + len(key)) > _MAX_CHARACTERS:
                raise FoldError(f"its paths have more than {_MAX_CHARACTERS:,} characters in all")
            if wanted(leaf):
                if key in self.leaves:
                    raise FoldError(f"two entries have the path {key!r}")
                self.leaves[key], self.routes[key] = leaf, route

    def route_of(self, entry: Entry) -> tuple[Any, ...]:
        """Return the keys that lead to `entry`, in the form of those that led to its origin."""
        route = self.routes[entry.origin]
        return route if entry.key == entry.origin else _respelled(route, iter(entry.key.split("/")))

    def edited(self, edit: Edit, leaf_of: Callable[[Entry], Any]) -> dict[Any, Any]:
        """Return new dicts of the same nesting, less those that `edit` leaves empty."""
        root: dict[Any, Any] = {}
        biases = {entry.key for entry in edit.added.values()}  # where a None may have stood
        for entry in edit.entries(key for key in self.leaves if key not in biases):
            *parents, last = self.route_of(entry)
            owner = root
            for name in parents:
                owner = owner.setdefault(name, {})
            owner[last] = leaf_of(entry)
        return root


def is_blank(leaf: Any) -> bool:
    """Say whether `leaf` is None or an empty mapping, and so holds no array."""
    return leaf is None or isinstance(leaf, Mapping)


def _walk(
    mapping: Mapping[Any, Any], prefix: str, route: tuple[Any, ...]
) -> Iterator[tuple[str, tuple[Any, ...], Any]]:
    if len(route) > MAX_DEPTH:
        raise FoldError(f"its dicts are nested deeper than the limit of {MAX_DEPTH}")
    for name, value in mapping.items():
        key = prefix + ("/".join(map(str, name)) if isinstance(name, tuple) else str(name))
        if isinstance(value, Mapping) and value:
            yield from _walk(value, f"{key}/", (*route, name))
        else:
            yield key, (*route, name), value


def _respelled(name: Any, words: Iterator[str]) -> Any:
    """Return a key, or a tuple of keys, with the next `words` between its slashes.

    When the words have run out, that is the empty tuple.
    """
    if isinstance(name, tuple):
        parts = (_respelled(part, words) for part in name)
        return tuple(part for part in parts if part != ())
    old = str(name).split("/")
    new = list(islice(words, len(old)))
    if not new:
        return ()
    return name if new == old else "/".join(new)
