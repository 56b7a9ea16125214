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
after `revert`. The tests run on PyTorch 2.13.

What folds
----------
The patterns, reasons and report are those of `numbn.graph`, without partial folds.

- **Layers:** `Conv1d` to `3d` with any padding mode, `ConvTranspose1d` to `3d`, `Linear`.
- **Norms:** PyTorch's, numbn's, their subclasses, and frozen ones. Each must be a module.
- **Concats and sums:** `cat`, `+`, `-`.
- **Pools, resizes and pads:** average and max pools, adaptive too; `mean`, `sum`, `amax`;
  `interpolate`, `Upsample`; `pad` and its modules.
- **Transparent:** `Identity`, dropout in evaluation mode, `flatten`, `unflatten`, `view(_as)`,
  `reshape(_as)`, `squeeze`, `unsqueeze`, `permute`, `transpose`, `contiguous`, `clone`.

The model's source code is read, in every method and along every branch. A fold holds for every
argument, and for every input that brings each layer the rank and type that the example did. So
`Linear` then `BatchNorm1d` folds for 2-D inputs only. It holds as long as nobody edits the model:
a setting such as `self.use_norm`, or one on a class or in a Python module, is taken as it is now,
unless the model's methods set it on the model.

The promise is about the model's methods. A fold changes what its layer returns, and so also what a
submodule that ends in that layer returns if you call it by itself. A norm at the end of a
submodule, such as a backbone, never moves into a layer outside it.

A layer that `torch.nn.utils.prune` has pruned folds, and its zeros stay. A norm stays if:

- It is in training mode, has `track_running_stats=False`, or the example did not reach it.
- It or its layer has hooks or a parametrization, or is compiled or exported.
- Any method uses a value between the two for something else, returns it or keeps it.
- Which value comes between the two depends on an input or an argument.
- A reshape between the two would put the channels elsewhere for another size, as `view(-1, 400)`
  would. `flatten(1)` and `view(x.size(0), -1)` do not.
- Something may change a tensor in place between it and the next layer.
- A method adds hooks to it or its layer, or finds modules by text, as `eval` and `attrgetter` do.
- One of their arrays is not in the state dict.
- It or its layer is called several times, and the calls do not fold alike.
- One of their tensors is tied or read by something else, or the code asks for the norm's class.
- Its own `forward` cannot be traced, or its calls differ in the arguments that they leave out.
- Code without source can reach it, as that of a class typed into `python -c` or the old prompt.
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
