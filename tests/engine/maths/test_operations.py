"""The table is all that a back end needs, and holds only what every back end can run."""

import inspect

import numpy as np
import pytest

from numbn._engine import run
from numbn._engine.maths import Operation, operations, reals
from numbn._engine.maths.operations import Reduction

from ..support import assert_close


def weighted_terms(x, weight, pivot):
    return {"sum_w": weight, "sum_we": weight * (x - pivot)}


def from_zero():
    return {"pivot": 0.0}


def solve_weighted(sum_w, sum_we, gamma, damping):
    return {"centre": gamma * sum_we / (sum_w + damping)}


def map_weighted(x, weight, extra, gy, centre):
    return {"y": weight * (x - centre) + extra * gy}


MADE_UP = Operation(
    "weighted",
    inputs=("x", "gy", "weight", "extra"),
    given=("gamma",),
    settings=("damping",),
    outputs=("y",),
    results=("centre",),
    reduction=Reduction(weighted_terms),
    solve=(from_zero, solve_weighted),
    map=(map_weighted,),
)


@pytest.mark.parametrize("shape", [(3, 2, 37), (40, 3, 1)], ids=["planar", "interleaved"])
def test_a_new_operation_is_its_formulas_and_one_row(device, rng, shape):
    x, gy, weight, extra = full_size = rng.random((4, *shape))
    gamma = rng.random(shape[1])
    named = dict(zip(MADE_UP.arguments, map(device.put, [*full_size, gamma]), strict=True))
    found = run(MADE_UP, named | {"damping": 0.5}, 1)
    centre = gamma * (weight * x).sum((0, 2)) / (weight.sum((0, 2)) + 0.5)
    assert_close(device.get(found["centre"]), centre)
    assert_close(device.get(found["y"]), weight * (x - centre[:, None]) + extra * gy)


def test_a_formula_that_names_what_no_operand_is_called_is_refused():
    row = Operation("wrong", ("x",), outputs=("y",), map=(lambda x, wieght: {"y": x * wieght},))
    with pytest.raises(TypeError, match=r"the formulas need \['wieght'\]"):
        run(row, {"x": np.ones((2, 2))}, 1)


ROWS = [row for row in vars(operations).values() if isinstance(row, Operation) and row.reduction]


@pytest.mark.parametrize("working", [reals.SINGLE, reals.DOUBLE], ids=lambda each: each.name)
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_the_terms_are_at_most_quadratic(row, working, rng):
    """Then their third differences vanish along any line, as the CUDA reduction needs."""
    names = inspect.signature(row.reduction.terms).parameters
    start, step = rng.standard_normal((2, len(names), 50))
    on_a_line = start[:, None] + np.arange(-1.5, 2)[:, None] * step[:, None]
    arguments = [working if n == "working" else v for n, v in zip(names, on_a_line, strict=True)]
    for values in row.reduction.terms(*arguments).values():
        np.testing.assert_allclose(np.diff(values, 3, axis=0), 0, atol=1e-12)
