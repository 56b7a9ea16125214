"""`batch_norm`, and which calls to it the kernels take."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from . import _compiled
from ._autograd import Normalize
from ._passes import BatchStatistics, GivenStatistics, Maybe

_PLAIN = (Tensor, torch.nn.Parameter)

# For each type of input, the types that PyTorch allows its parameters.
_PARAMETER_TYPES = {
    torch.float32: (torch.float32,),
    torch.float64: (torch.float64,),
    torch.float16: (torch.float32, torch.float16),
    torch.bfloat16: (torch.float32, torch.bfloat16),
}


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, on numbn's kernels. `momentum` has PyTorch's meaning.

    A call that the kernels cannot take goes to PyTorch, which runs it or raises its own error:
    wrong arguments, other devices, tensor subclasses, tracing and export.
    """
    arguments = input, running_mean, running_var, weight, bias, training, momentum, eps
    compiling = torch.compiler.is_compiling()
    if _is_recorded(compiling) or not _suits_kernels(*arguments):
        return torch.nn.functional.batch_norm(*arguments)
    tensors = input, weight, bias, running_mean, running_var
    if compiling:
        return _compiled.normalize(tensors, training, momentum, eps)
    passes = BatchStatistics(eps, momentum) if training else GivenStatistics(eps)
    return Normalize.apply(passes, *tensors)


def _is_recorded(compiling: bool) -> bool:
    """Is a tracer writing down PyTorch's operators, for a graph that will run without numbn?"""
    if compiling:
        return torch.compiler.is_exporting()
    if torch._C._is_torch_function_mode_enabled():
        return True
    return torch.jit.is_tracing() or is_in_torch_dispatch_mode()  # type: ignore[attr-defined]


def _suits_kernels(
    x: Tensor,
    mean: Maybe,
    var: Maybe,
    gamma: Maybe,
    beta: Maybe,
    training: bool,
    momentum: float,
    eps: float,
) -> bool:
    if type(x) not in _PLAIN or x.layout != torch.strided or x.is_nested or x.ndim < 2:
        return False
    if not (x.is_cpu or x.is_cuda) or not (allowed := _PARAMETER_TYPES.get(x.dtype)):
        return False
    device, channels = x.device, x.shape[1]
    for tensor in (mean, var, gamma, beta):
        if tensor is not None:
            if type(tensor) not in _PLAIN or tensor.dtype not in allowed:
                return False
            if tensor.shape != (channels,) or tensor.device != device or tensor.is_sparse:
                return False
            allowed = (tensor.dtype,)
    if not isinstance(momentum, float | int) or (mean is None) != (var is None):
        return False
    if training:
        return eps > 0 and x.numel() > channels
    return eps >= 0 and mean is not None
