"""What stood in a model where one of numbn's own norms had been folded.

Nothing makes this class any more. Pickles of earlier releases name it, and so it keeps its place.
"""

import torch
from torch import Tensor, nn

_ACTIVATIONS: dict[str | None, type[nn.Module]] = {
    None: nn.Identity,
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky_relu": nn.LeakyReLU,
    "hardswish": nn.Hardswish,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
}


class FoldedNorm(nn.Module):
    """Takes the norm's arguments, and does all that it did after normalizing."""

    def __init__(self, activation: str | tuple[str, float] | None, contiguous: bool) -> None:
        super().__init__()
        name, *settings = activation if isinstance(activation, tuple | list) else (activation,)
        self.act = _ACTIVATIONS[name](*settings)
        self.contiguous = contiguous

    # TorchScript has no keyword-only arguments with defaults.
    def forward(
        self, input: Tensor, residual: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        y = input.contiguous() if self.contiguous else input
        if residual is not None:
            y = y + residual
        y = self.act(y)
        if mask is not None:
            y = torch.where((mask if mask.dim() == y.dim() else mask.unsqueeze(1)) != 0, y, 0)
        return y
