"""The passes that take more than one operation. The caller supplies the function that runs one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import calls, checks
from .calls import Named
from .maths import Fusion, Operation, family, fused, fusion, operations
from .work import Array

Runner = Callable[[Operation, Named], dict[str, Array]]


class Mode(NamedTuple):
    """The operations of a norm by the batch's statistics, or by given ones."""

    forward: Operation
    backward: Operation
    second_order: Operation


TRAINING = Mode(operations.FORWARD, operations.BACKWARD, operations.SECOND_ORDER)
FIXED = Mode(operations.FIXED_FORWARD, operations.FIXED_BACKWARD, operations.FIXED_SECOND_ORDER)


def with_family(added: Fusion, named: dict[str, Any]) -> Fusion:
    """Check a training call's "renorm" and "ghost", and put the settings for them in `named`."""
    limits, named["ghost"] = checks.renorm(named["renorm"]), checks.ghost(named["ghost"])
    if limits:
        if named["running_mean"] is None:
            raise ValueError("renorm needs running statistics, to correct the batch's towards")
        named["r_max"], named["d_max"] = limits
    return Fusion(*added[:4], is_renormalized=bool(limits), has_ghosts=bool(named["ghost"]))


def pool(
    run: Runner, plain: Operation, added: Fusion, named: Named, found: dict[str, Array]
) -> None:
    """After a forward pass on ghost batches, move the running statistics by the whole batch's."""
    counts, found["ghost"] = found.pop("m"), named["ghost"]
    if named["running_mean"] is None:
        return
    operation, ghosts = family.pooling(plain), {
        **named, "x": found["mean"], "pivot": found["mean"][0],
        "ghost_remainder": found["remainder"], "ghost_var": found["var"], "ghost_m": counts,
    }  # fmt: skip
    if added.has_mask:  # the first ghost may be empty, and then says nothing of the mean
        ghosts["pivot"] = run(operation, ghosts | dict.fromkeys(operation.updated))["mean"]
    run(operation, ghosts)


def second_order(run: Runner, mode: Mode, added: Fusion, named: Named) -> dict[str, Array]:
    """Run the second order, and through a curved activation one more backward pass.

    Among the results, "q" is the residual's gradient.
    """
    found = run(fused(mode.second_order, added), named)
    if added.is_curved:
        second = {"gy": found["q"], "out": found["gx2"]}
        totals = run(fusion.adding(mode.backward, added), {**named, **found, **second})
        found |= {f"{name}2": array for name, array in totals.items()}
    if added.has_ghosts:
        add_up(over_ghosts, found, "ggamma2", "gbeta2")
    return found


def add_up(run: Runner, found: dict[str, Array], gamma: str, beta: str) -> None:
    """Replace the ghosts' gradients of the parameters, which they share, with their totals."""
    totals = run(family.TOTALS, {"x": found[gamma], "gy": found[beta]})
    found[gamma], found[beta] = totals["total_gamma"], totals["total_beta"]


def over_ghosts(operation: Operation, named: Named) -> dict[str, Array]:
    """Run an operation on arrays that have a row for each ghost, in any channel shape."""
    return calls.run(operation, named, tuple(range(1, len(named["x"].shape))))
