"""TensorFlow graphs. Every case runs before and after in TensorFlow itself."""

from pathlib import Path

import numpy as np
import pytest

from numbn import graph
from numbn.fold import FoldError

from ...reference import Reference

tf = pytest.importorskip("tensorflow")
v1, raw = tf.compat.v1, tf.raw_ops
DATA = Path(__file__).parents[2] / "data"
NORMS = {
    "FusedBatchNorm",
    "FusedBatchNormV2",
    "FusedBatchNormV3",
    "BatchNormWithGlobalNormalization",
}
rng = np.random.default_rng()


@pytest.fixture(autouse=True)
def _seeded():
    rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


def random(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def positive(*shape):
    return rng.uniform(0.5, 2, shape).astype(np.float32)


def conv(x, outputs, kernel=1, padding="VALID", inputs=None, **options):
    inputs = inputs or x.shape[1 if options.get("data_format") == "NCHW" else -1]
    return tf.nn.conv2d(x, random(kernel, kernel, inputs, outputs), 1, padding, **options)


def fused(x, op="FusedBatchNormV3", gamma=None, data_format="NHWC", is_training=False):
    n = x.shape[data_format.index("C")]
    return getattr(raw, op)(
        x=x,
        scale=random(n) if gamma is None else gamma,
        offset=random(n),
        mean=random(n),
        variance=positive(n),
        epsilon=0.01,
        data_format=data_format,
        is_training=is_training,
    )[0]


def frozen(x, shape=None, scale=True, shift=True):
    """A norm as Keras writes it."""
    shape = shape or [x.shape[-1]]
    mean, var = tf.constant(random(*shape), name="mean"), tf.constant(positive(*shape), name="var")
    beta, gamma = random(*shape) if shift else None, positive(*shape) if scale else None
    return tf.nn.batch_normalization(x, mean, var, beta, gamma, 0.01)


def build(function, shape=(None, 5, 5, 4), dtype=tf.float32):
    with tf.Graph().as_default() as built:
        tf.identity(function(v1.placeholder(dtype, shape, name="x")), name="y")
    return built.as_graph_def()


def run(model, x, outputs="y:0"):
    if any(node.op == "Conv2D" and node.attr["data_format"].s == b"NCHW" for node in model.node):
        # On most CPUs only TensorFlow's compiler can run a channels-first convolution.
        def imported(x):
            return tf.import_graph_def(model, {"x:0": x}, [outputs])[0]

        return tf.function(imported, jit_compile=True, autograph=False)(tf.constant(x)).numpy()
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(model, name="")
        return session.run(outputs, {"x:0": x})


def random_input(model):
    (x,) = (node for node in model.node if node.name == "x")
    shape = [dim.size if dim.size > 0 else 3 for dim in x.attr["shape"].shape.dim]
    return (3 * random(*shape)).astype(tf.as_dtype(x.attr["dtype"].type).as_numpy_dtype)


def checked_fold(model, tolerance=1e-5, **options):
    original = model.SerializeToString(deterministic=True)
    folded, report = graph.fold(model, **options)
    assert model.SerializeToString(deterministic=True) == original
    x = random_input(model)
    before, after = run(model, x), run(folded, x)
    np.testing.assert_allclose(after, before, 0, tolerance * np.abs(before).max())
    assert graph.fold(folded, **options)[0] == folded
    return folded, report


def ops(model):
    return [node.op for node in model.node if node.op not in ("Placeholder", "Const", "Identity")]


def unused(model):
    read = {name.lstrip("^").partition(":")[0] for node in model.node for name in node.input}
    return {node.name for node in model.node} - read


def assert_folds(model, expected_ops, **options):
    folded, report = checked_fold(model, **options)
    assert ops(folded) == expected_ops.split()
    assert not report.kept
    assert unused(folded) == unused(model)
    return folded


def assert_stays(model, reason, **options):
    folded, report = checked_fold(model, **options)
    assert folded == model
    (kept,) = report.kept
    assert reason in kept.reason


@pytest.mark.parametrize(
    ("name", "recorded", "norms"),
    [("keras_frozen", "keras_model_io", 4), ("tf_fused_frozen", "tf_fused_frozen_io", 2)],
)
def test_frozen_graphs_lose_every_norm_and_reproduce_their_outputs(name, recorded, norms):
    folded, report = graph.fold(v1.GraphDef.FromString((DATA / f"{name}.pb").read_bytes()))
    assert (len(report.folded), report.kept) == (norms, ())
    assert not {"Mul", "Rsqrt", *NORMS} & set(ops(folded))
    assert unused(folded) == {"Identity"}
    with np.load(DATA / f"{recorded}.npz") as io:
        np.testing.assert_allclose(run(folded, io["x"], "Identity:0"), io["y"], 0, 1e-5)


@pytest.mark.parametrize("op", ["FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"])
@pytest.mark.parametrize("order", ["NHWC", "NCHW"])
def test_a_fused_norm_folds_through_a_bias_add(op, order):
    def net(x):
        x = tf.nn.bias_add(conv(x, 4, 3, "SAME", data_format=order), random(4), order)
        return fused(x, op, data_format=order)

    assert_folds(build(net, (None, 4, 4, 4)), "Conv2D BiasAdd")


def with_global_norm(model, scales):
    """Swap in the old operation, which today's Python refuses to create."""
    for node in model.node:
        if node.op == "FusedBatchNorm":
            x, gamma, beta, mean, var = node.input
            node.op, node.input[:] = "BatchNormWithGlobalNormalization", [x, mean, var, beta, gamma]
            node.attr["variance_epsilon"].f = node.attr["epsilon"].f
            node.attr["scale_after_normalization"].b = scales
            for name in set(node.attr) - {"T", "variance_epsilon", "scale_after_normalization"}:
                del node.attr[name]
    model.versions.producer = 8
    return model


@pytest.mark.parametrize("scales", [True, False])
def test_the_global_norm_uses_gamma_only_when_it_says_so(scales):
    model = build(lambda x: fused(conv(x, 3), "FusedBatchNorm"))
    assert_folds(with_global_norm(model, scales), "Conv2D BiasAdd")


@pytest.mark.parametrize("is_global", [True, False])
def test_a_norm_with_nowhere_to_go_absorbs_its_neighbours(is_global):
    model = build(lambda x: frozen(fused(x, "FusedBatchNorm")))
    folded, _ = checked_fold(with_global_norm(model, False) if is_global else model)
    assert len(ops(folded)) == 1


@pytest.mark.parametrize("multiplier", [1, 2, 3])
def test_a_depthwise_conv_takes_norms_from_both_sides(multiplier):
    def net(x):
        return fused(
            tf.nn.depthwise_conv2d(fused(x), random(2, 2, 4, multiplier), [1] * 4, "VALID")
        )

    assert_folds(build(net), "DepthwiseConv2dNative BiasAdd")


def test_a_depthwise_multiplier_counts_fastest():
    def net(x):
        x = tf.nn.depthwise_conv2d(x, tf.ones((1, 1, 2, 2)), [1] * 4, "VALID")
        return x * [1.0, 2, 3, 4]

    folded = assert_folds(build(net, (1, 1, 1, 2)), "DepthwiseConv2dNative")
    assert stored(folded, "depthwise/weight").tolist() == [[[[1, 2], [3, 4]]]]


def test_a_grouped_conv_takes_norms_from_both_sides():
    assert_folds(build(lambda x: frozen(conv(frozen(x), 6, 2, inputs=2))), "Conv2D Add")


def test_a_grouped_conv_whose_input_has_no_known_shape_still_runs():
    assert_folds(build(lambda x: frozen(conv(tf.sin(x), 6, 2, inputs=2))), "Sin Conv2D Add")


def test_a_conv3d_takes_norms_from_both_sides():
    def net(x):
        return frozen(tf.nn.conv3d(frozen(x), random(2, 2, 2, 2, 2), [1] * 5, "VALID"))

    assert_folds(build(net, (None, 3, 3, 3, 2)), "Conv3D BiasAdd")


def test_a_conv1d_takes_a_norm_through_its_squeeze():
    model = build(lambda x: frozen(tf.nn.conv1d(x, random(3, 2, 2), 1, "SAME")), (None, 5, 2))
    assert_folds(model, "ExpandDims Conv2D BiasAdd Squeeze")


def deconv(x, kernel, stride, padding, size):
    weight = random(kernel, kernel, 4, 4)
    return tf.nn.conv2d_transpose(x, weight, [3, size, size, 4], stride, padding)


def test_a_norm_folds_into_the_square_deconv_before_it():
    model = build(lambda x: fused(deconv(x, 3, 2, "SAME", 10)))
    assert_folds(model, "Conv2DBackpropInput BiasAdd")


def test_a_norm_folds_into_a_pointwise_deconv_after_it():
    assert_folds(build(lambda x: deconv(fused(x), 1, 1, "SAME", 5)), "Conv2DBackpropInput BiasAdd")


@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
def test_a_square_matmul_takes_norms_on_the_right_axes(transpose_a, transpose_b):
    def net(x):
        x = frozen(x, (4, 1) if transpose_a else (4,))
        return frozen(tf.matmul(x, random(4, 4), transpose_a, transpose_b))

    assert_folds(build(net, (4, 4)), "MatMul BiasAdd")


def test_a_batched_matmul_takes_norms_from_both_sides():
    model = build(
        lambda x: frozen(tf.matmul(frozen(x), random(4, 4), adjoint_b=True)), (None, 4, 4)
    )
    assert_folds(model, "BatchMatMulV2 BiasAdd")


def test_a_norm_folds_through_the_batch_to_space_of_an_atrous_conv():
    model = build(lambda x: fused(tf.nn.atrous_conv2d(x, random(3, 3, 4, 2), 2, "SAME")))
    assert_folds(model, "SpaceToBatchND Conv2D BiasAdd BatchToSpaceND")


def test_a_norm_of_channels_that_batch_to_space_has_mixed_stays():
    def net(x):
        return fused(tf.batch_to_space(conv(x, 2), [1, 1, 2], [[0, 0], [0, 0], [1, 1]]))

    assert_stays(build(net, (2, 2, 2, 2)), "several axes")


@pytest.mark.parametrize("op", ["Concat", "ConcatV2"])
@pytest.mark.parametrize("axis", [0, 2, 3])
def test_a_norm_folds_through_a_concat(op, axis):
    def net(x):
        parts = [conv(x, width) for width in ((1, 2, 3) if axis == 3 else (2, 2, 2))]
        if op == "Concat":
            return fused(raw.Concat(concat_dim=axis, values=parts))
        return fused(tf.concat(parts, axis - 4))

    assert_folds(build(net), "Conv2D BiasAdd " * 3 + op)


@pytest.mark.parametrize("order", ["NHWC", "NCHW"])
def test_a_norm_folds_through_a_flatten(order):
    def net(x):
        x = tf.nn.max_pool2d(tf.nn.relu(conv(x, 2, 3, data_format=order)), 2, 2, "SAME", order)
        x = tf.reshape(fused(x, data_format=order), [tf.shape(x)[0], 8])
        return tf.matmul(x, random(8, 3))

    expected = "Conv2D Relu MaxPool Shape StridedSlice Pack Reshape MatMul BiasAdd"
    assert_folds(build(net, (None, 5, 5, 5)), expected)


@pytest.mark.parametrize(
    ("clamp", "expected"), [(tf.nn.relu, "Add Relu"), (tf.nn.relu6, "Add Relu Minimum")]
)
@pytest.mark.parametrize("order", ["NHWC", "NCHW"])
def test_a_positive_scale_moves_through_a_clamp(clamp, expected, order):
    def net(x):
        x = clamp(fused(x, gamma=positive(4), data_format=order))
        return conv(x, 2, 3, "SAME", data_format=order)

    model = build(net, (None, 4, 4, 4))
    assert_folds(model, f"{expected} Conv2D", partial=True)
    assert_stays(model, "is in the way")


def test_a_negative_scale_does_not_move_through_a_relu():
    model = build(lambda x: conv(tf.nn.relu(fused(x, gamma=-positive(4))), 2))
    assert_stays(model, "negative", partial=True)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: conv(x, 2, 3, "SAME"),
        lambda x: conv(x, 2, 1, [[0, 0], [0, 1], [0, 0], [0, 0]]),
        lambda x: deconv(x, 2, 1, "VALID", 6),
        lambda x: deconv(x, 1, 2, "SAME", 10),
    ],
)
def test_only_the_scale_moves_into_a_layer_whose_borders_differ(layer):
    model = build(lambda x: layer(fused(x)))
    assert_stays(model, "the shift cannot move")
    assert ops(checked_fold(model, partial=True)[0])[0] == "Add"


@pytest.mark.parametrize("order", ["NHWC", "NCHW"])
def test_a_deconv_that_states_only_its_height_and_width_takes_a_norm(order):
    def net(x):
        sizes = {"input_sizes": [5, 5], "strides": [1] * 4, "data_format": order}
        x = raw.Conv2DBackpropInput(
            filter=random(2, 2, 3, 4), out_backprop=x, padding="VALID", **sizes
        )
        return fused(x, data_format=order)

    model = build(net, (None, 4, 4, 4))
    if order == "NHWC":
        assert_folds(model, "Conv2DBackpropInput BiasAdd")
    else:  # which TensorFlow runs on a GPU only
        assert stored(graph.fold(model)[0], "Conv2DBackpropInput/bias").shape == (3,)


@pytest.mark.parametrize(
    ("combine", "op"),
    [(tf.add, "AddV2"), (tf.subtract, "Sub"), (lambda *terms: tf.add_n(terms), "AddN")],
)
def test_a_norm_folds_through_a_sum_and_one_term_takes_the_shift(combine, op):
    def net(x):
        return fused(combine(conv(x, 3), tf.nn.bias_add(conv(x, 3, 3, "SAME"), random(3))))

    assert_folds(build(net), f"Conv2D Conv2D BiasAdd {op}")


def test_a_norm_after_a_sum_with_a_broadcast_term_stays():
    assert_stays(build(lambda x: fused(conv(x, 3) + conv(x, 1))), "broadcast over its channels")


def test_a_norm_after_a_residual_sum_stays():
    assert_stays(build(lambda x: fused(conv(x, 4) + tf.tanh(x))), "Tanh")


SPATIAL = [[0, 0], [1, 2], [2, 0], [0, 0]]


@pytest.mark.parametrize(
    ("between", "op"),
    [
        (lambda x: tf.nn.avg_pool2d(x, 3, 2, "SAME"), "AvgPool"),
        (lambda x: tf.reduce_mean(x, [1, 2], keepdims=True), "Mean"),
        (lambda x: tf.pad(x, SPATIAL, "REFLECT"), "MirrorPad"),
        (lambda x: tf.image.resize(x, [7, 9]), "ResizeBilinear"),
        (lambda x: tf.image.resize(x, [7, 9], "nearest"), "ResizeNearestNeighbor"),
    ],
)
def test_any_norm_folds_through_an_average_in_both_directions(between, op):
    assert_folds(build(lambda x: fused(between(conv(x, 3)))), f"Conv2D BiasAdd {op}")
    assert_folds(build(lambda x: conv(between(fused(x)), 3)), f"{op} Conv2D BiasAdd")


@pytest.mark.parametrize("order", ["NHWC", "NCHW"])
def test_a_norm_folds_through_a_global_pool_into_the_classifier(order):
    def net(x):
        pooled = tf.reduce_mean(fused(x, data_format=order), [order.index(c) for c in "HW"])
        return tf.matmul(pooled, random(4, 3))

    assert_folds(build(net, (None, 4, 4, 4)), "Mean MatMul BiasAdd")


@pytest.mark.parametrize("last", [1, 0, -1])
def test_only_a_positive_scale_moves_through_a_max_pool(last):
    gamma = np.array([1, 2, last], np.float32)
    model = build(lambda x: fused(tf.nn.max_pool2d(conv(x, 3), 2, 2, "SAME"), gamma=gamma))
    if last > 0:
        assert_folds(model, "Conv2D BiasAdd MaxPool")
    else:
        assert_stays(model, "negative or zero in 1 of 3 channels")


def test_only_the_scale_moves_through_zeros():
    assert_stays(build(lambda x: fused(tf.pad(conv(x, 2), SPATIAL))), "pads with zeros")
    model = build(lambda x: conv(tf.pad(fused(x), SPATIAL), 2))
    assert_stays(model, "A partial fold moves the scale alone")
    assert_folds(model, "Add Pad Conv2D", partial=True)


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda x: tf.pad(x, SPATIAL, constant_values=1), "a constant other than zero"),
        (lambda x: tf.pad(x, [[0, 0]] * 3 + [[1, 0]], "REFLECT"), "pads its channels"),
        (lambda x: tf.reduce_sum(x, [1], keepdims=True), "no plain average"),
    ],
)
def test_a_norm_stays_beside_what_is_no_average_of_one_channel(between, reason):
    assert_stays(build(lambda x: conv(between(fused(x)), 2)), reason, partial=False)
    assert_stays(build(lambda x: fused(between(conv(x, 2)))), reason)


def test_a_norm_is_in_training_mode_unless_it_says_otherwise():
    model = build(lambda x: fused(conv(x, 2), is_training=True))
    assert_stays(model, "training mode")
    del model.node[-2].attr["is_training"]
    assert_stays(model, "training mode")


def test_a_constant_that_is_named_among_the_outputs_can_still_be_fed():
    model = build(lambda x: fused(conv(x, 2)) / tf.constant(2.0, name="temperature"))
    folded, report = graph.fold(model, outputs=["temperature"])
    feeds, results = {"x:0": random_input(model), "temperature:0": 5}, []
    for each in (model, folded):
        with tf.Graph().as_default(), v1.Session() as session:
            tf.import_graph_def(each, name="")
            results.append(session.run("y:0", feeds))
    np.testing.assert_allclose(*results, 0, 1e-5)
    assert len(report.folded) == 1


def test_a_norm_whose_other_outputs_are_used_stays():
    model = build(lambda x: (y := fused(conv(x, 2))) + 0 * tf.tanh(y.op.outputs[1]))
    assert_stays(model, "more than its first output")


def test_a_value_with_a_second_consumer_stays():
    assert_stays(build(lambda x: fused(y := conv(x, 2)) + y), "more than once")


def test_a_named_output_stays():
    assert_stays(build(lambda x: fused(conv(x, 2))), "graph output", outputs=["Conv2D:0"])


def test_a_vector_along_the_width_stays():
    assert_stays(build(lambda x: conv(x, 5) * random(5, 1)), "another axis")


def test_a_weight_that_can_be_fed_stays():
    def net(x):
        weight = v1.placeholder_with_default(random(1, 1, 4, 2), (1, 1, 4, 2))
        return fused(tf.nn.conv2d(x, weight, 1, "VALID"))

    assert_stays(build(net), "also a graph input")


def test_a_shared_weight_is_copied():
    def net(x):
        weight = tf.constant(random(1, 1, 4, 2))
        a, b, c = (tf.nn.conv2d(x, weight, 1, "VALID") for _ in range(3))
        return fused(a) * fused(b) * c

    assert_folds(build(net), "Conv2D BiasAdd Conv2D BiasAdd Conv2D Mul Mul")


@pytest.mark.parametrize(
    ("waits", "target", "reason"),
    [("y", "Conv2D", "has a control edge"), ("FusedBatchNormV3", "x", "waits on a control edge")],
)
def test_control_edges_count_as_uses(waits, target, reason):
    model = build(lambda x: fused(conv(x, 2)))
    next(node for node in model.node if node.name == waits).input.append(f"^{target}")
    assert_stays(model, reason)


def test_an_output_that_is_a_norm_keeps_its_name_and_its_layers_device():
    model = build(lambda x: fused(conv(x, 2)))
    del model.node[-1]
    for node in model.node:
        node.device = "/cpu:0"
        node.attr["_class"].list.s.append(b"loc:@Conv2D/filter")
    folded, _ = graph.fold(model)
    x, name = random_input(model), "FusedBatchNormV3:0"
    np.testing.assert_allclose(run(folded, x, name), run(model, x, name), 0, 1e-5)
    assert ops(folded) == ["Conv2D", "BiasAdd"]
    assert {node.device for node in folded.node} == {"/cpu:0"}


def test_half_precision_constants_that_list_one_value_are_read():
    def net(x):
        x = tf.matmul(x, tf.constant(0.5, tf.half, (4, 3)))
        return x * tf.constant([1, 2, 3], tf.half) + tf.constant(2, tf.half, (3,))

    assert_folds(build(net, (None, 4), tf.half), "MatMul BiasAdd", tolerance=2e-3)


def test_loops_and_functions_come_through():
    def net(x):
        x = tf.function(fused, autograph=False)(fused(conv(x, 2)))
        v1.disable_control_flow_v2()  # the old kind of loop is a true cycle
        try:
            return tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 0.5), (0, x))[1]
        finally:
            v1.enable_control_flow_v2()

    model = build(net)
    folded, report = checked_fold(model)
    assert "NextIteration" in ops(folded)
    assert not NORMS & set(ops(folded))
    assert (folded.library, folded.versions) == (model.library, model.versions)
    assert ["inside the function" in kept.reason for kept in report.kept] == [True]


def test_a_constant_past_the_limit_is_not_evaluated():
    model = build(lambda x: fused(tf.nn.conv2d(x, tf.constant(1.0, shape=(1, 1, 4, 2)), 1, "SAME")))
    model.node[1].attr["value"].tensor.tensor_shape.dim[0].size = 10**12
    assert "past the limit" in graph.fold(model)[1].kept[0].reason


def test_any_other_cycle_is_refused():
    model = build(lambda x: fused(conv(x, 2)))
    model.node[0].input.append("^y")
    with pytest.raises(FoldError, match="has a cycle"):
        graph.fold(model)


def stored(model, name):
    (node,) = (node for node in model.node if node.name == name)
    return tf.make_ndarray(node.attr["value"].tensor)


@pytest.mark.parametrize(
    ("norm", "axis"),
    [
        (fused, 3),
        (lambda x: fused(x, data_format="NCHW"), 1),
        (frozen, 3),
        (lambda x: frozen(x, scale=False), 3),
        (lambda x: frozen(x, shift=False), 3),
        (lambda x: frozen(x, (1, 5, 1, 1)), 1),
        (lambda x: frozen(x, (5, 1, 1)), 1),
        (lambda x: frozen(x, (1, 5, 1)), 2),
    ],
)
def test_the_training_graph_is_the_inference_graph_with_minibatch_statistics(norm, axis):
    model = build(norm)
    training, mapping = graph.to_training(model)
    x = random_input(model) + 2
    (mean, [mean_output]), (var, [var_output]) = mapping.items()
    y, *estimates = run(training, x, ["y:0", f"{mean_output}:0", f"{var_output}:0"])

    others = tuple(other for other in range(x.ndim) if other != axis)
    moments = {mean: x.mean(others, np.float64), var: x.var(others, np.float64)}
    np.testing.assert_allclose(estimates, list(moments.values()), 1e-6)
    for node in model.node:
        if node.name in mapping:
            values = moments[node.name].astype(np.float32)
            node.attr["value"].tensor.tensor_content = values.tobytes()
    np.testing.assert_allclose(y, run(model, x), 0, 1e-5)
    assert unused(training) == {"y", mean, var, mean_output, var_output}


def test_the_training_graph_and_its_gradient_match_the_reference():
    model = build(fused)
    gamma, beta = (stored(model, f"FusedBatchNormV3/{name}") for name in ("scale", "offset"))
    x, gy = random_input(model), random_input(model)
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(graph.to_training(model, eps=0.5)[0], name="")
        ends = [session.graph.get_tensor_by_name(name) for name in ("y:0", "x:0")]
        y, (gx,) = session.run([ends[0], tf.gradients(*ends, tf.constant(gy))], {"x:0": x})

    reference = Reference(x, gamma, (3,), 0.5)
    np.testing.assert_allclose(y, reference.forward(beta), 0, 2e-6)
    np.testing.assert_allclose(gx, reference.backward(gy)[0], 0, 2e-6)


def test_every_norm_of_a_frozen_keras_model_goes_to_training():
    model = v1.GraphDef.FromString((DATA / "keras_frozen.pb").read_bytes())
    training, mapping = graph.to_training(model)
    assert len(mapping) == 8
    x = np.load(DATA / "keras_model_io.npz")["x"]
    y, estimates = run(training, x, ["Identity:0", {k: f"{v[0]}:0" for k, v in mapping.items()}])
    for node in model.node:
        if node.name in mapping:
            node.attr["value"].tensor.tensor_content = estimates[node.name].tobytes()
    np.testing.assert_allclose(y, run(model, x, "Identity:0"), 0, 1e-4)


def test_a_layer_norm_is_not_taken_for_a_stored_norm():
    def layer_norm(x):
        moments = tf.nn.moments(x, [-1], keepdims=True)
        return tf.nn.batch_normalization(x, *moments, random(4), random(4), 0.01)

    model = build(layer_norm)
    assert graph.to_training(model) == (model, {})


def test_recalibrate_is_for_onnx():
    with pytest.raises(TypeError, match="takes an ONNX model"):
        graph.recalibrate(build(fused), [])


def test_a_node_whose_value_changes_cannot_be_fetched_by_its_old_name():
    def net(x):
        product = tf.nn.conv2d(x, random(1, 1, 4, 4), 1, "VALID", name="conv")
        hidden = tf.nn.relu(fused(tf.nn.bias_add(product, random(4))), name="hidden")
        embedding = tf.reshape(fused(hidden), (-1, 100), name="embedding")
        return tf.matmul(embedding, random(100, 3), name="logits")

    model, x = build(net), random(2, 5, 5, 4)
    for outputs in ([], ["conv", "embedding"]):
        folded, _ = checked_fold(model, outputs=outputs)
        names = {node.name for node in folded.node} & {node.name for node in model.node}
        assert names & {"conv", "embedding", "hidden", "logits"} == {"hidden", "logits", *outputs}
        fetches = [f"{name}:0" for name in names]
        for before, after in zip(run(model, x, fetches), run(folded, x, fetches), strict=True):
            np.testing.assert_allclose(after, before, 0, 1e-5 * np.abs(before).max())
