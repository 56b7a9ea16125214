"""PyTorch's tensors as arrays, and back. Importing this needs PyTorch.

The types that NumPy lacks have PyTorch's names in ml_dtypes, and cross as integers.
"""

import ml_dtypes
import numpy as np
import torch

from .errors import FoldError
from .floats import Array


def to_array(tensor: torch.Tensor) -> Array:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        raise FoldError("it holds a sparse tensor, or one of a subclass")
    if dtype := getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None):
        bits = getattr(torch, f"int{8 * tensor.element_size()}")
        return tensor.detach().view(bits).numpy(force=True).view(dtype)
    try:
        return tensor.numpy(force=True)
    except TypeError:
        raise FoldError(f"it holds {tensor.dtype}, so fold before quantizing") from None


def to_tensor(array: Array, *, copy: bool = True) -> torch.Tensor:
    """Return `array` as a tensor. Without `copy`, it must be neither read-only nor reversed."""
    if copy:
        array = np.array(array, order="C")
    if array.dtype.type.__module__ == "ml_dtypes":
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)
