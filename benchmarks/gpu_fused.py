"""Training steps on a GPU, of fused norms and of a whole model, beside cuDNN and torch.compile."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numbn

from . import gpu
from .grid import EPS, MOST_ERROR

SHAPES = "256x64x56x56", "256x56x56x64 last"


class Fusion(NamedTuple):
    activation: str | None = None
    has_residual: bool = False
    has_mask: bool = False


FUSIONS = {
    "relu": Fusion("relu"),
    "residual, relu": Fusion("relu", has_residual=True),
    "silu": Fusion("silu"),
    "masked": Fusion(has_mask=True),
}


class Step(NamedTuple):
    """Seconds for a forward and a backward pass, and the error of the forward one."""

    ours: float
    eager: float
    compiled: float
    error: float


def _composed(
    x: Any, gamma: Any, beta: Any, activation: str | None, residual: Any, mask: Any
) -> Any:
    """As a user of PyTorch would write it. cuDNN has no mask."""
    import torch
    from torch import nn

    if mask is None:
        z = nn.functional.batch_norm(x, None, None, gamma, beta, True, 0.0, EPS)
    else:
        total = functools.partial(torch.sum, dim=(0, 2, 3), keepdim=True)
        wide, count = x.to(gamma.dtype) * mask, mask.sum()
        centred = (wide - total(wide) / count) * mask
        scale = gamma[:, None, None] * (total(centred**2) / count + EPS).rsqrt()
        z = ((centred * scale + beta[:, None, None]) * mask).to(x.dtype)
    z = z if residual is None else z + residual
    return getattr(nn.functional, activation)(z) if activation else z


def measure_fusion(shape: str, name: str, dtype: str, device: str = "cuda") -> Step:
    import torch

    x, gy, other, gamma, beta, *_ = gpu.arguments_for(gpu.SHAPES[shape], dtype, device)
    activation, has_residual, has_mask = FUSIONS[name]
    residual = other if has_residual else None
    mask = torch.rand((len(x), 1, *x.shape[2:]), device=device) < 0.75 if has_mask else None

    def ours() -> Any:
        added = {"activation": activation, "residual": residual, "mask": mask}
        y, stats = numbn.batch_norm_forward(x, gamma, beta, **added)
        numbn.batch_norm_backward(gy, x, gamma, stats, residual=residual)
        return y

    leaves = [tensor.detach().requires_grad_() for tensor in (x, gamma, beta, other)]

    def theirs(forward: Callable[..., Any]) -> None:
        y = forward(*leaves[:3], activation, leaves[3] if has_residual else None, mask)
        torch.autograd.grad(y, leaves[: 3 + has_residual], gy)

    exact = _composed(x.double(), gamma.double(), beta.double(), activation, residual, mask)
    error = gpu.error_of(ours(), exact, MOST_ERROR[dtype], f"{name} on {shape} in {dtype}")
    torch.compiler.reset()  # or it would give up after a few variants
    rivals = [functools.partial(theirs, each) for each in (_composed, torch.compile(_composed))]
    return Step(*gpu.race(*[(call, True) for call in (ours, *rivals)]), error)


def _resnet18() -> Any:
    import torch
    from torch import nn

    def normed(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs))

    class Block(nn.Module):
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            stride = outputs // inputs
            self.first, self.second = (
                normed(inputs, outputs, 3, stride),
                normed(outputs, outputs, 3, 1),
            )
            self.shortcut = normed(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

        def forward(self, x: Any) -> Any:
            return torch.relu(self.second(torch.relu(self.first(x))) + self.shortcut(x))

    widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
    stem = normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return nn.Sequential(*stem, *map(Block, widths[:-1], widths[1:]), *head)


def measure_model(
    dtype: str, shape: tuple[int, ...] = (64, 3, 224, 224), device: str = "cuda"
) -> Step:
    """ResNet-18 with channels last, under autocast for the 16-bit types. The host's time counts."""
    import torch

    from numbn.torch import convert

    torch.manual_seed(0)
    kind = getattr(torch, dtype)
    form = {"dtype": torch.promote_types(kind, torch.float32), "memory_format": torch.channels_last}
    model, x = _resnet18().to(device, **form), torch.randn(shape).to(device, **form)
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(x.double())

    def step(network: Any) -> Any:
        with torch.autocast(device, kind, enabled=kind.itemsize == 2):
            y = network(x)
        torch.autograd.grad(y.square().mean(), list(network.parameters()))
        return y

    ours = convert(copy.deepcopy(model), fuse=True)
    # The convolutions' rounding is most of the error, so PyTorch's own sets the bound.
    most = 4 * gpu.error_of(step(model), exact, math.inf, "PyTorch's ResNet-18")
    error = gpu.error_of(step(ours), exact, most, f"ResNet-18 in {dtype}")
    networks = ours, model, torch.compile(copy.deepcopy(model))
    return Step(*gpu.race(*[(functools.partial(step, each), False) for each in networks]), error)
