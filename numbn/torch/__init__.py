"""PyTorch's batch norm layers on numbn's kernels, and folding of live models.

Where each call runs
--------------------
Whatever runs with `torch.nn`'s layer runs with these, and the outputs have its strides.

- **On numbn's kernels:** both orders of gradient, forward mode, `vmap`, `jvp`, `hvp` and their
  nestings, checkpointing, autocast and dispatch modes. CUDA tensors need the `cuda` extra.
- **On PyTorch's operator:** export, TorchScript, tracing, function modes, tensor subclasses, other
  devices and ROCm, and an empty batch. So are CUDA tensors that are too small to gain, and all of
  them if the kernels cannot run; `report` then says why.
- **On PyTorch's arithmetic:** third derivatives and beyond, forward mode within forward mode, and
  `is_grads_batched`.
- **Under `torch.compile`:** a converted norm is left to the compiler. numbn's own layers and
  `batch_norm` keep their kernels and their accuracy, as one opaque operator.

To `torch.fx` a layer is a leaf. Eager quantization takes converted norms, and numbn's own layers
after `revert`. PyTorch 2.13 and 2.11 are tested.

What folds
----------
The patterns, reasons and report are those of `numbn.graph`, without partial folds.

- **Layers:** `Conv1d` to `3d` with any padding mode, `ConvTranspose1d` to `3d`, `Linear`.
- **Norms:** PyTorch's, numbn's, their subclasses, and frozen ones. For `fold`, also `F.batch_norm`
  and `+ - * /` with a constant.
- **Concats and sums:** `cat`, `+`, `-`.
- **Pools, resizes and pads:** average and max pools, adaptive too; `mean`, `sum`, `amax`;
  `interpolate`, `Upsample`; `pad` and its modules.
- **Transparent:** `Identity`, dropout in evaluation mode, `flatten`, `unflatten`, `view(_as)`,
  `reshape(_as)`, `squeeze`, `unsqueeze`, `permute`, `transpose`, `contiguous`, `clone`.

Other inputs must have the example's ranks, and a reshape must put the channels where it did for the
example. So `Linear` then `BatchNorm1d` folds for 2-D inputs only. A norm also stays if:

- It is in training mode, or has `track_running_stats=False`.
- It or its layer has hooks or a parametrization, or is compiled. Pruning works by hooks.
- A tensor changes in place between it and the next layer, or a parameter changes as the model runs.
- With `fold`: a module around it has hooks or cannot be traced. The copy calls that one as it is.
- With `fold_in_place` and `plan`:
  - The example did not reach it, or its own `forward` cannot be traced.
  - It or its layer is called several times, and the calls do not fold alike.
  - One of their tensors is tied, or read by something else.
  - The model or a hook keeps a value on the way, as in `self.features = y`.
"""

from .._common import require

require("torch", extra="torch", purpose="numbn.torch")

from ._convert import convert, freeze, revert  # noqa: E402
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
    "freeze",
    "load_folded",
    "plan",
    "recompute",
    "report",
    "revert",
]
