"""Renormalization, ghost batches and batches of one value, beside the plain float64 reference."""

import pickle

import numpy as np
import pytest

import numbn

from ..reference import Reference
from .fused import FULL_SIZE, expected_fused, fused_case
from .support import assert_close, in_order, random_case

LIMITS = 1.3, 0.4  # these clip some channels and not others


def expected_family(case, activation, renorm, runs):
    """Each run is a plain norm of its own, whose parameters hold the corrections."""
    parts = []
    for rows in runs:
        own = {
            name: case[name] if case[name] is None else case[name][rows]
            for name in (*FULL_SIZE, "mask")
        }
        ratio, offset = 1.0, 0.0
        if renorm:
            mean, var = statistics(own)
            deviation = np.sqrt(case["var"] + 1e-5)
            ratio = np.clip(np.sqrt(var + 1e-5) / deviation, 1 / renorm[0], renorm[0])
            offset = np.clip((mean - case["mean"]) / deviation, -renorm[1], renorm[1])
        for gamma, beta in (("gamma", "beta"), ("gggamma", "ggbeta")):
            own |= {gamma: case[gamma] * ratio, beta: case[beta] + case[gamma] * offset}
        found = expected_fused(case | own, activation, modes=["train"])
        found = {name.removeprefix("train/"): array for name, array in found.items()}
        for order in ("", "2"):
            found[f"ggamma{order}"] = (
                ratio * found[f"ggamma{order}"] + offset * found[f"gbeta{order}"]
            )
        parts.append(found)
    whole = expected_fused(case, activation, modes=["train"])
    return {
        name: whole[f"train/{name}"]
        if name.startswith("running")
        else (sum if array.ndim == 1 else np.concatenate)([part[name] for part in parts])
        for name, array in parts[0].items()
    }


def statistics(case):
    x = np.moveaxis(case["x"].astype(float), 1, -1)
    valid = np.ones(x.shape[:-1], bool) if case["mask"] is None else case["mask"][:, 0]
    return (x[valid].mean(0), x[valid].var(0)) if valid.any() else (0.0, 0.0)


def run_layer(device, case, **options):
    on = {name: None if array is None else device.put(array) for name, array in case.items()}
    layer = numbn.BatchNorm(
        len(case["gamma"]), dtype=case["gamma"].dtype, device=device.layer_device, **options
    )
    names = {"gamma": "gamma", "beta": "beta", "running_mean": "mean", "running_var": "var"}
    layer.load_state_dict({ours: case[name] for ours, name in names.items()})
    layer = pickle.loads(pickle.dumps(layer))
    found = {"y": layer(on["x"], residual=on["residual"], mask=on["mask"])}
    first = layer.backward(on["gy"])
    second = layer.double_backward(
        on["ggx"], on["gggamma"], on["ggbeta"], ggresidual=on["ggresidual"]
    )
    found |= {f"g{name}": getattr(first, name) for name in ("x", "gamma", "beta", "residual")}
    found |= {
        f"g{name}2": getattr(second, name) for name in ("x", "gamma", "beta", "gy", "residual")
    }
    found |= {"running_mean": layer.running_mean, "running_var": layer.running_var}
    return {name: device.get(array) for name, array in found.items() if array is not None}


def assert_right(device, case, runs, activation=None, **options):
    actual = run_layer(device, case, activation=activation, **options)
    expected = expected_family(case, activation, options.get("renorm"), runs)
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert_close(actual[name], wanted, name, case["x"].dtype)


@pytest.mark.parametrize(
    ("options", "cuts"),
    [({"renorm": LIMITS}, []), ({"ghost": 12}, [12, 24]), ({"renorm": LIMITS, "ghost": 20}, [20])],
    ids=["renorm", "ghost", "both"],
)
@pytest.mark.parametrize("shape", [(30, 5, 37), (30, 5)], ids=["planar", "interleaved"])
def test_with_an_activation_a_residual_and_a_mask(device, rng, shape, options, cuts):
    case = fused_case(rng, shape, dtype=np.float64)
    assert_right(device, case, np.split(np.arange(30), cuts), "silu", **options)


@pytest.mark.parametrize(
    ("shape", "ghost", "cuts"),
    [
        ((17, 20), 8, [8]),  # a last run of one value joins the one before
        ((17, 20, 3), 8, [8, 16]),
        ((9, 20), 100, []),
        ((12, 1, 40), 1, range(1, 12)),
        ((3000, 70), 700, range(700, 3000, 700)),
    ],
)
def test_how_a_batch_is_cut_into_ghosts(device, rng, shape, ghost, cuts):
    case = fused_case(rng, shape, offset=1e3, residual=False, mask=False)
    case["x"] = in_order(case["x"], range(len(shape))[::-1])
    assert_right(device, case, np.split(np.arange(shape[0]), cuts), ghost=ghost)


def test_an_empty_first_ghost_costs_the_running_variance_no_digits(device, rng):
    case = fused_case(rng, (30, 5, 37), dtype=np.float64, offset=1e9)
    case["mask"][:12] = False
    assert_right(device, case, np.split(np.arange(30), [12, 24]), "silu", ghost=12)


def test_limits_of_one_and_zero_give_the_plain_norm(rng):
    x, running = (
        random_case(rng, (9, 3))["x"],
        {"running_mean": np.ones(3), "running_var": np.ones(3)},
    )
    np.testing.assert_array_equal(
        numbn.batch_norm(x, renorm=(1, 0), **running), numbn.batch_norm(x)
    )


def test_one_step_of_renormalization_is_that_of_keras(rng):
    keras = pytest.importorskip("tf_keras")
    case, limits = random_case(rng, (9, 5)), {"rmax": 1.3, "rmin": 1 / 1.3, "dmax": 0.4}
    theirs = keras.layers.BatchNormalization(epsilon=1e-5, renorm=True, renorm_clipping=limits)
    theirs.build((9, 5))
    deviation = np.sqrt(case["var"] + np.float32(1e-5))
    for names, value in [
        ("gamma", case["gamma"]),
        ("beta", case["beta"]),
        ("renorm_mean", case["mean"]),
        ("renorm_stddev", deviation),
    ]:
        getattr(theirs, names).assign(value)
    running = {"running_mean": case["mean"], "running_var": case["var"]}
    expected = theirs(case["x"], training=True).numpy()
    assert_close(
        numbn.batch_norm(case["x"], case["gamma"], case["beta"], renorm=LIMITS, **running), expected
    )


@pytest.mark.parametrize("mask", [None, [0, 1, 0]])
def test_a_batch_of_one_value_takes_the_running_statistics_if_allowed(device, rng, mask):
    case = random_case(rng, (3 if mask else 1, 4))
    layer = numbn.BatchNorm(4, allow_single=True, device=device.layer_device)
    state = {
        "gamma": case["gamma"],
        "beta": case["beta"],
        "running_mean": case["mean"],
        "running_var": case["var"],
    }
    layer.load_state_dict(state)
    y = device.get(layer(device.put(case["x"]), mask=mask and device.put(np.array(mask))))
    gx = device.get(layer.backward(device.put(case["gy"])).x)

    row = slice(1, 2) if mask else slice(1)
    reference = Reference(case["x"][row], case["gamma"], (1,), 1e-5, case["mean"], case["var"])
    assert_close(y[row], reference.forward(case["beta"]))
    assert_close(gx[row], reference.backward(case["gy"][row])[0])
    np.testing.assert_equal(layer.state_dict(), state | {"batches": 0, "version": 1})
    layer(device.put(rng.standard_normal((2, 4), np.float32)))
    assert layer.batches == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"renorm": (0.5, 1)}, ValueError, "renorm's r_max must be at least 1"),
        ({"renorm": (2, -1)}, ValueError, "its d_max at least 0"),
        ({"renorm": True}, TypeError, r"renorm must be None or \(r_max, d_max\)"),
        (
            {"renorm": (2, 1), "running_mean": None, "running_var": None},
            ValueError,
            "renorm needs running",
        ),
        ({"ghost": 0}, ValueError, "ghost must be at least 1"),
        ({"ghost": 2.0}, TypeError, "ghost must be None or a number of samples"),
        ({"ghost": 2, "channel_axis": 0}, ValueError, "ghost cuts x along axis 0"),
        (
            {"ghost": 2, "running_var": np.broadcast_to(np.ones(4), 4)},
            ValueError,
            "running_var is read-only",
        ),
    ],
)
def test_a_bad_option_changes_nothing(options, error, message):
    arrays = {"running_mean": np.zeros(4), "running_var": np.zeros(4), "out": np.zeros((4, 4))}
    with pytest.raises(error, match=message):
        numbn.batch_norm(np.eye(4), **arrays | options)
    assert not any(array.any() for array in arrays.values())
