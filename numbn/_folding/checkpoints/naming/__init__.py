"""Finding the layers and norms among named arrays, and guessing which belong together."""

from .couples import NAMING_RULES
from .frameworks import FRAMEWORKS, take_inventory
from .keras import renumbering
from .modules import Arrays, Inventory, LayerKeys, ModuleKeys, NormKeys, as_arrays, split_last

__all__ = [
    "FRAMEWORKS",
    "NAMING_RULES",
    "Arrays",
    "Inventory",
    "LayerKeys",
    "ModuleKeys",
    "NormKeys",
    "as_arrays",
    "renumbering",
    "split_last",
    "take_inventory",
]
