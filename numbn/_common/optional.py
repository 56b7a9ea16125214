"""Packages that only some features need."""

import importlib
from types import ModuleType


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise an ImportError that names the extra of numbn that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or package).partition(".")[0] != package:
            raise  # it is installed, and one of its own dependencies is not
        raise ModuleNotFoundError(
            f"{purpose} needs the package {package}: pip install 'numbn[{extra}]'", name=package
        ) from None
