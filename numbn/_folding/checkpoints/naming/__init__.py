"""Finding the layers and norms among named arrays, and guessing which belong together."""

from .candidates import NAMING_RULES
from .frameworks import FRAMEWORKS, take_inventory
from .modules import Arrays, Inventory, LayerKeys, ModuleKeys, NormKeys, split_last
from .renumbering import maybe_saved_last, renumbering

__all__ = [
    "FRAMEWORKS",
    "NAMING_RULES",
    "Arrays",
    "Inventory",
    "LayerKeys",
    "ModuleKeys",
    "NormKeys",
    "maybe_saved_last",
    "renumbering",
    "split_last",
    "take_inventory",
]
