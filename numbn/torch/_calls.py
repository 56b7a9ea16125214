"""One call of a norm: its options, and the order of its tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine.arrays.dense_tensors import PLAIN_TENSORS as PLAIN_TENSORS
from .._engine.maths import Fusion
from ._private import suggest_memory_format

OptionalTensors = tuple[Tensor | None, ...]

# The tensors that a norm is differentiated by. Gradients, cotangents and tangents go in this order.
LEAVES = "x", "gamma", "beta", "mean", "var", "residual"
# What a backward pass is given of the forward one.
SAVED = *LEAVES, "mask", "stats"


class Call(NamedTuple):
    """The options of a call. In training, its `mean` and `var` are the running statistics."""

    training: bool
    eps: float
    decay: float
    activation: str | None = None
    slope: float = 0.0
    has_residual: bool = False
    has_mask: bool = False
    group: Any = None  # the processes that share the batch, if there are several

    @property
    def saves_y(self) -> bool:
        """Whether y is saved instead of the residual. A ReLU needs no more, and y is held."""
        return self.has_residual and self.activation == "relu"

    @property
    def fusion(self) -> Fusion:
        return Fusion(self.activation, self.has_residual, self.has_mask, self.saves_y)

    @property
    def plain(self) -> "Call":
        """The same call without its residual and activation."""
        return self._replace(activation=None, has_residual=False)


def memory_format_of(x: Tensor) -> torch.memory_format:
    """Return the memory format that PyTorch's own operator gives its output."""
    if x.is_contiguous() or x.ndim not in (4, 5):
        return torch.contiguous_format
    last = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    return last if x.is_contiguous(memory_format=last) else suggest_memory_format(x)


def order_of(x: Tensor) -> tuple[int, ...]:
    is_last = memory_format_of(x) != torch.contiguous_format
    return (0, *range(2, x.ndim), 1) if is_last else tuple(range(x.ndim))
