"""Each contender's way to do the four operations. Frameworks are imported only when asked for.

A contender takes a Batch, and returns a function for each operation that it has. The function's
result starts with the full-size output that is checked: y, gx or gx2.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

import numbn

from . import onednn
from .grid import DECAY, EPS, Batch

Calls = dict[str, Callable[[], Any]]


def ours(batch: Batch) -> Calls:
    x, gy, ggx, gamma, beta, mean, var, a, b, axis = batch
    running_mean, running_var = mean.copy(), var.copy()

    def forward() -> Any:
        return numbn.batch_norm_forward(
            x, gamma, beta, channel_axis=axis, running_mean=running_mean, running_var=running_var
        )

    stats = forward()[1]
    return {
        "inference": lambda: (
            numbn.fixed_batch_norm(x, gamma, beta, mean, var, channel_axis=axis),
        ),
        "forward": forward,
        "backward": lambda: numbn.batch_norm_backward(gy, x, gamma, stats),
        "second order": lambda: numbn.batch_norm_double_backward(ggx, a, b, gy, x, gamma, stats),
    }


def tensors(batch: Batch) -> list[Any]:
    """The batch in PyTorch's own memory, in the same order, with the channels on axis 1."""
    import torch

    def convert(array: np.ndarray) -> Any:
        raw = torch.from_numpy(array.view(f"i{array.itemsize}"))
        tensor = raw.view(getattr(torch, array.dtype.name)).clone()
        return tensor.movedim(batch.axis, 1) if array.ndim > 1 else tensor

    return [convert(array) for array in batch[:-1]]


def through_autograd(batch: Batch, layer: Any) -> Calls:
    """A `torch.nn` layer, or one that stands in for it."""
    import torch

    x, gy, ggx, gamma, beta, _, _, a, b = tensors(batch)
    layer.load_state_dict({"weight": gamma, "bias": beta}, strict=False)
    leaves = x.requires_grad_(), layer.weight, layer.bias
    cotangent = gy.detach().requires_grad_()
    first = torch.autograd.grad(layer(x), leaves, cotangent, create_graph=True)
    return {
        "forward and backward": lambda: torch.autograd.grad(layer(x), leaves, gy),
        "second order": lambda: torch.autograd.grad(
            first, (x, layer.weight, cotangent), (ggx, a, b), retain_graph=True
        ),
    }


def layer_for(batch: Batch, module: Any) -> Any:
    """The layer of `torch.nn` or `numbn.torch` that takes this batch."""
    import torch

    kind = getattr(module, f"BatchNorm{max(batch.x.ndim - 2, 1)}d")
    return kind(len(batch.gamma), dtype=getattr(torch, batch.gamma.dtype.name))


def _pytorch_operators(batch: Batch, wrap: Callable[[Any], Any]) -> Calls:
    import torch

    x, gy, _, gamma, beta, mean, var, _, _ = tensors(batch)
    running = mean.clone(), var.clone()
    _, *saved = torch.native_batch_norm(x, gamma, beta, *running, True, 1 - DECAY, EPS)
    batch_norm = wrap(torch.nn.functional.batch_norm)
    backward = wrap(torch.ops.aten.native_batch_norm_backward.default)
    wanted = [True] * 3
    return {
        "inference": lambda: (batch_norm(x, mean, var, gamma, beta, False, 0.0, EPS),),
        "forward": lambda: (batch_norm(x, *running, gamma, beta, True, 1 - DECAY, EPS),),
        "backward": lambda: backward(gy, x, gamma, None, None, *saved, True, EPS, wanted),
    }


def pytorch(batch: Batch) -> Calls:
    import torch

    second_order = through_autograd(batch, layer_for(batch, torch.nn))["second order"]
    return _pytorch_operators(batch, lambda function: function) | {"second order": second_order}


def pytorch_compiled(batch: Batch) -> Calls:
    import torch

    torch.compiler.reset()  # or it stops compiling after a few shapes
    return _pytorch_operators(
        batch, functools.partial(torch.compile, dynamic=False, fullgraph=True)
    )


def jax_jitted(batch: Batch) -> Calls:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    x, gy, ggx, gamma, beta, mean, var, a, b = map(jnp.array, batch[:-1])
    axes = tuple(axis for axis in range(x.ndim) if axis != batch.axis)
    count = x.size // gamma.size
    spread = functools.partial(jnp.expand_dims, axis=axes)

    def inference(x: Any, gamma: Any, beta: Any, mean: Any, var: Any) -> Any:
        y = (x - spread(mean)) * spread(gamma * jax.lax.rsqrt(var + EPS)) + spread(beta)
        return (y.astype(x.dtype),)

    def moments(x: Any) -> Any:
        return x.mean(axes, gamma.dtype), x.var(axes, gamma.dtype)

    def forward(x: Any, gamma: Any, beta: Any, running_mean: Any, running_var: Any) -> Any:
        mean, var = moments(x)
        running_mean = DECAY * running_mean + (1 - DECAY) * mean
        running_var = DECAY * running_var + (1 - DECAY) * count / (count - 1) * var
        return *inference(x, gamma, beta, mean, var), mean, var, running_mean, running_var

    def backward(gy: Any, x: Any, gamma: Any, mean: Any, var: Any) -> Any:
        r = jax.lax.rsqrt(var + EPS)
        h = (x - spread(mean)) * spread(r)
        gbeta, ggamma = gy.sum(axes, gamma.dtype), (gy * h).sum(axes)
        gx = spread(gamma * r) * (gy - spread(gbeta / count) - h * spread(ggamma / count))
        return gx.astype(x.dtype), ggamma, gbeta

    def second_order(ggx: Any, a: Any, b: Any, gy: Any, x: Any, gamma: Any) -> Any:
        _, pull_back = jax.vjp(lambda x, w, g: backward(g, x, w, *moments(x)), x, gamma, gy)
        return pull_back((ggx, a, b))

    def jitted(function: Any, *arguments: Any) -> Callable[[], Any]:
        compiled = jax.jit(function)

        def call() -> Any:
            results = compiled(*arguments)
            results[0].block_until_ready()
            return results

        return call

    return {
        "inference": jitted(inference, x, gamma, beta, mean, var),
        "forward": jitted(forward, x, gamma, beta, mean, var),
        "backward": jitted(backward, gy, x, gamma, *moments(x)),
        "second order": jitted(second_order, ggx, a, b, gy, x, gamma),
    }


PEERS = {"torch": pytorch, "compiled": pytorch_compiled, "jax": jax_jitted, "onednn": onednn.onednn}


def is_installed(peer: str) -> bool:
    if peer == "onednn":
        return bool(onednn.library())
    return importlib.util.find_spec("jax" if peer == "jax" else "torch") is not None
