"""The `forward` of every converted norm, and numbn's own layers, which have the same one.

Models that earlier releases pickled name this module, which therefore must keep its name.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx, nn
from torch.compiler import is_dynamo_compiling

from .._engine import checks
from .._engine.checks import Activation
from . import _composed, _devices, _family, _functional, _private
from ._autograd import Normalize
from ._calls import Call
from ._functional import NO_ACTIVATION, Activated, Tensors
from ._private import BUFFERS, PARAMETERS

# The attribute of a converted norm that takes its statistics over all processes.
IS_SYNCHRONIZED = "_is_synchronized"
_AFFINE, _RUNNING = {"weight", "bias"}, {"running_mean", "running_var", "num_batches_tracked"}
_TENSORS = *_AFFINE, *_RUNNING
_OPTIONS = "renorm", "ghost", "allow_single"


def forward(
    self: Any, input: Tensor, residual: Tensor | None = None, mask: Tensor | None = None
) -> Tensor:
    """Normalize the input, with a `residual` and a `mask` as in `numbn.torch.batch_norm`."""
    if not torch.jit.is_scripting():
        return _called(self, input, residual, mask)
    self._check_input_dim(input)
    if self.training and getattr(self, "_has_options", False):
        raise RuntimeError("TorchScript cannot train a norm with renorm, ghost or allow_single")
    mean, var, training, momentum = _begin(
        self.training,
        self.track_running_stats,
        self.momentum,
        self.running_mean,
        self.running_var,
        self.num_batches_tracked,
    )
    name, slope = getattr(self, "_activation", ""), getattr(self, "_slope", 0.0)
    gamma, beta, eps = self.weight, self.bias, self.eps
    return _composed.by_pytorch(
        input, mean, var, gamma, beta, training, momentum, eps, name, slope, residual, mask
    )


# TorchScript would read an annotation of `self` as a type of its own.
del forward.__annotations__["self"]
USUAL_FORWARDS = _private.BatchNorm.forward, nn.SyncBatchNorm.forward, forward


def _begin(
    training: bool,
    tracks: bool,
    momentum: float | None,
    mean: Tensor | None,
    var: Tensor | None,
    batches: Tensor | None,
) -> tuple[Tensor | None, Tensor | None, bool, float]:
    """Count the batch as PyTorch does, and return the arguments that it gives `F.batch_norm`."""
    if training and not tracks:
        return None, None, True, 0.0
    if training and batches is not None:
        batches.add_(1)
        if momentum is None:
            return mean, var, True, 1.0 / float(batches)
    uses_batch = training or (mean is None and var is None)
    return mean, var, uses_batch, 0.0 if momentum is None else momentum


def _called(norm: Any, input: Any, residual: Any, mask: Any) -> Any:
    if isinstance(input, fx.Proxy) and _is_leaf(norm, input.tracer):
        given = {k: v for k, v in (("residual", residual), ("mask", mask)) if v is not None}
        path = input.tracer.path_of_module(norm)  # type: ignore[attr-defined]
        return input.tracer.create_proxy("call_module", path, (input,), given)
    if isinstance(norm, Norm):
        return run(norm, (norm._activation or None, norm._slope), False, input, residual, mask)
    if type(norm).forward not in USUAL_FORWARDS:  # its class has been changed since `convert`
        return type(norm).forward(norm, input, *[t for t in (residual, mask) if t is not None])
    return run(norm, NO_ACTIVATION, False, input, residual, mask)


def _is_leaf(norm: nn.Module, tracer: Any) -> bool:
    """torch.fx takes only the modules of torch.nn for leaves. So others record their own calls."""
    return isinstance(tracer, fx.Tracer) and tracer.root is not norm


def run(
    norm: Any,
    activation: Activated,
    is_direct: bool,
    input: Tensor,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Do what PyTorch's `forward` does, and then the activation."""
    norm._check_input_dim(input)
    stored = norm.__dict__
    parameters, buffers = stored[PARAMETERS], stored[BUFFERS]
    # `Module.__getattr__` takes as long as a small batch does. But tracers listen to it, and only
    # it finds the tensors of a norm that is parametrized, pruned, a replica or of another class.
    if (
        (is_direct or (type(input) is Tensor and not is_dynamo_compiling()))
        and type(norm) in _KNOWN
        and parameters.keys() == _AFFINE
        and buffers.keys() == _RUNNING
        and stored.keys().isdisjoint(_TENSORS)
    ):
        gamma, beta = parameters["weight"], parameters["bias"]
        state = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
    else:
        gamma, beta = norm.weight, norm.bias
        state = norm.running_mean, norm.running_var, norm.num_batches_tracked
    if stored.get("_has_options"):
        return _run_with_options(norm, (input, gamma, beta, *state[:2], residual, mask), activation)
    mean, var, training, momentum = _begin(
        norm.training, norm.track_running_stats, norm.momentum, *state
    )
    tensors = input, gamma, beta, mean, var, residual, mask
    return normalize_in(norm, tensors, training, momentum, norm.eps, activation, is_direct)


def _run_with_options(norm: Any, tensors: Tensors, activation: Activated) -> Tensor:
    """`run` for one of numbn's own layers that has `renorm`, `ghost` or `allow_single`."""
    x, gamma, beta, mean, var, residual, mask = tensors
    norm._check_options(norm.renorm, norm.allow_single)
    if is_sharing(norm):
        raise NotImplementedError("a synchronized norm takes no renorm, ghost or allow_single")
    training = norm.training
    if training and norm.allow_single:
        _functional.check_additions(x, residual, mask)
        positions = x[:, :1]
        count = (
            positions.numel()
            if mask is None
            else int(_composed.with_channel_axis(mask, x).expand_as(positions).sum())
        )
        training = count != 1
    state = mean, var, norm.num_batches_tracked
    mean, var, training, momentum = _begin(
        training, norm.track_running_stats, norm.momentum, *state
    )
    tensors = x, gamma, beta, mean, var, residual, mask
    if not (training and (norm.renorm or norm.ghost)):
        return normalize_in(norm, tensors, training, momentum, norm.eps, activation, False)
    options = norm.renorm, norm.ghost, norm.momentum is None
    return _family.normalize(tensors, momentum, norm.eps, activation, *options)


def normalize_in(
    norm: Any,
    tensors: Tensors,
    training: bool,
    momentum: float,
    eps: float,
    activation: Activated,
    is_direct: bool,
) -> Tensor:
    """Do for `norm` what `F.batch_norm` does, and then the activation."""
    is_average = norm.momentum is None and training and tensors[3] is not None
    batches = norm.num_batches_tracked if is_average else None
    if not is_direct:  # a fused call is direct, and is never synchronized
        if training and is_sharing(norm):
            arguments = tensors, momentum, eps, activation
            return _normalize_together(norm.process_group, batches, *arguments)
        if is_dynamo_compiling() and not isinstance(norm, Norm):
            # The compiler fuses PyTorch's operator with its neighbours, and cannot see into ours.
            _functional.check_additions(tensors[0], *tensors[-2:])
            return _functional.by_pytorch(tensors, training, momentum, eps, activation)
    return _functional.normalize(tensors, training, momentum, eps, activation, is_direct, batches)


def is_sharing(norm: Any) -> bool:
    """Return whether a call of `norm` now takes its statistics over several processes."""
    is_synchronized = isinstance(norm, _SYNCHRONIZED) or IS_SYNCHRONIZED in norm.__dict__
    if not (is_synchronized and norm.training and dist.is_available()):
        return False
    return dist.is_initialized() and dist.get_world_size(norm.process_group) > 1


@torch.compiler.disable
def _normalize_together(
    group: Any, batches: Any, tensors: Tensors, momentum: float, eps: float, activation: Activated
) -> Tensor:
    x, gamma, beta, mean, var, residual, mask = tensors
    group = group or dist.group.WORLD
    _functional.check_additions(x, residual, mask)
    if not x.is_cpu and _devices.leaves_to_pytorch(x, is_worthwhile=True):
        if mask is not None or x.is_meta:
            raise NotImplementedError(f"numbn synchronizes on the CPU and CUDA, not on {x.device}")
        shared = eps, momentum, group, dist.get_world_size(group)
        z = _private.synchronize_by_pytorch(x, gamma, beta, mean, var, *shared)
        z = z if residual is None else z + residual
        return _composed.activate(z, activation[0] or "", activation[1])
    for tensor in tensors:
        if tensor is not None and tensor.device != x.device:
            raise RuntimeError(f"the input is on {x.device}, and the layer on {tensor.device}")
    if any(each is not None and each.shape != x.shape[1:2] for each in (gamma, beta, mean, var)):
        raise RuntimeError(f"the input has {x.shape[1]} channels, which the layer has not")

    def together(tensors: Tensors, _: bool, momentum: float, *__: Any) -> Tensor:
        flags = residual is not None, mask is not None
        call = Call(True, checks.eps(eps), 1.0 - momentum, *activation, *flags, group)
        return Normalize.apply(call, *tensors)[0]

    if batches is None:
        return together(tensors, True, momentum)
    return _functional.averaging(together, tensors, momentum, eps, activation, batches)


class Norm(_private.BatchNorm):
    """The base of numbn's own layers. The constructors are PyTorch's, with more keywords.

    Args:
        activation: What follows the norm and the residual, as in `numbn.batch_norm`. Tools that
            rebuild norms, such as `convert_sync_batchnorm`, drop it: use `convert(sync=True)`.
        renorm: `(r_max, d_max)` for batch renormalization, as in `numbn.batch_norm`. A schedule may
            set the attribute at any step.
        ghost: The size of the ghost batches, as in `numbn.batch_norm`.
        allow_single: Whether a training batch with one value per channel is normalized by the
            running statistics, which it leaves alone.
    """

    __constants__ = [*_private.BatchNorm.__constants__, "_activation", "_slope", "_has_options"]  # noqa: RUF012
    __jit_unused_properties__ = ["activation", "renorm", "ghost", "allow_single"]  # noqa: RUF012
    _activation, _slope = "", 0.0
    _has_options = False
    forward = forward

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
        renorm: tuple[float, float] | None = None,
        ghost: int | None = None,
        allow_single: bool = False,
        **options: bool,
    ) -> None:
        usual = num_features, eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(*usual, **options)
        if activation is not None:
            self.activation = activation
        if renorm is not None or ghost is not None or allow_single:
            self._set_options(renorm=renorm, ghost=ghost, allow_single=allow_single)

    def _set_options(self, **changes: Any) -> None:
        options = {name: getattr(self, name) for name in _OPTIONS} | changes
        renorm, ghost = checks.renorm(options["renorm"]), checks.ghost(options["ghost"])
        self._check_options(renorm, options["allow_single"])
        self._renorm, self._ghost, self._allow_single = renorm, ghost, bool(options["allow_single"])
        self._has_options = bool(renorm or ghost or self._allow_single)

    def _check_options(self, renorm: Any, allow_single: bool) -> None:
        if (renorm or allow_single) and (self.running_mean is None or not self.track_running_stats):
            name = "renorm" if renorm else "allow_single"
            raise ValueError(
                f"{name} needs running statistics, so track_running_stats must be True"
            )

    @property
    def renorm(self) -> tuple[float, float] | None:
        return self.__dict__.get("_renorm")

    @renorm.setter
    def renorm(self, value: tuple[float, float] | None) -> None:
        self._set_options(renorm=value)

    @property
    def ghost(self) -> int | None:
        return self.__dict__.get("_ghost")

    @ghost.setter
    def ghost(self, value: int | None) -> None:
        self._set_options(ghost=value)

    @property
    def allow_single(self) -> bool:
        return self.__dict__.get("_allow_single", False)

    @allow_single.setter
    def allow_single(self, value: bool) -> None:
        self._set_options(allow_single=value)

    @property
    def activation(self) -> Activation:
        return checks.activation_as_given(self._activation or None, self._slope)

    @activation.setter
    def activation(self, value: Activation) -> None:
        name, self._slope = checks.activation(value)
        self._activation = name or ""

    def extra_repr(self) -> str:
        own = [
            f", {name}={value!r}"
            for name in ("activation", *_OPTIONS)
            if (value := getattr(self, name))
        ]
        return super().extra_repr() + "".join(own)


class BatchNorm1d(Norm, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on numbn's kernels, with its arguments and its state dict.

    It also takes `activation=`, `renorm=`, `ghost=` and `allow_single=`, as `numbn.BatchNorm` does,
    and a call takes `residual=` and `mask=`. PyTorch's `convert_sync_batchnorm` would drop those
    options: use `convert(model, sync=True)` instead, which keeps the activation.
    """

    __module__ = "numbn.torch"


class BatchNorm2d(Norm, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on numbn's kernels, with its arguments and its state dict.

    It also takes `activation=`, `renorm=`, `ghost=` and `allow_single=`, as `numbn.BatchNorm` does,
    and a call takes `residual=` and `mask=`. PyTorch's `convert_sync_batchnorm` would drop those
    options: use `convert(model, sync=True)` instead, which keeps the activation.
    """

    __module__ = "numbn.torch"


class BatchNorm3d(Norm, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on numbn's kernels, with its arguments and its state dict.

    It also takes `activation=`, `renorm=`, `ghost=` and `allow_single=`, as `numbn.BatchNorm` does,
    and a call takes `residual=` and `mask=`. PyTorch's `convert_sync_batchnorm` would drop those
    options: use `convert(model, sync=True)` instead, which keeps the activation.
    """

    __module__ = "numbn.torch"


class SyncBatchNorm(Norm):
    """A batch norm over the batches of all the processes in a group, on the CPU or on CUDA.

    It takes the arguments of `torch.nn.SyncBatchNorm`, and `activation=`. It is no subclass of
    that, since DistributedDataParallel refuses those on the CPU.

    - The group is gloo's for the CPU and NCCL's for CUDA; only gloo has been tested. Other devices
      use PyTorch's synchronization, without masks. A third derivative raises `NotImplementedError`.
    - Each pass takes a collective, so every process must run the same passes. Under `torch.compile`
      that breaks the graph.
    - Shards may differ in size, and may be empty. If a process dies, the others raise within the
      group's timeout.
    - The gradients of the weight and bias are each process's own share, which
      DistributedDataParallel averages.
    """

    __module__ = "numbn.torch"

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
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")


_SYNCHRONIZED = SyncBatchNorm, nn.SyncBatchNorm
_KNOWN = {BatchNorm1d, BatchNorm2d, BatchNorm3d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d}
