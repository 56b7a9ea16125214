"""`batch_norm`, and which way each call of it takes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._engine import Plan, checks
from .._engine.checks import Activation
from . import _calls, _composed, _passes, _recompute
from ._autograd import Normalize, record
from ._calls import PLAIN, Call, Maybe, Maybes

# For each type of input, the types that PyTorch allows its parameters.
_PARAMETER_TYPES = {
    torch.float32: (torch.float32,),
    torch.float64: (torch.float64,),
    torch.float16: (torch.float32, torch.float16),
    torch.bfloat16: (torch.float32, torch.bfloat16),
}
_IS_ROCM = torch.version.hip is not None  # whose tensors also say `is_cuda`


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
    name, slope = checks.activation(activation)
    return normalize(tensors, training, momentum, eps, name, slope)


def normalize(
    tensors: Maybes,
    training: bool,
    momentum: float,
    eps: float,
    activation: str | None,
    slope: float,
) -> Tensor:
    """Of the leaves and the mask."""
    *_, residual, mask = tensors
    is_compiling = torch.compiler.is_dynamo_compiling()
    is_watched = _is_exporting() if is_compiling else _calls.is_watched()
    if not is_watched and settings_suit(training, momentum, eps):
        flags = residual is not None, mask is not None
        call = Call(bool(training), eps, 1.0 - momentum, activation, slope, *flags)
        if not is_compiling and (plan := eager_plan(call, tensors)):
            return recorded(call, functools.partial(run_plan, plan, call, tensors), tensors)
        is_recorded = not is_compiling and _calls.is_being_recorded()
        if check_additions(tensors) and not is_recorded and _tensors_suit(call, tensors):
            return _differentiable(tuple(call), *tensors)
    return _by_pytorch(tensors, training, momentum, eps, activation, slope)


def _by_pytorch(
    tensors: Any,
    training: bool,
    momentum: float,
    eps: float,
    activation: str | None,
    slope: float,
    spelled_out: bool = False,
) -> Tensor:
    x, gamma, beta, mean, var, residual, mask = tensors
    options = training, momentum, eps, activation or "", slope
    return _composed.by_pytorch(x, mean, var, gamma, beta, *options, residual, mask, spelled_out)


@torch.compiler.allow_in_graph
def _differentiable(options: tuple[Any, ...], *tensors: Maybe) -> Tensor:
    """The way that every transform can follow, and that `torch.compile` takes as one node."""
    call = Call(*options)
    if not _calls.has_nested_tangents():
        return Normalize.apply(call, *tensors)[0]
    settings = call.training, 1.0 - call.decay, call.eps, call.activation, call.slope
    return _by_pytorch(tensors, *settings, spelled_out=True)


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Asked from outside the compiler, which in some releases always says yes."""
    return torch.compiler.is_exporting()


def eager_plan(call: Call, tensors: Maybes) -> Plan | None:
    """The plan of a call that can go straight to the kernels. It looks at each tensor once."""
    if not _calls.is_eager() or type(tensors[0]) not in PLAIN:
        return None
    try:
        forms = [None if tensor is None else _passes.form_of(tensor) for tensor in tensors]
    except (RuntimeError, AttributeError, TypeError):  # no strides, no memory, or no tensor
        return None
    key = call.training, call.activation, *forms
    if (plan := _passes.plans.get(key, ...)) is not ...:
        return plan
    is_stored = all(form[-1] for form in filter(None, forms))
    if not (check_additions(tensors) and is_stored and _tensors_suit(call, tensors)):
        return _passes.remember(key, None)
    row, named = _passes.forward_row(call), _passes.forward_arguments(call, *tensors)
    return _passes.remember(key, _passes.plan_of(row, row.pick_arguments(named)))


def run_plan(plan: Plan, call: Call, tensors: Maybes) -> tuple[Tensor, Maybe]:
    """y, and the statistics."""
    named = _passes.forward_arguments(call, *tensors)
    found = plan.run(plan.operation.pick_arguments(named), named)
    return found["y"], found.get("stats")


def recorded(
    call: Call, make: Callable[[], tuple[Tensor, Maybe]], tensors: Maybes, apply: Any = record
) -> Tensor:
    """The y that `make` gives, as autograd's result of this call."""
    if not (torch.is_grad_enabled() or torch._C._autograd._profiler_enabled()):
        return make()[0]
    if _recompute.context.recipes is not None and torch.is_grad_enabled():
        make = functools.partial(_recompute.remembering, call, make, tensors)
    return apply(call, make, *tensors)


def settings_suit(training: bool, momentum: float, eps: float) -> bool:
    are_numbers = isinstance(momentum, float | int) and isinstance(eps, float | int)
    return are_numbers and isinstance(training, int) and (eps > 0 if training else eps >= 0)


def check_additions(tensors: Maybes) -> bool:
    """PyTorch would broadcast a residual or a mask of the wrong shape. False if x is no batch."""
    x, *_, residual, mask = tensors
    if not isinstance(x, Tensor) or x.is_nested or x.ndim < 2:
        return False
    for name, tensor in (("residual", residual), ("mask", mask)):
        if not (tensor is None or isinstance(tensor, Tensor)):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if residual is not None and residual.shape != x.shape:
        shapes = tuple(residual.shape), tuple(x.shape)
        raise ValueError("residual has shape {}, but the input has shape {}".format(*shapes))
    if mask is not None:
        checks.mask_type(mask.dtype, not (mask.is_floating_point() or mask.is_complex()))
        checks.mask_shape(tuple(mask.shape), tuple(x.shape), (1,))
    return True


def is_on_a_device_of_ours(x: Tensor) -> bool:
    return x.is_cpu or (x.is_cuda and not _IS_ROCM)


def _tensors_suit(call: Call, tensors: Maybes) -> bool:
    x, gamma, beta, mean, var, residual, _ = tensors
    assert x is not None
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN or tensor.layout != torch.strided or tensor.device != x.device
        ):
            return False
    if not is_on_a_device_of_ours(x) or not (allowed := _PARAMETER_TYPES.get(x.dtype)):
        return False
    for tensor in (mean, var, gamma, beta):
        if tensor is not None:
            if tensor.dtype not in allowed or tensor.shape != (x.shape[1],):
                return False
            allowed = (tensor.dtype,)
    if (mean is None) != (var is None) or (residual is not None and residual.dtype != x.dtype):
        return False
    return x.numel() > x.shape[1] if call.training else mean is not None and x.numel() > 0
