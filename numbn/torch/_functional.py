"""`batch_norm`, and which path each call of it takes."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._engine import checks
from .._engine.checks import Activation
from .._engine.gpu_support import GpuKernelError
from . import _composed, _devices, _passes, _private, _usual
from ._autograd import Normalize, apply_direct, apply_frozen
from ._calls import PLAIN_TENSORS, Call
from ._private import has_storage, is_direct, is_profiling
from ._recompute import pack

# An activation's name and slope.
Activated = tuple[str | None, float]
NO_ACTIVATION: Activated = None, 0.0
# A call's x, gamma, beta, mean, var, residual and mask.
Tensors = tuple[Any, ...]

# For each type of input, the types that PyTorch allows its parameters.
_PARAMETER_TYPES = {
    torch.float32: (torch.float32,),
    torch.float64: (torch.float64,),
    torch.float16: (torch.float32, torch.float16),
    torch.bfloat16: (torch.float32, torch.bfloat16),
}
_NUMBERS = float, int


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, on numbn's kernels. `momentum` has PyTorch's meaning.

    A call that the kernels cannot take goes to PyTorch, which runs it or raises its own error:
    wrong arguments, other devices, tensor subclasses, tracing and export.

    Args:
        activation: What follows the norm and the residual, as in `numbn.batch_norm`.
        residual: Added before the activation. It has the input's shape.
        mask: True or nonzero where a position counts. Elsewhere the result is 0. Its shape is the
            input's without axis 1, or the input's with 1 there and on any axis to broadcast over.
    """
    tensors = input, weight, bias, running_mean, running_var, residual, mask
    return normalize(tensors, training, momentum, eps, checks.activation(activation))


def normalize(
    tensors: Tensors,
    training: bool,
    momentum: float,
    eps: float,
    activation: Activated,
    is_known_direct: bool = False,
    batches: Tensor | None = None,
) -> Tensor:
    """Normalize by the fastest path that can serve this call.

    Args:
        is_known_direct: Whether the caller has already found `is_direct` to be true.
        batches: The count of batches, if the running statistics are a plain average over them.
    """
    x, gamma, beta, mean, var, residual, mask = tensors
    direct = is_known_direct or (not is_dynamo_compiling() and is_direct(pack))
    if residual is not None or mask is not None:
        check_additions(x, residual, mask)
    elif direct and batches is None:
        y = _usual.normalize(x, gamma, beta, mean, var, training, momentum, eps, activation)
        if y is not None:
            return y
    if not ((direct or _may_use_kernels()) and suits(tensors, training, momentum, eps, direct)):
        return by_pytorch(tensors, training, momentum, eps, activation)
    if batches is not None:
        return averaging(normalize, tensors, momentum, eps, activation, batches)

    has_residual, has_mask = residual is not None, mask is not None
    call = Call(training, eps, 1.0 - momentum, *activation, has_residual, has_mask)
    apply: Any = apply_direct if direct else _transformable
    if not torch.is_grad_enabled():
        apply = None if direct and not is_profiling() else apply
    elif not training:
        if direct and not saves_input(tensors, activation):
            apply = apply_frozen if x.requires_grad or has_residual else None
        elif call.activation:  # its gradient needs these as they are now, and they may move
            beta, mean, var = (t if t is None else t.clone() for t in (beta, mean, var))
            tensors = x, gamma, beta, mean, var, residual, mask
    try:
        return apply(call, *tensors) if apply else _passes.forward(call, *tensors)[0]  # type: ignore[return-value]
    except GpuKernelError as error:
        _devices.give_up(error)
    return by_pytorch(tensors, training, momentum, eps, activation)


def saves_input(tensors: Tensors, activation: Activated) -> bool:
    """Return whether the gradients of a call with given statistics depend on x."""
    (_, *per_channel, _, mask), (name, slope) = tensors, activation
    is_straight = name in (None, "relu", "relu6") or (name == "leaky_relu" and slope >= 0)
    is_learning = any(each is not None and each.requires_grad for each in per_channel)
    return is_learning or mask is not None or not is_straight


def averaging(
    run: Any, tensors: Tensors, momentum: float, eps: float, activation: Activated, batches: Tensor
) -> Tensor:
    """Train with running statistics that are a plain average, as with `momentum=None`.

    The kernels skip a channel that has no finite statistics, but all channels share one count. So
    a batch that all skip is not counted, and otherwise a channel that skips becomes NaN.
    """
    x, gamma, beta, mean, var, residual, mask = tensors
    own = torch.zeros_like(mean), torch.full_like(var, -1)
    y = run((x, gamma, beta, *own, residual, mask), True, 1.0, eps, activation)
    is_counted = ~(own[1] < 0)
    counts = is_counted.any()
    for running, new in zip((mean, var), own, strict=True):
        moved = running.lerp(torch.where(is_counted, new, torch.nan), momentum)
        # PyTorch moves them without a new version, so an earlier call's backward pass still runs.
        target = running.data if not is_dynamo_compiling() and _private.is_eager() else running
        target.copy_(torch.where(counts, moved, running))
    batches.sub_((~counts).long())
    return y


def by_pytorch(
    tensors: Tensors,
    training: bool,
    momentum: float,
    eps: float,
    activation: Activated,
    spelled_out: bool = False,
) -> Tensor:
    x, gamma, beta, mean, var, residual, mask = tensors
    options = training, momentum, eps, activation[0] or "", activation[1]
    return _composed.by_pytorch(x, mean, var, gamma, beta, *options, residual, mask, spelled_out)


def _transformable(call: Call, *tensors: Tensor | None) -> Tensor:
    return _as_one_node(tuple(call), *tensors)


@torch.compiler.allow_in_graph
def _as_one_node(options: tuple[Any, ...], *tensors: Tensor | None) -> Tensor:
    """Normalize in the way that every transform can follow. The compiler does not look inside."""
    call = Call(*options)
    if not _private.has_nested_tangents():
        return Normalize.apply(call, *tensors)[0]
    activation = call.activation, call.slope
    return by_pytorch(tensors, call.training, 1.0 - call.decay, call.eps, activation, True)


def _may_use_kernels() -> bool:
    """Return False where a graph is being made that must hold only PyTorch's own operators."""
    if is_dynamo_compiling():
        return not _is_exporting()
    return not (_private.is_watched() or _private.is_being_recorded())


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Ask from outside the compiler, which in some releases always says yes."""
    return torch.compiler.is_exporting()


def check_additions(x: Any, residual: Any, mask: Any) -> None:
    """Refuse a residual or a mask of the wrong shape, which PyTorch would broadcast."""
    if type(x) not in PLAIN_TENSORS or x.is_nested or x.ndim < 2 or torch.jit.is_tracing():
        return
    for name, tensor in (("residual", residual), ("mask", mask)):
        if not (tensor is None or isinstance(tensor, Tensor)):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if residual is not None and residual.shape != x.shape:
        shapes = tuple(residual.shape), tuple(x.shape)
        raise ValueError("residual has shape {}, but the input has shape {}".format(*shapes))
    if mask is not None:
        checks.mask_type(mask.dtype, not (mask.is_floating_point() or mask.is_complex()))
        checks.mask_shape(tuple(mask.shape), tuple(x.shape), (1,))


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided


def suits(tensors: Tensors, training: bool, momentum: float, eps: float, direct: bool) -> bool:
    """Return whether the kernels take this call. PyTorch runs any other, or raises its error."""
    x, gamma, beta, mean, var, residual, mask = tensors
    is_dense = has_storage if direct else _is_strided  # a transform's tensors have no storage
    if type(x) not in PLAIN_TENSORS or x.is_nested or x.ndim < 2 or not is_dense(x):
        return False
    if not (
        type(training) is bool and isinstance(momentum, _NUMBERS) and isinstance(eps, _NUMBERS)
    ):
        return False
    channels, device = x.shape[1], x.device
    shape, allowed = (channels,), _PARAMETER_TYPES.get(x.dtype)
    if not allowed or (mean is None) != (var is None):
        return False
    for tensor in (mean, var, gamma, beta):
        if tensor is not None:
            if (
                type(tensor) not in PLAIN_TENSORS
                or tensor.dtype not in allowed
                or tensor.shape != shape
            ):
                return False
            if tensor.device != device or not is_dense(tensor):
                return False
            allowed = (tensor.dtype,)
    for tensor in (residual, mask):
        if tensor is not None and (
            type(tensor) not in PLAIN_TENSORS or tensor.device != device or not is_dense(tensor)
        ):
            return False
    if residual is not None and residual.dtype != x.dtype:
        return False
    if not x.is_cpu and _devices.leaves_to_pytorch(x, is_worthwhile=mask is not None):
        return False
    if training:
        return eps > 0 and x.numel() > channels
    return eps >= 0 and mean is not None and x.numel() > 0
