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
from typing import Any, NamedTuple

from . import family, formulas
from .activations import ACTIVATIONS, Activation
from .operations import Operation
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
    """The plain operation with these additions."""
    return plain if fusion is PLAIN else _fused(plain, fusion)


@functools.cache
def _fused(plain: Operation, fusion: Fusion) -> Operation:
    if fusion == PLAIN:
        return plain
    if fusion.has_ghosts:
        return family.in_ghosts(_fused(plain, fusion._replace(has_ghosts=False)))
    if fusion.is_renormalized:
        return family.renormalized(_fused(plain, fusion._replace(is_renormalized=False)))
    operation = replace(plain, activation=fusion.activation, is_masked=fusion.has_mask).extended(
        settings=_if(fusion.activation, "slope"), inputs=_if(fusion.has_residual, "residual")
    )
    if "gy" in plain.inputs:
        return _gradient(operation, fusion)
    if fusion.activation and "r" in plain.results:
        operation = keeping_z(operation)
    after = *_if(fusion.has_residual, add_residual), *_if(fusion.activation, activate)
    return operation.extended(map=after)


@functools.cache
def keeping_z(forward: Operation) -> Operation:
    """A training pass whose stats are enough to find z again."""
    more = [name for name in _Z if name not in forward.stats]
    return forward.extended(results=more, stats=more)


def _if(condition: object, *members: Any) -> tuple[Any, ...]:
    return members if condition else ()


def _gradient(operation: Operation, fusion: Fusion) -> Operation:
    if fusion.is_gated_by_y:
        operation = replace(operation, map=(z_from_y, gate_gy, *operation.map))
    elif fusion.activation:
        before = formulas.map_forward, *_if(fusion.has_residual, add_residual), gate_gy
        operation = replace(operation, map=(*before, *operation.map))
        if operation.stats:
            operation = operation.extended(given=_Z, stats=_Z)
        else:
            operation = operation.extended(given=["beta"], solve=[formulas.solve_forward])
    if "ggx" not in operation.inputs:
        return operation.extended(map=[to_residual], outputs=_if(fusion.has_residual, "gresidual"))
    bend = curve if fusion.is_curved else stay_straight
    return operation.extended(
        inputs=_if(fusion.has_residual, "ggresidual"),
        outputs=_if(fusion.is_curved or fusion.has_residual, "q"),
        map=(*_if(fusion.has_residual, add_ggresidual), bend, *_if(fusion.activation, gate_ggy2)),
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
    return replace(backward, name=f"adding_{backward.name}", in_place="gx2").extended(
        inputs=["gx2"],
        given=("ggamma2", *_if(is_fixed, "gmean2", "gvar2")),
        solve=(add_ggamma2, *_if(is_fixed, add_gmean2_gvar2)),
        map=[add_gx2],
        per_ghost=_if(fusion.has_ghosts, "ggamma2"),
    )
