"""The changes that a fold makes to a set of named arrays."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ...algebra import Array


class Entry(NamedTuple):
    """One array of the result."""

    key: str
    origin: str  # its old key, or for a new bias that of its weight
    make: Callable[[], Array] | None  # None if its numbers stay

    def array(self, load: Callable[[str], Array]) -> Array:
        return self.make() if self.make else load(self.origin)


@dataclass
class Edit:
    """Formats apply this to what they read, so whatever it does not name stays as it was.

    New arrays are given as functions, so that they need not all be in memory at once.
    """

    changed: dict[str, Callable[[], Array]] = field(default_factory=dict)
    added: dict[str, Entry] = field(default_factory=dict)  # biases, by their weight
    removed: set[str] = field(default_factory=set)
    moved: dict[str, str] = field(default_factory=dict)  # Keras layers, from path to path

    def entries(self, keys: Iterable[str]) -> Iterator[Entry]:
        """Yield what becomes of `keys`, in their order, with each new bias after its weight."""
        for key in keys:
            if key not in self.removed:
                path, separator, index = key.rpartition("/vars/")
                new_key = self.moved.get(path, path) + separator + index
                yield Entry(new_key, key, self.changed.get(key))
            if key in self.added:
                yield self.added[key]
