"""Any operation with a residual sum, an activation and a mask in the same pass.

    z = γh + β + residual        y = φ(z) where the mask is true, and 0 elsewhere

First order:   the plain formulas on g·φ′(z), which is also the residual's gradient.
Second order:  the plain formulas on g·φ′(z) give w in place of ggy2, and ggresidual adds to it.
               Then ggy2 = w·φ′(z). If φ is curved, q = w·g·φ″(z) is one more gradient of z. It is
               the residual's, and a pass of `adding` takes it back to x and the parameters.

The back ends apply the mask themselves: they leave a masked element out of the sums, and store 0.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

from . import family, formulas
from .activations import ACTIVATIONS, Activation
from .operations import Formula, Operation
from .reals import Real
from .sums import Named

_Z = "scale", "shift"  # with the pivot, all that it takes to find z again


class Fusion(NamedTuple):
    activation: str | None = None
    has_residual: bool = False
    has_mask: bool = False
    is_gated_by_y: bool = False  # ReLU's gradients may be given y in the residual's place
    is_renormalized: bool = False
    has_ghosts: bool = False

    @property
    def is_curved(self) -> bool:
        return bool(self.activation and ACTIVATIONS[self.activation].curvature)


PLAIN = Fusion()


def add_residual(z: Real, residual: Real) -> Named:
    return dict.fromkeys(("z", "y"), z + residual)


def activate(z: Real, slope: Real, activation: Activation) -> Named:
    return {"y": activation.value(z, slope)}


def z_from_y(residual: Real) -> Named:
    return {"z": residual}


def gate_gy(gy: Real, z: Real, slope: Real, activation: Activation) -> Named:
    return {"gy": activation.gate(gy, z, slope), "ungated_gy": gy}


def to_residual(gy: Real) -> Named:
    return {"gresidual": gy}


def add_ggresidual(ggy2: Real, ggresidual: Real) -> Named:
    return {"ggy2": ggy2 + ggresidual}


def curve(ggy2: Real, ungated_gy: Real, z: Real, activation: Activation) -> Named:
    assert activation.curvature
    return {"q": ggy2 * ungated_gy * activation.curvature(z)}


def stay_straight() -> Named:
    return {"q": 0.0}


def gate_ggy2(ggy2: Real, z: Real, slope: Real, activation: Activation) -> Named:
    return {"ggy2": activation.gate(ggy2, z, slope)}


def fused(plain: Operation, fusion: Fusion) -> Operation:
    """The row of a plain operation, with these additions."""
    return plain if fusion is PLAIN else _fused(plain, fusion)


@functools.cache
def _fused(plain: Operation, fusion: Fusion) -> Operation:
    if fusion == PLAIN:
        return plain
    if fusion.has_ghosts:
        return family.in_ghosts(_fused(plain, fusion._replace(has_ghosts=False)))
    if fusion.is_renormalized:
        return family.renormalized(_fused(plain, fusion._replace(is_renormalized=False)))
    row = replace(plain, activation=fusion.activation, is_masked=fusion.has_mask)
    if fusion.activation:
        row = replace(row, settings=(*row.settings, "slope"))
    if fusion.has_residual:
        row = replace(row, inputs=(*row.inputs, "residual"))
    if "gy" in plain.inputs:
        return _gradient(row, fusion)
    if fusion.activation and "r" in plain.results:
        row = keeping_z(row)
    after = *_if(fusion.has_residual, add_residual), *_if(fusion.activation, activate)
    return replace(row, map=(*row.map, *after))


@functools.cache
def keeping_z(forward: Operation) -> Operation:
    """A training pass whose stats are enough to find z again."""
    more = tuple(name for name in _Z if name not in forward.stats)
    return replace(forward, results=(*forward.results, *more), stats=(*forward.stats, *more))


def _if(condition: object, *formulas: Formula) -> tuple[Formula, ...]:
    return formulas if condition else ()


def _gradient(row: Operation, fusion: Fusion) -> Operation:
    if fusion.is_gated_by_y:
        row = replace(row, map=(z_from_y, gate_gy, *row.map))
    elif fusion.activation:
        before = formulas.map_forward, *_if(fusion.has_residual, add_residual), gate_gy
        row = replace(row, map=(*before, *row.map))
        if row.stats:
            row = replace(row, given=(*row.given, *_Z), stats=(*row.stats, *_Z))
        else:
            row = replace(row, given=(*row.given, "beta"))
            row = replace(row, solve=(*row.solve, formulas.solve_forward))

    if "ggx" not in row.inputs:
        outputs = *row.outputs, *["gresidual"] * fusion.has_residual
        return replace(row, map=(*row.map, to_residual), outputs=outputs)
    bend: Formula = curve if fusion.is_curved else stay_straight
    after = *_if(fusion.has_residual, add_ggresidual), bend
    return replace(
        row,
        inputs=(*row.inputs, *["ggresidual"] * fusion.has_residual),
        outputs=(*row.outputs, *["q"] * (fusion.is_curved or fusion.has_residual)),
        map=(*row.map, *after, *_if(fusion.activation, gate_ggy2)),
    )


def add_gx2(gx: Real, gx2: Real) -> Named:
    return {"gx": gx + gx2}


def add_ggamma2(ggamma: Real, ggamma2: Real) -> Named:
    return {"ggamma": ggamma + ggamma2}


def add_gmean2_gvar2(gmean: Real, gvar: Real, gmean2: Real, gvar2: Real) -> Named:
    return {"gmean": gmean + gmean2, "gvar": gvar + gvar2}


@functools.cache
def adding(plain: Operation, fusion: Fusion) -> Operation:
    """A backward pass with no activation, which adds its gradients to those of a second order."""
    backward = fused(plain, fusion._replace(activation=None, has_residual=False))
    is_fixed = "gmean" in backward.results
    return replace(
        backward,
        name=f"adding_{backward.name}",
        inputs=(*backward.inputs, "gx2"),
        given=(*backward.given, "ggamma2", *("gmean2", "gvar2") * is_fixed),
        solve=(*backward.solve, add_ggamma2, *_if(is_fixed, add_gmean2_gvar2)),
        map=(*backward.map, add_gx2),
        in_place="gx2",
        per_ghost=(*backward.per_ghost, *["ggamma2"] * fusion.has_ghosts),
    )
