"""A norm with its activation beside the peers' same block: python -m benchmarks.compare --fused

A contender returns a function for each of PASSES that it has, whose result starts with gx or gx2.
"""

import functools
import importlib.util
from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import Any

import numpy as np

import numbn

from .contenders import Calls, tensors
from .grid import DECAY, EPS, GRID, Batch, Shape
from .tables import Cell, error_of, microseconds, print_heading, print_row
from .timing import race

ACTIVATIONS = ("relu", "relu6", "leaky_relu", "hardswish", "silu", "gelu")
PASSES = ("forward and backward", "second order")


def ours(batch: Batch, activation: str | None, has_residual: bool, mask: Any = None) -> Calls:
    x, gy, ggx, gamma, beta, mean, var, a, b, axis = batch
    added = {"residual": np.flip(ggx).copy()} if has_residual else {}
    options = {"running_mean": mean.copy(), "running_var": var.copy(), "mask": mask, **added}

    def forward() -> Any:
        return numbn.batch_norm_forward(
            x, gamma, beta, channel_axis=axis, activation=activation, **options
        )

    def both() -> Any:
        y, stats = forward()
        return *numbn.batch_norm_backward(gy, x, gamma, stats, **added), y

    point = ggx, a, b, gy, x, gamma, forward()[1]
    second_order = functools.partial(numbn.batch_norm_double_backward, *point, **added)
    return dict(zip(PASSES, (both, second_order), strict=True))


def pytorch(batch: Batch, activation: str, has_residual: bool, compiled: bool = False) -> Calls:
    import torch
    from torch.nn import functional

    x, gy, ggx, gamma, beta, mean, var, a, b = tensors(batch)
    residual = [tensors(batch._replace(x=np.flip(batch.ggx).copy()))[0]] * has_residual
    leaves = [each.requires_grad_() for each in (x, gamma, beta, *residual)]
    options = {} if activation in ("gelu", "silu", "hardswish") else {"inplace": True}

    def block(x: Any, gamma: Any, beta: Any, *residual: Any) -> Any:
        z = functional.batch_norm(x, mean, var, gamma, beta, True, 1 - DECAY, EPS)
        return getattr(functional, activation)(z.add_(*residual) if residual else z, **options)

    if compiled:  # which has no second order
        torch.compiler.reset()
        fast = torch.compile(block, dynamic=False, fullgraph=True)
        return {PASSES[0]: lambda: torch.autograd.grad(fast(*leaves), leaves, gy)}
    cotangent = gy.detach().requires_grad_()
    first = torch.autograd.grad(block(*leaves), leaves[:3], cotangent, create_graph=True)
    return {
        PASSES[0]: lambda: torch.autograd.grad(block(*leaves), leaves, gy),
        PASSES[1]: lambda: torch.autograd.grad(
            first, (x, gamma, cotangent), (ggx, a, b), retain_graph=True
        ),
    }


def jax_jitted(batch: Batch, activation: str, has_residual: bool) -> Calls:
    """Forward and backward are two calls, as they are with a network between them."""
    import jax
    import jax.numpy as jnp

    x, gy, ggx, gamma, beta, mean, var, a, b = map(jnp.array, batch[:-1])
    leaves = x, gamma, beta, *[jnp.array(np.flip(batch.ggx))] * has_residual
    axes = tuple(axis for axis in range(x.ndim) if axis != batch.axis)
    spread = functools.partial(jnp.expand_dims, axis=axes)
    names = {
        "hardswish": jax.nn.hard_swish,
        "gelu": functools.partial(jax.nn.gelu, approximate=False),
    }
    activate = names.get(activation) or getattr(jax.nn, activation)

    def block(x: Any, gamma: Any, beta: Any, *residual: Any) -> Any:
        new = x.mean(axes, gamma.dtype), x.var(axes, gamma.dtype)
        z = (x - spread(new[0])) * spread(gamma * jax.lax.rsqrt(new[1] + EPS)) + spread(beta)
        running = DECAY * mean + (1 - DECAY) * new[0], DECAY * var + (1 - DECAY) * new[1]
        return activate(sum(residual, z)).astype(x.dtype), running

    forward = jax.jit(lambda *leaves: jax.vjp(block, *leaves, has_aux=True))
    backward = jax.jit(lambda pull_back, gy: pull_back(gy))

    @jax.jit
    def second_order(cotangents: Any, gy: Any, *leaves: Any) -> Any:
        def gradients(x: Any, gamma: Any, gy: Any) -> Any:
            return jax.vjp(block, x, gamma, *leaves[2:], has_aux=True)[1](gy)[:3]

        return jax.vjp(gradients, *leaves[:2], gy)[1](cotangents)

    return {
        PASSES[0]: lambda: jax.block_until_ready(backward(forward(*leaves)[1], gy)),
        PASSES[1]: lambda: jax.block_until_ready(second_order((ggx, a, b), gy, *leaves)),
    }


PEERS = {"torch": pytorch, "compiled": functools.partial(pytorch, compiled=True), "jax": jax_jitted}


def measure(
    shape: Shape, dtype: str, peers: Sequence[str], activation: str, has_residual: bool
) -> Iterator[Cell]:
    """The peers must agree with numbn, whose own error is the tests' to bound. A few values lie so
    near a kink that they take its other side, so the errors are medians."""
    batch = Batch.random(shape, dtype)
    contenders = {"numbn": ours} | {name: PEERS[name] for name in peers}
    made = {name: each(batch, activation, has_residual) for name, each in contenders.items()}
    for passes in PASSES:
        calls = {name: own[passes] for name, own in made.items() if passes in own}
        expected = calls["numbn"]()[0]
        errors = {
            name: error_of(call()[0], expected, batch.axis, np.median)
            for name, call in calls.items()
        }
        if not max(errors.values()) < (1e-2 if batch.x.itemsize == 2 else 1e-4):
            raise SystemExit(f"{passes} with {activation} on {shape} disagree: {errors}")
        yield Cell(f"{shape} {activation}", passes, batch.x.nbytes, race(calls, rounds=3), errors)


def cost_of_a_mask(shape: Shape, dtype: str = "float32") -> dict[str, float]:
    """The time of each pass with ReLU and a quarter of the positions masked, over that without."""
    batch = Batch.random(shape, dtype)
    mask = np.random.default_rng(0).random(np.delete(shape.sizes, shape.axis)) < 0.75
    both = {"masked": ours(batch, "relu", False, mask), "whole": ours(batch, "relu", False)}
    times = {name: race({key: calls[name] for key, calls in both.items()}, 5) for name in PASSES}
    return {name: seconds["masked"] / seconds["whole"] for name, seconds in times.items()}


def print_tables(shapes: Sequence[Shape], options: Any, peers: Sequence[str]) -> None:
    names, cells = ["numbn", *peers], []
    print_heading("block", "passes", *names, "speedup")
    for shape in shapes:
        for activation in options.activations:
            for cell in measure(shape, options.dtype, peers, activation, options.residual):
                cells.append(cell)
                times = [microseconds(cell.seconds.get(name)) for name in names]
                print_row(cell.shape, cell.operation, *times, f"{cell.speedup:.2f}")

    print_heading("worst cell", "passes", "its ratio", "speedup", *options.activations)
    for passes in PASSES if peers else ():
        own = [cell for cell in cells if cell.operation == passes]
        groups = [
            own,
            *([c for c in own if c.shape.split()[-1] == name] for name in options.activations),
        ]
        means = [f"{geometric_mean(cell.speedup for cell in group):.2f}" for group in groups]
        worst = min(own, key=lambda cell: cell.speedup)
        print_row(worst.shape, passes, f"{worst.speedup:.2f}", *means)

    print_heading("time with a mask", "over that without", *PASSES)
    for shape in shapes:
        print_row(
            shape, "", *(f"{ratio:.2f}" for ratio in cost_of_a_mask(shape, options.dtype).values())
        )


class Fused:
    params = (list(GRID), ACTIVATIONS, PASSES)
    param_names = ("shape", "activation", "passes")
    rounds, repeat = 1, (5, 20, 0.5)

    def setup(self, shape: str, activation: str, passes: str) -> None:
        self.batch = Batch.random(GRID[shape])
        self.call = ours(self.batch, activation, False)[passes]
        self.call()

    def time_call(self, *_: str) -> None:
        self.call()

    def track_speedup(self, shape: str, activation: str, passes: str) -> float:
        peers = [n for n in PEERS if importlib.util.find_spec("jax" if n == "jax" else "torch")]
        made = {name: PEERS[name](self.batch, activation, False) for name in peers}
        calls = {name: own[passes] for name, own in made.items() if passes in own}
        return Cell(shape, passes, 0, race(calls | {"numbn": self.call}, 3), {}).speedup

    track_speedup.unit = "× the fastest peer"  # type: ignore[attr-defined]


class Masked:
    params = (list(GRID),)
    param_names = ("shape",)
    unit = "× the time without"

    def track_cost_of_a_mask(self, shape: str) -> float:
        return cost_of_a_mask(GRID[shape])[PASSES[0]]
