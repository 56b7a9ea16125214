"""PyTorch's batch norm layers on numbn's kernels, and folding of live models."""

from .._common import require

require("torch", extra="torch", purpose="numbn.torch")

from . import _quantization  # noqa: E402
from ._convert import convert, revert  # noqa: E402
from ._folding import fold, fold_in_place, load_folded, plan  # noqa: E402
from ._functional import batch_norm  # noqa: E402
from ._modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm  # noqa: E402
from ._recompute import recompute  # noqa: E402
from ._report import report  # noqa: E402

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "SyncBatchNorm",
    "batch_norm",
    "convert",
    "fold",
    "fold_in_place",
    "load_folded",
    "plan",
    "recompute",
    "report",
    "revert",
]

_quantization.register()
