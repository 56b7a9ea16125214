"""The layers. They inherit PyTorch's constructors and state, and replace only `forward`.

Pickled models name this module, which therefore must keep its name.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .._engine import checks
from ._autograd import Normalize
from ._functional import batch_norm
from ._synchronized import SharedStatistics


class Norm(_BatchNorm):
    """The `forward` of all of numbn's layers."""

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        mean, var, momentum = self.running_mean, self.running_var, self.momentum
        if self.training and not self.track_running_stats:
            mean = var = None
        elif self.training and (batches := self.num_batches_tracked) is not None:
            batches.add_(1)
            if momentum is None:
                momentum = 1.0 / float(batches)
        return self._normalize(input, mean, var, momentum or 0.0)

    def _normalize(self, x: Tensor, mean: Any, var: Any, momentum: float) -> Tensor:
        training = self.training or (mean is None and var is None)
        return batch_norm(x, mean, var, self.weight, self.bias, training, momentum, self.eps)


class BatchNorm1d(Norm, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on numbn's kernels."""


class BatchNorm2d(Norm, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on numbn's kernels."""


class BatchNorm3d(Norm, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on numbn's kernels."""


class SyncBatchNorm(Norm):
    """A batch norm over the batches of all the processes in a group, on the CPU or on CUDA.

    It takes the arguments of `torch.nn.SyncBatchNorm`. It is no subclass of that, since
    DistributedDataParallel refuses those on the CPU.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        **options: bool,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **options
        )
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        nn.SyncBatchNorm._check_input_dim(self, input)  # type: ignore[arg-type]
        nn.SyncBatchNorm._check_non_zero_input_channels(self, input)  # type: ignore[arg-type]

    def _normalize(self, x: Tensor, mean: Any, var: Any, momentum: float) -> Tensor:
        distributed = self.training and dist.is_available() and dist.is_initialized()
        if distributed and dist.get_world_size(self.process_group) > 1:
            return self._normalize_together(x, mean, var, momentum)
        return super()._normalize(x, mean, var, momentum)

    @torch.compiler.disable
    def _normalize_together(self, x: Tensor, mean: Any, var: Any, momentum: float) -> Tensor:
        if not (x.is_cpu or x.is_cuda):
            raise NotImplementedError(f"numbn synchronizes on the CPU and CUDA, not on {x.device}")
        for tensor in (self.weight, self.bias, mean, var):
            if tensor is not None and tensor.device != x.device:
                raise RuntimeError(f"the input is on {x.device}, and the layer on {tensor.device}")
        passes = SharedStatistics(checks.eps(self.eps), momentum, self.process_group)
        return Normalize.apply(passes, x, self.weight, self.bias, mean, var)
