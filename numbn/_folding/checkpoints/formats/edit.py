"""The changes that a fold makes to a set of named arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...algebra import Array


@dataclass
class Edit:
    """Formats apply this to what they read, so whatever it does not name stays as it was."""

    changed: dict[str, Array] = field(default_factory=dict)
    added: dict[str, tuple[str, Array]] = field(default_factory=dict)  # biases, by their weight
    removed: set[str] = field(default_factory=set)
    moved: dict[str, str] = field(default_factory=dict)  # Keras layers, from path to path

    def apply(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Return the edited arrays in their old order, with each new bias after its weight."""
        result = {}
        for key, array in arrays.items():
            if key not in self.removed:
                path, separator, index = key.rpartition("/vars/")
                new_key = self.moved.get(path, path) + separator + index
                result[new_key] = self.changed.get(key, array)
            if key in self.added:
                result.update([self.added[key]])
        return result
