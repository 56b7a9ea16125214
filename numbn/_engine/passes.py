"""The three passes of a norm as rows of the table, for any way of running a row."""

from collections.abc import Callable
from typing import NamedTuple

from .calls import Named
from .maths import Fusion, Operation, fused, fusion, operations
from .work import Array

Runner = Callable[[Operation, Named], dict[str, Array]]


class Passes(NamedTuple):
    forward: Operation
    backward: Operation
    second_order: Operation


TRAINING = Passes(operations.FORWARD, operations.BACKWARD, operations.SECOND_ORDER)
FIXED = Passes(operations.FIXED_FORWARD, operations.FIXED_BACKWARD, operations.FIXED_SECOND_ORDER)


def second_order(run: Runner, passes: Passes, added: Fusion, named: Named) -> dict[str, Array]:
    """One operation, or through a curved activation two. "q" is the residual's gradient."""
    found = run(fused(passes.second_order, added), named)
    if added.is_curved:
        second = {"gy": found["q"], "out": found["gx2"]}
        totals = run(fusion.adding(passes.backward, added.has_mask), {**named, **found, **second})
        found |= {f"{name}2": array for name, array in totals.items()}
    return found
