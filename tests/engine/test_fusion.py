"""A residual sum, an activation and a mask in the same pass give what they give one by one."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbn

from ..devices import Cpu
from .fused import ACTIVATIONS, FULL_SIZE, assert_fused_right, fused_case, poison, run_fused
from .support import BFLOAT16, assert_close
from .test_operations import arrangements, scattered

LAYOUTS = pytest.mark.parametrize("shape", [(3, 3, 37), (40, 5)], ids=["planar", "interleaved"])


@LAYOUTS
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_with_a_residual_and_a_mask(device, rng, shape, activation):
    assert_fused_right(device, fused_case(rng, shape, offset=1e6), activation)


@pytest.mark.parametrize("activation", ["relu", ("leaky_relu", -0.3), "gelu"], ids=str)
def test_an_activation_alone(device, rng, activation):
    case = fused_case(rng, (3, 3, 37), dtype=np.float64, residual=False, mask=False)
    assert_fused_right(device, case, activation)


@pytest.mark.parametrize(
    ("dtype", "activation"), [(np.float16, "relu6"), (BFLOAT16, "silu")], ids=str
)
@LAYOUTS
def test_half_types(device, rng, shape, dtype, activation):
    assert_fused_right(device, fused_case(rng, shape, dtype=dtype), activation, modes=["train"])


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_a_gamma_of_zero(device, rng, activation):
    case = fused_case(rng, (3, 3, 37))
    case["gamma"][1] = 0
    assert_fused_right(device, case, activation)


def test_any_shape_axes_strides_and_mask(device):
    @settings(max_examples=150)
    @given(arrangements(20_000), st.data())
    def check(arrangement, data):
        (shape, axes), rng = arrangement, np.random.default_rng(0)
        case = fused_case(rng, shape, axes, np.float64, mask=False)
        kept = [axis % len(shape) for axis in axes]
        spans = [
            1 if a in kept else data.draw(st.sampled_from([n, n, 1])) for a, n in enumerate(shape)
        ]
        mask = rng.random(spans) < data.draw(st.sampled_from([0.3, 0.9, 1.0]))
        if np.broadcast_to(mask, shape).sum() < 8 * case["gamma"].size:
            mask[...] = True
        case["mask"] = (mask * 256).astype(data.draw(st.sampled_from([bool, np.int16, np.int64])))
        poison(case)
        arranged = {name: scattered(data, array) for name, array in case.items()}
        assert_fused_right(device, arranged, "silu", axes, ["train"])

    check()


@pytest.mark.parametrize(
    "shape",
    [(3, 2, 50_001), (301, 3, 515), (9, 70, 49), (2, 900, 9), (70_001, 3), (150_001, 1),
     (20_011, 5, 3), (900, 7, 20), (2500, 130)],
    ids=str,
)  # fmt: skip
def test_masked_work_that_is_cut_into_tiles(device, rng, shape):
    """The first half is padding, so whole chunks are empty."""
    case = fused_case(rng, shape, dtype=np.float64, offset=1e9)
    case["mask"].reshape(-1)[: case["mask"].size // 2] = False
    poison(case)
    assert_fused_right(device, case, "silu", modes=["train"])


@pytest.mark.parametrize("axis", [1, 2], ids=["planar", "last"])
def test_a_padded_batch_gets_what_its_sequences_get_unpadded(device, rng, axis):
    sequences = [rng.standard_normal((length, 3)) for length in (5, 40, 17)]
    mask = np.arange(40) < np.array([[5], [40], [17]])
    x = np.full((3, 40, 3), np.nan)
    x[mask] = np.concatenate(sequences)
    padded = device.put(np.ascontiguousarray(np.moveaxis(x, 2, axis)))
    options = {"channel_axis": axis, "mask": device.put(mask)}
    y = np.moveaxis(device.get(numbn.batch_norm(padded, **options)), axis, 2)
    assert_close(y[mask], device.get(numbn.batch_norm(device.put(x[mask]))))
    assert not y[~mask].any()
    moments = numbn.moments(padded, **options)
    assert moments.count == 62
    assert_close(device.get(moments.var), x[mask].var(0))


@LAYOUTS
@pytest.mark.parametrize("filler", [0.0, 1e30, -np.inf])
def test_what_a_masked_position_holds_changes_no_bit(device, rng, shape, filler):
    case = fused_case(rng, shape)
    filled = {name: np.nan_to_num(case[name], nan=filler) for name in FULL_SIZE}
    np.testing.assert_equal(*(run_fused(device, each, "gelu") for each in (case, case | filled)))


@LAYOUTS
def test_a_mask_of_nothing_is_an_empty_batch(device, rng, shape):
    case = fused_case(rng, shape)
    case["mask"][...] = False
    poison(case)
    results = run_fused(device, case, "silu")
    np.testing.assert_array_equal(results.pop("train/running_mean"), case["mean"])
    np.testing.assert_array_equal(results.pop("train/running_var"), case["var"])
    assert not any(result.any() for result in results.values())


@LAYOUTS
def test_a_value_at_a_kink_gets_the_gradient_of_the_side_that_forward_took(device, rng, shape):
    """The residual cancels all of z but its last bits."""
    case = fused_case(rng, shape, offset=1e3, mask=False) | {"gy": np.ones(shape, "f4")}
    for mode in ("train", "fixed"):
        z = run_fused(device, case | {"residual": 0 * case["gy"]}, None, modes=[mode])[f"{mode}/y"]
        nudged = z + np.spacing(z) * rng.integers(-1, 2, shape).astype("f4")
        found = run_fused(device, case | {"residual": -nudged}, "relu", modes=[mode])
        y, gradient = found[f"{mode}/y"], found[f"{mode}/gresidual"]
        assert 0.2 < (y > 0).mean() < 0.5
        np.testing.assert_array_equal(gradient, y > 0)


@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_nan_passes_through_and_extremes_are_exact(device, activation):
    x = device.put(np.float32([[np.nan, 1e30, -1e30, 0.0]] * 2))
    mean, var = device.put(np.zeros(4)), device.put(np.ones(4))
    options = {"residual": x, "mask": device.put(np.ones(2, bool)), "activation": activation}
    y = device.get(numbn.fixed_batch_norm(x, mean, None, mean, var, **options))
    high, low = 6 if activation == "relu6" else 1e30, -1e28 * (activation == "leaky_relu")
    np.testing.assert_allclose(y[0], [np.nan, high, low, 0], rtol=2e-7)


def test_stats_keep_their_own_beta_and_mask(rng):
    case = fused_case(rng, (3, 3, 37))
    x, gy, gamma, beta, mask, residual = map(
        case.get, ["x", "gy", "gamma", "beta", "mask", "residual"]
    )
    expected = run_fused(Cpu(), case, "relu")["train/gx"]
    _, stats = numbn.batch_norm_forward(
        x, gamma, beta, activation="relu", residual=residual, mask=mask
    )
    beta[...], mask[...] = 100, True
    for each in (stats, pickle.loads(pickle.dumps(stats))):
        gradients = numbn.batch_norm_backward(gy, x, gamma, each, residual=residual)
        np.testing.assert_array_equal(gradients.x, expected)
    for twin in (pickle.loads(pickle.dumps(gradients)), gradients._replace(x=None)):
        np.testing.assert_array_equal(twin.residual, gradients.residual)


@pytest.mark.parametrize("mode", ["train", "fixed"])
def test_the_layer(device, rng, mode):
    case = fused_case(rng, (3, 3, 37))
    expected = run_fused(device, case, "silu", modes=[mode])
    layer = numbn.BatchNorm(3, activation="silu", device=device.layer_device)
    names = {"gamma": "gamma", "beta": "beta", "running_mean": "mean", "running_var": "var"}
    layer.load_state_dict({ours: case[name] for ours, name in names.items()})
    layer = pickle.loads(pickle.dumps(layer.train(mode == "train")))
    assert "activation='silu'" in repr(layer)

    on = {name: device.put(array) for name, array in case.items()}
    found = {"y": layer(on["x"], residual=on["residual"], mask=on["mask"])}
    first = layer.backward(on["gy"])
    found |= {"gx": first.x, "gbeta": first.beta, "gresidual": first.residual}
    second = layer.double_backward(
        on["ggx"], on["gggamma"], on["ggbeta"], ggresidual=on["ggresidual"]
    )
    if mode == "fixed":  # the layer has no cotangents for its statistics
        expected = run_fused(device, case | {"ggmean": None, "ggvar": None}, "silu", modes=[mode])
    found |= {"gx2": second.x, "gbeta2": second.beta, "gresidual2": second.residual}
    for name, array in found.items():
        np.testing.assert_array_equal(device.get(array), expected[f"{mode}/{name}"], name)


def test_a_layer_counts_no_batch_that_is_all_padding():
    layer, x = numbn.BatchNorm(2), np.ones((3, 2), "f4")
    layer(x, mask=[0, 0, 0])
    with pytest.warns(RuntimeWarning, match="one value per channel"):
        layer(x, mask=[0, 1, 0])
    assert layer.batches == 1
