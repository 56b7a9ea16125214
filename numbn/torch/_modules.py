"""The layers. They inherit PyTorch's constructors and state, and replace only `forward`.

Pickled models name this module, which therefore must keep its name.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .._engine import checks
from .._engine.checks import Activation
from . import _composed, _functional, _fusion
from ._autograd import Normalize
from ._calls import Call, Maybes


class Norm(_BatchNorm):
    """The `forward` of all of numbn's layers. The constructors are PyTorch's, and one keyword more.

    Args:
        activation: What follows the norm and the residual, as in `numbn.batch_norm`.
    """

    __constants__ = [*_BatchNorm.__constants__, "_activation", "_slope"]  # noqa: RUF012
    __jit_unused_properties__ = ["activation"]  # noqa: RUF012
    _activation, _slope = "", 0.0
    _is_synchronized = False

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: Activation = None,
        **options: bool,
    ) -> None:
        usual = num_features, eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(*usual, **options)
        if activation is not None:
            self.activation = activation

    @property
    def activation(self) -> Activation:
        return checks.activation_as_given(self._activation or None, self._slope)

    @activation.setter
    def activation(self, value: Activation) -> None:
        name, self._slope = checks.activation(value)
        self._activation = name or ""

    def extra_repr(self) -> str:
        return super().extra_repr() + f", activation={self.activation!r}" * bool(self._activation)

    def forward(
        self, input: Tensor, residual: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Normalize the input, with a `residual` and a `mask` as in `numbn.torch.batch_norm`."""
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a bare test)
            if isinstance(input, fx.Proxy) and _is_leaf(self, input.tracer):
                return _as_leaf(self, input, residual=residual, mask=mask)
        self._check_input_dim(input)
        momentum = 0.0 if self.momentum is None else self.momentum
        if self.training and self.track_running_stats:
            batches = self.num_batches_tracked
            if batches is not None:
                batches.add_(1)
                if self.momentum is None:
                    momentum = 1.0 / float(batches)
        keeps_running = self.track_running_stats or not self.training
        mean = self.running_mean if keeps_running else None
        var = self.running_var if keeps_running else None
        training = self.training or (mean is None and var is None)

        gamma, beta, eps = self.weight, self.bias, self.eps
        name, slope = self._activation, self._slope
        if not torch.jit.is_scripting():
            tensors = input, gamma, beta, mean, var, residual, mask
            return normalize_in(self, tensors, training, momentum, eps, name or None, slope)
        return _composed.by_pytorch(
            input, mean, var, gamma, beta, training, momentum, eps, name, slope, residual, mask
        )


def _is_leaf(norm: nn.Module, tracer: Any) -> bool:
    """torch.fx takes only the modules of torch.nn for leaves. So these record their own calls."""
    is_part = isinstance(tracer, fx.Tracer) and tracer.root is not norm
    return is_part and not hasattr(tracer, "opens_norms")


def _as_leaf(norm: nn.Module, input: Any, **others: Any) -> Tensor:
    given = {name: value for name, value in others.items() if value is not None}
    return input.tracer.create_proxy(
        "call_module", input.tracer.path_of_module(norm), (input,), given
    )


def normalize_in(
    norm: Any,
    tensors: Maybes,
    training: bool,
    momentum: float,
    eps: float,
    activation: str | None = None,
    slope: float = 0.0,
) -> Tensor:
    """What a converted module does in place of `F.batch_norm`."""
    options = training, momentum, eps, activation, slope
    if norm._is_synchronized and norm.training and dist.is_available() and dist.is_initialized():  # noqa: SIM102
        if dist.get_world_size(norm.process_group) > 1:
            return _normalize_together(norm.process_group, tensors, *options)
    if not torch.compiler.is_dynamo_compiling() and _fusion.SITES in norm.__dict__:  # noqa: SIM102
        if (pending := _fusion.start(norm, tensors, training, momentum, eps)) is not None:
            return pending
    return _functional.normalize(tensors, *options)


@torch.compiler.disable
def _normalize_together(
    group: Any,
    tensors: Any,
    training: bool,
    momentum: float,
    eps: float,
    activation: str | None,
    slope: float,
) -> Tensor:
    x, *others, residual, mask = tensors
    if not _functional.is_on_a_device_of_ours(x):
        raise NotImplementedError(f"numbn synchronizes on the CPU and CUDA, not on {x.device}")
    _functional.check_additions(tensors)
    for tensor in (*others, residual, mask):
        if tensor is not None and tensor.device != x.device:
            raise RuntimeError(f"the input is on {x.device}, and the layer on {tensor.device}")
    flags = residual is not None, mask is not None
    call = Call(training, checks.eps(eps), 1.0 - momentum, activation, slope, *flags)
    group = (group or dist.group.WORLD) if training else None
    return Normalize.apply(call._replace(group=group), *tensors)[0]


class BatchNorm1d(Norm, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on numbn's kernels, with its arguments and its state dict.

    It also takes `activation=`, and a call `residual=` and `mask=`, as in `batch_norm`.
    """


class BatchNorm2d(Norm, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on numbn's kernels, with its arguments and its state dict.

    It also takes `activation=`, and a call `residual=` and `mask=`, as in `batch_norm`.
    """


class BatchNorm3d(Norm, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on numbn's kernels, with its arguments and its state dict.

    It also takes `activation=`, and a call `residual=` and `mask=`, as in `batch_norm`.
    """


class SyncBatchNorm(Norm):
    """A batch norm over the batches of all the processes in a group, on the CPU or on CUDA.

    It takes the arguments of `torch.nn.SyncBatchNorm`, and `activation=`. It is no subclass of
    that, since DistributedDataParallel refuses those on the CPU.

    - The group is gloo's for the CPU and NCCL's for CUDA; only gloo has been tested. Other devices
      raise `NotImplementedError`, and so does a third derivative.
    - Each pass takes a collective, so every process must run the same passes. Under `torch.compile`
      that breaks the graph.
    - Shards may differ in size, and may be empty. If a process dies, the others raise within the
      group's timeout.
    - The gradients of the weight and bias are each process's own share, which
      DistributedDataParallel averages.
    - A lazy norm takes this class at its first call, which is not synchronized.
    """

    _is_synchronized = True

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
        **options: Any,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **options
        )
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        nn.SyncBatchNorm._check_input_dim(self, input)  # type: ignore[arg-type]
        nn.SyncBatchNorm._check_non_zero_input_channels(self, input)  # type: ignore[arg-type]
