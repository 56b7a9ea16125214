"""Batch normalization in Numba, and exact folding of it into weights.

Every name is imported on first use, so a program that only folds never imports Numba.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._functional import (
        batch_norm,
        batch_norm_backward,
        batch_norm_double_backward,
        batch_norm_forward,
        fixed_batch_norm,
        fixed_batch_norm_backward,
        fixed_batch_norm_double_backward,
        moments,
    )
    from ._layer import BatchNorm
    from ._results import (
        FixedGradients,
        FixedSecondOrderGradients,
        Gradients,
        Moments,
        SecondOrderGradients,
        Stats,
    )

__version__ = "0.1.0"
__all__ = [
    "BatchNorm",
    "FixedGradients",
    "FixedSecondOrderGradients",
    "Gradients",
    "Moments",
    "SecondOrderGradients",
    "Stats",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_double_backward",
    "batch_norm_forward",
    "fixed_batch_norm",
    "fixed_batch_norm_backward",
    "fixed_batch_norm_double_backward",
    "moments",
]


def __getattr__(name: str) -> Any:
    if name in ("fold", "graph", "torch"):
        return importlib.import_module(f".{name}", __name__)
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "._layer" if name == "BatchNorm" else "._functional"
    value = globals()[name] = getattr(importlib.import_module(home, __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
