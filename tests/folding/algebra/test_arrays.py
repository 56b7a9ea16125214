from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from numbn import fold
from numbn.fold import FoldError, Layout, ScaleShift

from . import reference
from .reference import batch_norm, random_norm, scale_shift

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
AXES = {
    "conv": ["oi...", "...io", "o...i"],
    "deconv": ["io...", "...oi", "...io", "i...o"],
    "depthwise": ["oi...", "...io", "mi...", "o...", "...im"],
}
CONV, DECONV, AFFINE = Layout("conv", "oi..."), Layout("deconv", "io..."), Layout("affine", "oi")


class Case(NamedTuple):
    kind: str
    axes: str
    groups: int
    inputs: int
    outputs: int
    kernel: tuple

    @property
    def layout(self):
        return Layout(self.kind, self.axes, 1 if self.kind == "depthwise" else self.groups)

    @property
    def shape(self):
        if self.kind == "deconv":
            return (self.inputs, self.outputs // self.groups, *self.kernel)
        return (self.outputs, self.inputs // self.groups, *self.kernel)

    def draw(self, rng, with_bias=True):
        x = rng.normal(size=(2, self.inputs, *(k + 5 for k in self.kernel)))
        weight = reference.stored(rng.normal(size=self.shape), self.kind, self.axes, self.inputs)
        return x, weight, rng.normal(size=self.outputs) if with_bias else None

    def run(self, x, weight, bias, **options):
        weight = reference.restored(weight, self.kind, self.axes, self.shape)
        return reference.layer(self.kind, x, weight, bias, self.groups, **options)


def cases():
    for axes in ("oi", "io"):
        yield from (Case("affine", axes, 1, 6, outputs, ()) for outputs in (6, 5))
    for kind, layouts in AXES.items():
        for axes in layouts:
            for groups in [6] if kind == "depthwise" else [1, 2, 6]:
                for outputs in (6, 12):
                    for kernel in [(3,), (3, 2), (2, 1, 3)]:
                        yield Case(kind, axes, groups, 6, outputs, kernel)


every_layer = pytest.mark.parametrize("case", list(cases()), ids=str)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_same(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=1e-10)


@every_layer
def test_folding_into_the_previous_layer_matches_pytorch(case, rng):
    options = {"stride": 2, "padding": 1} if case.kernel else {}
    for with_bias in (True, False):
        x, weight, bias = case.draw(rng, with_bias)
        norm = random_norm(rng, case.outputs)
        folded = fold.into_previous(weight, bias, scale_shift(norm), case.layout)
        expected = batch_norm(case.run(x, weight, bias, **options), norm)
        assert_same(case.run(x, *folded, **options), expected)


@every_layer
def test_folding_into_the_next_layer_matches_pytorch(case, rng):
    options = {"padding": 0, "stride": 2, "dilation": 2} if case.kernel else {}
    if case.kind == "deconv":
        options = {"padding": [2 * (k - 1) for k in case.kernel], "dilation": 2}
    for with_bias in (True, False):
        x, weight, bias = case.draw(rng, with_bias)
        norm = random_norm(rng, case.inputs)
        folded = fold.into_next(weight, bias, scale_shift(norm), case.layout, **options)
        expected = case.run(batch_norm(x, norm), weight, bias, **options)
        assert_same(case.run(x, *folded, **options), expected)


@every_layer
def test_the_scale_alone_moves_through_padding_and_activations(case, rng):
    options = {"stride": 2, "padding": 1} if case.kernel else {}
    x, weight, bias = case.draw(rng)
    x *= 5  # to reach the cap
    per_channel = (-1,) + (1,) * len(case.kernel)
    for activation, low, high in [(None, -np.inf, np.inf), ("relu", 0, np.inf), ("relu6", 0, 6)]:
        norm = random_norm(rng, case.inputs, positive=activation is not None)
        new, shift, cap = fold.scale_into_next(
            weight, scale_shift(norm), case.layout, activation=activation
        )
        assert (cap is None) == (activation != "relu6")
        cap = np.inf if cap is None else cap.reshape(per_channel)
        actual = case.run(np.clip(x + shift.reshape(per_channel), low, cap), new, bias, **options)
        assert_same(actual, case.run(batch_norm(x, norm).clip(low, high), weight, bias, **options))


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    kind=st.sampled_from(["conv", "deconv"]),
    k=st.integers(1, 3),
    padding=st.integers(0, 5),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 2),
)
def test_the_shift_is_refused_exactly_where_no_bias_could_hold_it(kind, k, **options):
    x = np.ones((1, 1, 16))
    weight = np.array([[[1.0, 10.0, 100.0][:k]]])
    response = reference.layer(kind, x, weight, None, **options)
    arguments = weight, None, ScaleShift([1], [1]), Layout.of("pytorch", kind)
    if (response == weight.sum()).all():
        assert fold.into_next(*arguments, **options)[1] == weight.sum()
    else:
        with pytest.raises(FoldError, match="scale_into_next"):
            fold.into_next(*arguments, **options)


@pytest.mark.parametrize(("order", "axis"), [("channels_first", 1), ("channels_last", 3)])
def test_a_norm_folds_through_a_flatten(order, axis, rng):
    x, weight, norm = rng.normal(size=(2, 3, 2, 3)), rng.normal(size=(5, 18)), random_norm(rng, 3)
    new, bias = fold.into_next(weight, None, scale_shift(norm), AFFINE, flatten=order)

    def flat(images):
        return np.moveaxis(images, 1, axis).reshape(2, -1)

    assert_same(flat(x) @ new.T + bias, flat(batch_norm(x, norm)) @ weight.T)


@pytest.mark.parametrize(
    ("shape", "lined_up"),
    [
        ((3, 4), (3, 4)),
        ((12,), (3, 4)),
        ((1, 3, 1), (3, 1)),
        ((3,), (3, 1)),
        ((4,), (4,)),
        ((), ()),
    ],
)
def test_an_affine_layer_may_have_several_output_axes(shape, lined_up, rng):
    x, weight, bias = rng.normal(size=5), rng.normal(size=(5, 3, 4)), rng.normal(size=(3, 4))
    scale, shift = rng.normal(size=shape), rng.normal(size=shape)
    expected = (np.tensordot(x, weight, 1) + bias) * scale.reshape(lined_up) + shift.reshape(
        lined_up
    )
    for axes in ("io", "oi"):
        stored = weight if axes == "io" else np.moveaxis(weight, 0, -1)
        new, offset = fold.into_previous(
            stored, bias, ScaleShift(scale, shift), Layout("affine", axes)
        )
        assert_same((np.tensordot(x, new, 1) if axes == "io" else new @ x) + offset, expected)


def gammas(*gamma, beta=None):
    return ScaleShift.from_batch_norm(gamma, beta, np.zeros(len(gamma)), np.ones(len(gamma)), eps=0)


@pytest.mark.parametrize(
    ("layout", "shape", "gamma", "expected"),
    [
        (Layout("deconv", "io...", 2), (2, 2, 1, 1), (1, 2, 3, 4), [[1, 2], [3, 4]]),
        (DECONV, (2, 2, 1, 1), (1, 2), [[1, 2], [1, 2]]),
        (Layout("affine", "io"), (2, 2), (1, 2), [[1, 2], [1, 2]]),
        (AFFINE, (2, 2), (1, 2), [[1, 1], [2, 2]]),
        (Layout("depthwise", "...im"), (1, 1, 2, 2), (1, 2, 3, 4), [[1, 2], [3, 4]]),
    ],
)
def test_square_weights_are_scaled_along_their_outputs(layout, shape, gamma, expected):
    weight, _ = fold.into_previous(np.ones(shape), None, gammas(*gamma), layout)
    assert weight.squeeze().tolist() == expected


@pytest.mark.parametrize(("dtype", "scale"), [(np.float16, 2e-5), (np.float32, 1e-37)])
def test_a_scale_under_which_the_weight_vanishes_does_not_leave_its_shift(dtype, scale):
    weight, layout = np.full((1, 2), 1e-3, dtype), Layout("affine", "oi")
    with pytest.raises(FoldError, match="the weight would vanish"):
        fold.scale_into_next(weight, ScaleShift([scale, 1], [1, 1]), layout)
    # A dead channel, whose shift is as small as its scale, does no harm.
    _, shift, _ = fold.scale_into_next(weight, ScaleShift([scale, 1], [scale, 1]), layout)
    assert_array_equal(shift, [1, 1])


FOLDS = {
    "previous": lambda weight, norm: fold.into_previous(weight, None, norm, AFFINE),
    "next": lambda weight, norm: fold.into_next(weight, None, norm, AFFINE),
    "scale": lambda weight, norm: fold.scale_into_next(weight, norm, AFFINE),
}


@pytest.mark.parametrize("direction", FOLDS)
def test_a_float16_channel_may_vanish_only_if_it_is_switched_off(direction):
    weight = np.full((2, 2), 2e-4, np.float16)

    def norm(gamma, deviation):
        return ScaleShift.from_batch_norm([gamma, 1], None, 0, [deviation**2, 1], eps=0)

    # Both have a scale of 1e-4, but the first channel's output is as large as the second's.
    live, dead = norm(gamma=1, deviation=1e4), norm(gamma=1e-4, deviation=1)
    for refused in (live, live.then(ScaleShift(1, 0))):
        with pytest.raises(FoldError, match="underflows in float16, in 1 of 2 channels"):
            FOLDS[direction](weight, refused)
    assert FOLDS[direction](weight, dead)[0][0, 0] == 0
    assert_allclose(FOLDS[direction](weight.astype(np.float32), live)[0][0, 0], 2e-8, rtol=1e-3)


@pytest.mark.parametrize("direction", FOLDS)
def test_without_statistics_a_float16_weight_may_vanish_only_beside_larger_ones(direction):
    weight = np.full((2, 2), 2e-4, np.float16)
    with pytest.raises(FoldError, match="underflows in float16, in 2 of 2 channels"):
        FOLDS[direction](weight, ScaleShift([1e-4, 1e-4], 0))
    assert FOLDS[direction](weight, ScaleShift([1e-4, 1], 0))[0][0, 0] == 0


def test_float16_weights_that_training_has_decayed_to_nothing_fold():
    weight = np.array([[0, 0], [6e-8, 0], [0.1, 0.2]], np.float16)
    norm = ScaleShift.from_batch_norm([1, 1e-3, 1], None, 0, [0, 1e-14, 1], eps=1e-5)
    assert_allclose(FOLDS["previous"](weight, norm)[0], weight, rtol=1e-3, atol=1e-7)


def test_the_new_bias_comes_from_the_unscaled_weight():
    weight, bias = fold.into_next(np.ones((1, 1, 1)), None, gammas(2, beta=[3]), CONV, padding=0)
    assert (weight.item(), bias.item()) == (2, 3)


def test_a_zero_gamma_folds_into_the_previous_layer():
    weight, bias = fold.into_previous(np.ones((1, 1, 1)), None, gammas(0, beta=[1]), CONV)
    assert (weight.item(), bias.item()) == (0, 1)


def test_one_weight_folds_under_two_norms_and_stays_as_it_was():
    weight, bias = np.ones((1, 1, 1)), np.ones(1)
    assert [fold.into_previous(weight, bias, gammas(g), CONV)[0].item() for g in (2, 3)] == [2, 3]
    assert (weight.item(), bias.item()) == (1, 1)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_direction_keeps_the_type_and_is_within_half_a_step_of_float64(dtype, rng):
    weight, bias = rng.normal(size=(4, 4, 3)).astype(dtype), rng.normal(size=4).astype(dtype)
    norm = scale_shift(random_norm(rng, 4, positive=True))

    def results(weight, bias):
        yield from fold.into_previous(weight, bias, norm, CONV)
        yield from fold.into_next(weight, bias, norm, CONV, padding="valid")
        yield from fold.scale_into_next(weight, norm, CONV, activation="relu6")

    exact = results(weight.astype(float), bias.astype(float))
    for actual, expected in zip(results(weight, bias), exact, strict=True):
        assert actual.dtype == dtype
        assert_allclose(actual.astype(float), expected, rtol=float(ml_dtypes.finfo(dtype).eps) / 2)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_results_are_rounded_once(dtype):
    step = float(ml_dtypes.finfo(dtype).eps)
    just_over_a_tie = 1 + step / 2 + 2**-40  # float32 would round it to the tie, then down
    weight, bias = fold.into_previous(
        np.ones((1, 1), dtype), None, ScaleShift(just_over_a_tie, -just_over_a_tie), AFFINE
    )
    assert (float(weight.item()), float(bias.item())) == (1 + step, -1 - step)


def test_a_weight_larger_than_a_block_is_scaled_throughout(rng):
    weight, scale = rng.normal(size=(301, 257)).astype(np.float32), rng.normal(size=257)
    new, _ = fold.into_previous(weight, None, ScaleShift(scale, 0), Layout("affine", "io"))
    assert_array_equal(new, (weight * scale).astype(np.float32))


def test_float32_subnormals_are_flushed():
    weight = np.array([[1e-30, 1.0]], np.float32)
    new, bias = fold.into_previous(weight, None, ScaleShift(1e-10, 1e-40), AFFINE)
    assert (new.tolist(), bias.item()) == ([[0, np.float32(1e-10)]], 0)


def test_two_maps_merge_in_order():
    merged = ScaleShift([2, 3], 1).then(ScaleShift(0.5, [10, 20]))
    assert (merged.scale.tolist(), merged.shift.tolist()) == ([1, 1.5], [10.5, 20.5])


def test_gamma_and_beta_may_be_absent():
    norm = ScaleShift.from_batch_norm(None, None, [[2.0]], [[3.0]], eps=1)
    assert (norm.scale.tolist(), norm.shift.tolist()) == ([[0.5]], [[-1]])


@pytest.mark.parametrize(
    ("framework", "expected"),
    [
        ("pytorch", "oi... io... oi... oi"),
        ("onnx", "oi... io... oi... io"),
        ("chainer", "oi... io... mi... oi"),
        ("nnabla", "oi... io... o... io"),
        ("keras", "...io ...oi ...im io"),
        ("tensorflow", "...io ...oi ...im io"),
        ("flax", "...io ...io ...io io"),
    ],
)
def test_each_framework_has_its_layouts(framework, expected):
    kinds = ["conv", "deconv", "depthwise", "affine"]
    assert [Layout.of(framework, kind).axes for kind in kinds] == expected.split()


W = np.ones((2, 2, 3))
TWO = gammas(1, 1)
REFUSALS = {
    "not positive in 1 of 2": lambda: ScaleShift.from_batch_norm(None, None, [0, 0], [1, 0], eps=0),
    "eps must be": lambda: ScaleShift.from_batch_norm(None, None, [0], [1], eps=-1e-5),
    "mean is not finite": lambda: ScaleShift.from_batch_norm(None, None, [np.nan], [1], eps=0),
    "differ in shape": lambda: ScaleShift.from_batch_norm([1], None, [0, 0], [1, 1], eps=0),
    "not real numbers": lambda: ScaleShift([1j], 0),
    "weight is int8": lambda: fold.into_previous(W.astype(np.int8), None, TWO, CONV),
    "weight is float8": lambda: fold.into_previous(
        W.astype(ml_dtypes.float8_e5m2), None, TWO, CONV
    ),
    "not finite in float16": lambda: fold.into_previous(W.astype("f2"), None, gammas(1, 1e5), CONV),
    "not finite in bfloat16": lambda: fold.into_previous(
        W.astype(ml_dtypes.bfloat16), None, gammas(1, 1e39), CONV
    ),
    "weight is not finite": lambda: fold.into_previous(W * np.nan, None, TWO, CONV),
    "2 output channels, but the norm has 1": lambda: fold.into_previous(W, None, gammas(1), CONV),
    "2 input channels, but the norm has 1": lambda: fold.scale_into_next(W, gammas(1), CONV),
    "bias has shape": lambda: fold.into_previous(W, np.ones(3), TWO, CONV),
    "does not line up": lambda: fold.into_previous(W, None, TWO, AFFINE),
    "too few axes": lambda: fold.into_previous(W[0], None, TWO, CONV),
    "it is empty": lambda: fold.into_previous(W[:0], None, TWO, CONV),
    "do not divide into 3": lambda: fold.into_previous(W, None, TWO, Layout("conv", "oi...", 3)),
    "must have length 1": lambda: fold.into_previous(W, None, TWO, Layout("depthwise", "oi...")),
    "only for some paddings": lambda: fold.into_next(W, None, TWO, CONV),
    "zeros that pad": lambda: fold.into_next(W, None, TWO, CONV, padding="same"),
    "borders see fewer": lambda: fold.into_next(W, None, TWO, DECONV, padding=[(2, 1)]),
    "padding below k - 1": lambda: fold.into_next(W, None, TWO, DECONV, padding=0, dilation=2**62),
    "does not fit a kernel": lambda: fold.into_next(W, None, TWO, CONV, padding=[0, 0]),
    "if a flatten lies": lambda: fold.into_next(np.ones((3, 4)), None, TWO, AFFINE),
    "scale is zero": lambda: fold.scale_into_next(W, gammas(0, 1), CONV),
    "scale is negative": lambda: fold.scale_into_next(W, gammas(-1, 1), CONV, activation="relu"),
    "activation must be": lambda: fold.scale_into_next(W, TWO, CONV, activation="gelu"),
    "is no conv layout": lambda: Layout("conv", "oi"),
    "unknown kind": lambda: Layout("dense", "oi"),
    "unknown framework": lambda: Layout.of("caffe", "conv"),
    "groups must be": lambda: Layout("conv", "oi...", 0),
    "has no groups": lambda: Layout("affine", "oi", 2),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_refusal_gives_its_reason(reason):
    with pytest.raises(FoldError, match=reason):
        REFUSALS[reason]()


class TestLargeMeans:
    """A fold into the next layer may cost the layer's type a third of its digits."""

    @staticmethod
    def into_next(dtype, mean, deviation=1.0, weight=((1, -1, 2),)):
        norm = ScaleShift.from_batch_norm(1, 0, np.ones(3) * mean, deviation**2, eps=0)
        return fold.into_next(np.array(weight, dtype), None, norm, AFFINE)

    @pytest.mark.parametrize(
        ("dtype", "limit"), list(zip(FLOATS, [12.7, 6.35, 256, 2.08e5], strict=True))
    )
    def test_the_limit(self, dtype, limit):
        _, bias = self.into_next(dtype, 0.9 * limit)
        assert_allclose(bias.astype(float), -1.8 * limit, 2**-8)
        with pytest.raises(FoldError, match=f"mean is large.* limit for {np.dtype(dtype).name}"):
            self.into_next(dtype, 1.1 * limit)

    def test_a_channel_counts_by_its_weight(self):
        self.into_next(np.float16, [0, 0, 100], weight=[[1, 1, 0.01]])
        with pytest.raises(FoldError, match="mean is large"):
            self.into_next(np.float16, [0, 0, 100], weight=[[1, 1, 0.01], [0.01, 0.01, 1]])

    def test_inputs_that_the_layers_type_cannot_hold_are_refused(self):
        with pytest.raises(FoldError, match="which float16 cannot hold"):
            self.into_next(np.float16, 0, deviation=2e4, weight=[[1e3, 1e3, 1e3]])

    def test_a_fold_into_the_layer_before_cancels_nothing_new(self):
        norm = ScaleShift.from_batch_norm(1, 0, [1000], [1], eps=0)
        assert fold.into_previous(np.float16([[2]]), np.float16([1000]), norm, AFFINE) == (2, 0)
