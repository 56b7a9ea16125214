"""The passes of one call on the kernels: plain tensors in and out, and no autograd.

The statistics of a batch are one float64 tensor, with a row for each of STATS.
"""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from .. import _engine as engine
from .._engine import Named, cpu, passes
from .._engine.arrays.dense_tensors import run_dense
from .._engine.maths import Fusion, Operation, fused, fusion, operations
from ._calls import LEAVES, SAVED, Call, OptionalTensors, order_of
from ._private import is_zero_tensor

STATS = "mean", "remainder", "r", "var", "scale", "shift"
COTANGENTS = tuple(f"gg{leaf}" for leaf in LEAVES)
_GRADIENTS = tuple(f"g{leaf}" for leaf in LEAVES)
_SECOND_GRADIENTS = "ggy2", *(f"{name}2" for name in _GRADIENTS[:-1]), "q"
_OF_BACKWARD = "gy", *SAVED


@functools.cache
def _for_tensors(operation: Operation, without: tuple[str, ...] = ()) -> Operation:
    """Return the operation with its statistics in one tensor, and `without` some outputs."""
    operation = fusion.keeping_z(operation) if "r" in operation.results else operation
    outputs = tuple(name for name in operation.outputs if name not in without)
    in_place = operation.in_place if outputs else None
    operation = replace(operation, outputs=outputs, in_place=in_place)
    return replace(operation, stats=STATS, is_bundled=True) if operation.stats else operation


def run(operation: Operation, named: Named) -> dict[str, Tensor]:
    """An operation's outputs and results, with the channels on axis 1."""
    if (found := run_dense(operation, named)) is not None:
        return found
    stored = {name: _stored(named[name]) for name in operation.arguments}
    return engine.run(operation, {**named, **stored}, 1, order_of(named["x"]))


def _stored(tensor: Tensor | None) -> Tensor | None:
    """Autograd may pass a gradient that is only marked as zero or negated, and not stored so."""
    is_marked = tensor is not None and (tensor.is_neg() or is_zero_tensor(tensor))
    return tensor.clone() if is_marked else tensor  # type: ignore[union-attr]


def checksum(tensor: Tensor) -> int:
    """A number that changes with any value of a dense CPU tensor, or with their order."""
    return cpu.checksum(tensor.data_ptr(), tensor.nbytes, torch.get_num_threads)


def mode_of(call: Call) -> passes.Mode:
    return passes.TRAINING if call.training else passes.FIXED


def named(call: Call, names: tuple[str, ...], tensors: OptionalTensors) -> dict[str, object]:
    found: dict[str, object] = {"eps": call.eps, "slope": call.slope, "out": None}
    found.update(zip(names, tensors))  # noqa: B905 (a keyword costs time)
    return found


def forward_arguments(call: Call, *tensors: Tensor | None) -> dict[str, object]:
    """Name the arguments of a forward pass: the leaves, and then the mask."""
    x, gamma, beta, mean, var, residual, mask = tensors
    return {
        "x": x, "gamma": gamma, "beta": beta, "residual": residual, "mask": mask, "out": None,
        "mean": mean, "var": var, "running_mean": mean, "running_var": var,
        "eps": call.eps, "decay": call.decay, "ddof": 1.0, "slope": call.slope,
    }  # fmt: skip


@functools.cache
def operation_for(
    name: str, training: bool, activation: str | None, has_residual: bool, has_mask: bool
) -> Operation:
    """The operation for one of the passes of a call with these options."""
    call = Call(training, 0.0, 0.0, activation, 0.0, has_residual, has_mask)
    return _for_tensors(fused(getattr(mode_of(call), name), call.fusion))


def forward(call: Call, *tensors: Tensor | None) -> OptionalTensors:
    """y, and in training the statistics."""
    options = call.training, call.activation, call.has_residual, call.has_mask
    found = run(operation_for("forward", *options), forward_arguments(call, *tensors))
    return found["y"], found.get("stats")


def repeat(call: Call, *saved: Tensor | None) -> Tensor:
    """y from the statistics, with no side effect."""
    plain = operations.REPEAT_FORWARD if call.training else operations.FIXED_FORWARD
    return run(_for_tensors(fused(plain, call.fusion)), named(call, SAVED, saved))["y"]


def backward(call: Call, gy: Tensor | None, *saved: Tensor | None) -> OptionalTensors:
    """The gradient of each leaf."""
    options = call.training, call.activation, call.has_residual, call.has_mask
    operation = operation_for("backward", *options)
    return gradients(run(operation, named(call, _OF_BACKWARD, (gy, *saved))))


def gradients(found: dict[str, Tensor]) -> OptionalTensors:
    return tuple(map(found.get, _GRADIENTS))


def second_order(call: Call, gy: Tensor | None, *tensors: Tensor | None) -> OptionalTensors:
    """The gradients of gy and of each leaf, from what was saved and a cotangent for each leaf."""
    arguments, added = named(call, ("gy", *SAVED, *COTANGENTS), (gy, *tensors)), call.fusion
    if gy is None:  # a forward-mode derivative
        operation = _for_tensors(fused(mode_of(call).second_order, added), ("gx2", "q"))
        return run(operation, arguments)["ggy2"], *[None] * len(LEAVES)

    def run_one(operation: Operation, named: Named) -> dict[str, Tensor]:
        return run(_for_tensors(operation, () if added.is_curved else ("q",)), named)

    return second_gradients(added, passes.second_order(run_one, mode_of(call), added, arguments))


def second_gradients(added: Fusion, found: dict[str, Tensor]) -> OptionalTensors:
    """Through a piecewise linear activation, none reaches beta or the residual."""
    *others, q = map(found.get, _SECOND_GRADIENTS)
    return *others, q if added.is_curved and added.has_residual else None
