"""A norm out of PyTorch's own operations, for wherever the kernels cannot serve.

The first part is TorchScript too. The second differentiates it, to any order.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ._calls import LEAVES, Call, OptionalTensors


def activate(z: Tensor, activation: str, slope: float) -> Tensor:
    if activation == "relu":
        return functional.relu(z)
    if activation == "relu6":
        return functional.relu6(z)
    if activation == "leaky_relu":
        return functional.leaky_relu(z, slope)
    if activation == "hardswish":
        return functional.hardswish(z)
    if activation == "silu":
        return functional.silu(z)
    return functional.gelu(z) if activation == "gelu" else z


def with_channel_axis(mask: Tensor, x: Tensor) -> Tensor:
    """The mask as booleans of x's rank. There is no branch here, which would stop torch.fx."""
    return mask.unsqueeze(1).flatten(1, 2 + mask.dim() - x.dim()) != 0


def only(mask: Tensor | None, values: Tensor) -> Tensor:
    return values if mask is None else torch.where(mask, values, 0.0)


def _along(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape([-1] + [1] * (x.dim() - 2))


def _moments(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance of an x that is 0 wherever it is masked."""
    axes = [0] + list(range(2, x.dim()))  # noqa: RUF005 (TorchScript cannot unpack)
    count = only(mask, torch.ones_like(x[:, :1])).sum()
    mean = x.sum(axes) / count.clamp(min=1)
    var = only(mask, x - _along(mean, x)).square().sum(axes) / count.clamp(min=1)
    return count, mean, var


def _standardize(
    x: Tensor, mean: Tensor, var: Tensor, gamma: Tensor | None, beta: Tensor | None, eps: float
) -> Tensor:
    z = (x - _along(mean, x)) * _along(var.to(x.dtype) + eps, x).rsqrt()
    if gamma is not None:
        z = z * _along(gamma, x)
    return z if beta is None else z + _along(beta, x)


def widened(x: Tensor, mask: Tensor | None) -> Tensor:
    return only(mask, x).to(torch.promote_types(x.dtype, torch.float32))


def update(
    x: Tensor, mask: Tensor | None, running_mean: Tensor, running_var: Tensor, momentum: float
) -> None:
    count, mean, var = _moments(x.detach(), mask)
    unbiased = var * count / (count - 1).clamp(min=1)
    for running, new in [(running_mean, mean), (running_var, unbiased)]:
        moved = running * (1 - momentum) + new * momentum
        running.copy_(torch.where(count > 0, moved, running))


def by_pytorch(
    x: Tensor,
    mean: Tensor | None,
    var: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    activation: str,
    slope: float,
    residual: Tensor | None,
    mask: Tensor | None,
    spelled_out: bool = False,
) -> Tensor:
    """The whole call. PyTorch's operator serves unless a mask bears on the statistics, or the call
    is `spelled_out`: the operator's own derivatives are wrong beyond the second."""
    if mask is not None:
        mask = with_channel_axis(mask, x)
    if (mask is None or not training) and not spelled_out:
        # What is masked can reach only the gradients here. Without them, this can be folded.
        x = only(mask, x) if mask is not None and torch.is_grad_enabled() else x
        z = functional.batch_norm(x, mean, var, gamma, beta, training, momentum, eps)
    else:
        wide = widened(x, mask)
        if training and mean is not None and var is not None:
            update(wide, mask, mean, var, momentum)
        if training or mean is None or var is None:
            _, mean, var = _moments(wide, mask)
        z = _standardize(wide, mean, var, gamma, beta, eps).to(x.dtype)
    if residual is not None:
        z = z + only(mask, residual)
    return only(mask, activate(z, activation, slope))


# The passes, which take what the kernels' do and can be differentiated again


def pull_back(
    function: Callable[..., OptionalTensors], point: OptionalTensors, cotangents: OptionalTensors
) -> OptionalTensors:
    """The gradients of a function's arguments, of which any may be None, as may any result."""
    places = [place for place, tensor in enumerate(point) if tensor is not None]

    def paired(*tensors: Tensor) -> list[Tensor]:
        given = dict(zip(places, tensors, strict=True))
        results = function(*map(given.get, range(len(point))))
        pairs = zip(results, cotangents, strict=True)
        found = [(r, c.to(r.dtype)) for r, c in pairs if r is not None and c is not None]
        used[:] = [cotangent for _, cotangent in found]
        return [result for result, _ in found] or [tensors[0]]

    used: list[Tensor] = []
    pull = torch.func.vjp(paired, *(point[place] for place in places))[1]
    found = dict(zip(places, pull(used), strict=True)) if used else {}
    return tuple(map(found.get, range(len(point))))


def push_forward(
    function: Callable[..., OptionalTensors], point: OptionalTensors, tangents: OptionalTensors
) -> OptionalTensors:
    """Return the results' tangents by two reverse passes, since forward mode does not nest."""
    zeros = tuple(
        None if result is None else torch.zeros_like(result) for result in function(*point)
    )
    return pull_back(lambda *cotangents: pull_back(function, point, cotangents), zeros, tangents)


def _complete(call: Call, leaves: OptionalTensors) -> OptionalTensors:
    """A gradient is wanted of some leaves that it does not depend on, and that were not saved."""
    x, gamma, beta, mean, var, residual = leaves
    assert x is not None
    if beta is None:
        beta = x.new_zeros(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
    if call.has_residual and residual is None:
        residual = torch.zeros_like(x)
    return x, gamma, beta, mean, var, residual


def backward(
    call: Call, mask: Tensor | None, gy: Tensor | None, *leaves: Tensor | None
) -> OptionalTensors:
    activation = "" if call.saves_y else call.activation or ""

    def forward(
        x: Tensor,
        gamma: Tensor | None,
        beta: Tensor | None,
        mean: Tensor | None,
        var: Tensor | None,
        residual: Tensor | None,
    ) -> OptionalTensors:
        options = call.training, 0.0, call.eps, activation, call.slope
        y = by_pytorch(x, mean, var, gamma, beta, *options, residual, mask, spelled_out=True)
        return (torch.where(residual <= 0, 0.0, y) if call.saves_y and residual is not None else y,)

    return pull_back(forward, _complete(call, leaves), (gy,))


def second_order(
    call: Call, mask: Tensor | None, gy: Tensor | None, *tensors: Tensor | None
) -> OptionalTensors:
    """Return the gradients of gy and the leaves. `tensors` are the leaves, then the cotangents."""
    leaves, cotangents = tensors[: len(LEAVES)], tensors[len(LEAVES) :]
    gy = torch.zeros_like(leaves[0]) if gy is None else gy  # type: ignore[arg-type]
    point = gy, *_complete(call, leaves)
    return pull_back(lambda *point: backward(call, mask, *point), point, cotangents)
