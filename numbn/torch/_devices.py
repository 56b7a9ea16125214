"""Whether a call that is not on the CPU is left to PyTorch's operator, and why."""

import warnings

import torch
from torch import Tensor

from .._engine import gpu_support

_IS_ROCM = torch.version.hip is not None  # whose devices are also called "cuda"

_failures: list[str] = []  # of the GPU kernels in this process; after one, none is tried again


@torch.compiler.assume_constant_result
def why_left_to_pytorch(device_type: str) -> str | None:
    """Return why the kernels serve no tensor on this type of device, or None if they can."""
    if device_type == "cpu":
        return None
    if device_type != "cuda" or _IS_ROCM:
        return f"numbn has no kernels for {'ROCm' if device_type == 'cuda' else device_type}"
    return _failures[0] if _failures else gpu_support.why_unavailable()


def leaves_to_pytorch(x: Tensor, *, is_worthwhile: bool) -> bool:
    """Decide for an input that is not on the CPU.

    Args:
        is_worthwhile: Whether the kernels should serve even a small input, since PyTorch has no
            single operator for this call.
    """
    if not is_worthwhile and x.numel() * x.element_size() < gpu_support.SMALLEST_WORTHWHILE:
        return True
    reason = why_left_to_pytorch(x.device.type)
    if reason and x.is_cuda and not _IS_ROCM and not torch.compiler.is_dynamo_compiling():
        give_up(reason)
    return bool(reason)


def give_up(reason: Exception | str) -> None:
    """Leave all later calls on a GPU to PyTorch, and say so once."""
    if not _failures:
        _failures.append(str(reason))
        warnings.warn(f"numbn's layers use PyTorch's operator on the GPU: {reason}", stacklevel=2)
