"""One call of a norm: its options, its tensors, and what PyTorch is doing around it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from .._engine.maths import Fusion

Maybe = Tensor | None
Maybes = tuple[Maybe, ...]

# The tensors that a norm is differentiated by. Gradients, cotangents and tangents go in this order.
LEAVES = "x", "gamma", "beta", "mean", "var", "residual"
# What a backward pass is given of the forward one.
SAVED = *LEAVES, "mask", "stats"

PLAIN = Tensor, torch.nn.Parameter


class Call(NamedTuple):
    """All but the tensors. In training, `mean` and `var` are the running statistics."""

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
        """In the residual's place. The next layer holds y anyway, and a ReLU needs no more."""
        return self.has_residual and self.activation == "relu"

    @property
    def fusion(self) -> Fusion:
        return Fusion(self.activation, self.has_residual, self.has_mask, self.saves_y)

    @property
    def plain(self) -> "Call":
        """The normalization alone."""
        return self._replace(activation=None, has_residual=False)


def memory_format_of(x: Tensor) -> torch.memory_format:
    """That of the output of PyTorch's own operator."""
    if x.is_contiguous() or x.ndim not in (4, 5):
        return torch.contiguous_format
    last = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    return last if x.is_contiguous(memory_format=last) else suggest_memory_format(x)


def order_of(x: Tensor) -> tuple[int, ...]:
    is_last = memory_format_of(x) != torch.contiguous_format
    return (0, *range(2, x.ndim), 1) if is_last else tuple(range(x.ndim))


def is_eager() -> bool:
    """Is there nothing but ordinary autograd between the caller and the tensors' memory?"""
    return not (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
    )


def is_watched() -> bool:
    """Is a tracer or a function mode following along, which should see PyTorch's own functions?"""
    if torch._C._is_tracing():
        return True
    if not torch._C._is_torch_function_mode_enabled():
        return False
    modes = torch.overrides._get_current_function_mode_stack()
    if all(isinstance(mode, DeviceContext) or hasattr(mode, "is_numbns") for mode in modes):
        return False
    # Checkpointing runs a forward pass again, perhaps without the mode, and needs the same steps.
    return saved_tensor_hooks() is None


def is_being_recorded() -> bool:
    """Is a graph being made that will run without numbn, or are the tensors not real?"""
    keys = torch._C._TorchDispatchModeKey
    modes = map(torch._C._get_dispatch_mode, (keys.PROXY, keys.FUNCTIONAL, keys.FAKE))
    if any(mode is not None for mode in modes) or torch.compiler.is_exporting():
        return True
    return _functorch.TransformType.Functionalize in _transforms()


def has_nested_tangents() -> bool:
    """PyTorch drops the outer tangents inside an autograd function's forward-mode rule."""
    return _transforms().count(_functorch.TransformType.Jvp) > 1


def _transforms() -> list[Any]:
    return [each.key() for each in _functorch.get_interpreter_stack() or ()]


def saved_tensor_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)
