"""Running every operation with an activation, a residual and a mask, beside the reference.

The reference knows nothing of masks: it is given the valid positions alone, as a batch of rows.
"""

import numpy as np

import numbn

from ..reference import Reference, activation_at
from .support import assert_close, random_case

ACTIVATIONS = [None, "relu", "relu6", "leaky_relu", "hardswish", "silu", "gelu"]
FULL_SIZE = ("x", "gy", "ggx", "residual", "ggresidual")
MODES = ("train", "fixed")


def fused_case(rng, shape, axes=(1,), dtype=np.float32, offset=0.0, residual=True, mask=True):
    """Its z reaches every kink, and is NaN wherever it is masked."""
    case = random_case(rng, shape, axes, dtype, offset)
    case["gamma"], case["beta"] = case["gamma"] * 2, case["beta"] + 1
    more = rng.standard_normal((2, *shape)).astype(dtype) if residual else (None, None)
    case |= dict(zip(FULL_SIZE[3:], more, strict=True)) | {"mask": None}
    if mask:
        kept = [axis % len(shape) for axis in axes]
        case["mask"] = rng.random([1 if a in kept else n for a, n in enumerate(shape)]) < 0.7
        poison(case)
    return case


def poison(case):
    for name in FULL_SIZE:
        if case[name] is not None:
            np.copyto(case[name], np.nan, where=case["mask"] == 0, casting="unsafe")


def run_fused(device, case, activation, axes=(1,), modes=MODES):
    """Every result by name, in each of the modes."""
    on = {name: None if array is None else device.put(array) for name, array in case.items()}
    x, gy, gamma, beta, residual = map(on.get, ("x", "gy", "gamma", "beta", "residual"))
    options = {"channel_axis": axes, "activation": activation, "mask": on["mask"]}
    options |= {"residual": residual}
    cotangents, more = [on["ggx"], on["gggamma"], on["ggbeta"]], {"ggresidual": on["ggresidual"]}
    found = {}
    for mode in modes:
        if mode == "train":
            own = {f"running_{name}": device.put(case[name].copy()) for name in ("mean", "var")}
            y, stats = numbn.batch_norm_forward(x, gamma, beta, **own, **options)
            point = gy, x, gamma, stats
            first = numbn.batch_norm_backward(*point, residual=residual)
            second = numbn.batch_norm_double_backward(
                *cotangents, *point, residual=residual, **more
            )
        else:
            own, point = {}, (gy, x, gamma, on["mean"], on["var"])
            y = numbn.fixed_batch_norm(x, gamma, beta, on["mean"], on["var"], **options)
            first = numbn.fixed_batch_norm_backward(*point, beta=beta, **options)
            second = numbn.fixed_batch_norm_double_backward(
                *cotangents, on["ggmean"], on["ggvar"], *point, beta=beta, **options, **more
            )
        own |= {"y": y, "gresidual": first.residual}
        own |= {"gbeta2": second.beta, "gresidual2": second.residual}
        own |= {f"g{name}": array for name, array in first._asdict().items()}
        own |= {f"g{name}2": array for name, array in second._asdict().items()}
        found |= {f"{mode}/{name}": device.get(a) for name, a in own.items() if a is not None}
    return found


def expected_fused(case, activation, axes=(1,), modes=MODES):
    shape = case["x"].shape
    kept = sorted(axis % len(shape) for axis in axes)
    order = [axis for axis in range(len(shape)) if axis not in kept] + kept
    channel_shape = [shape[axis] for axis in kept]

    def rows_of(array):
        return np.broadcast_to(array, shape).transpose(order).reshape(-1, *channel_shape)

    mask = rows_of(True if case["mask"] is None else case["mask"] != 0)
    valid = mask.reshape(len(mask), -1)[:, 0]
    x, gy, ggx, residual, ggresidual = (
        rows_of(0.0 if case[name] is None else case[name].astype(float))[valid]
        for name in FULL_SIZE
    )

    def in_place(rows):
        whole = np.zeros(mask.shape)
        whole[valid] = rows
        return whole.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))

    found = {}
    for mode in modes:
        given = ("mean", "var") if mode == "fixed" else ()
        reference = Reference(x, case["gamma"], range(1, x.ndim), 1e-5, *map(case.get, given))
        y, slope, curvature = activation_at(activation, reference.forward(case["beta"]) + residual)
        names = "x", "gamma", "beta", *given
        own = dict(zip([f"g{name}" for name in names], reference.backward(gy * slope), strict=True))

        cotangents = [case[f"gg{name}"] for name in names[1:]]
        gx2, ggamma2, *others, w = reference.double_backward(gy * slope, ggx, *cotangents)
        q = (w + ggresidual) * gy * curvature
        for name, plain, through in zip(
            names, [gx2, ggamma2, 0, *others], reference.backward(q), strict=True
        ):
            own[f"g{name}2"] = plain + through
        own |= {"y": y, "ggy2": (w + ggresidual) * slope}
        if case["residual"] is not None:
            own |= {"gresidual": gy * slope, "gresidual2": q}
        if mode == "train":
            running = reference.running(case["mean"], case["var"], 0.9)
            own |= dict(zip(["running_mean", "running_var"], running, strict=True))
        found |= {f"{mode}/{n}": in_place(a) if a.ndim == x.ndim else a for n, a in own.items()}
    return found


def assert_fused_right(device, case, activation, axes=(1,), modes=MODES):
    actual = run_fused(device, case, activation, axes, modes)
    expected = expected_fused(case, activation, axes, modes)
    assert actual.keys() == expected.keys()
    # A curved second order passes through two full-size arrays of x's type.
    passes_twice = case["x"].itemsize == 2 and activation in ACTIVATIONS[4:]
    for name, wanted in expected.items():
        if passes_twice and name.endswith("2"):
            last_place = float(np.spacing(case["x"].dtype.type(1)))
            np.testing.assert_allclose(
                actual[name].astype(float),
                wanted,
                0,
                2 * last_place * abs(wanted).max(),
                err_msg=name,
            )
        else:
            assert_close(actual[name], wanted, name, case["x"].dtype)
    return actual
