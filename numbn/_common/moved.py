"""Pickles name a class by its module, so a module that has moved must still be found."""

import sys
from types import ModuleType


def formerly_in(module: str, *classes: type) -> None:
    """Let a pickle find `classes` in `module`. Call this while its parent package is imported."""
    alias = sys.modules[module] = ModuleType(module)
    vars(alias).update({cls.__name__: cls for cls in classes})
