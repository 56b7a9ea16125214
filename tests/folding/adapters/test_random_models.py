"""No seeded random model is folded wrongly, as a Keras file or as a GraphDef."""

import json
from collections import Counter

import numpy as np
import pytest

from numbn import graph
from numbn._folding.adapters import fold_file

from . import keras_reference as reference
from .keras_models import RandomNet

pytest.importorskip("h5py")


def assert_same(outputs, net, seed):
    for y, expected in zip(outputs, net.outputs, strict=True):
        assert y.shape == expected.value.shape, f"seed {seed}"
        assert np.abs(y - expected.value).max() <= 1e-9 * (1 + np.abs(y).max()), f"seed {seed}"


def through_a_file(model, archive, folder):
    suffix = ".keras" if archive else ".h5"
    source, output = reference.save(model, folder / f"in{suffix}"), folder / f"out{suffix}"
    report = fold_file(source, output, force=True).report
    return reference.load(output), report


def in_memory(model, archive, _):
    """All but the reading and writing of HDF5, which takes nine tenths of the time."""
    from numbn._folding.adapters import keras
    from numbn._folding.adapters.keras import files, hdf5, storage, topology

    def group(tree):
        attributes = {key[1:]: x for key, x in tree.items() if key.startswith("@")}
        members = {
            k: group(x) if isinstance(x, dict) else x for k, x in tree.items() if k[0] != "@"
        }
        return hdf5.Group(attributes, members)

    def tree(group):
        members = {k: tree(x) if isinstance(x, hdf5.Group) else x for k, x in group.members.items()}
        return members | {f"@{key}": x for key, x in group.attributes.items()}

    parsed = topology.parse(reference.config_of(model))
    layout = storage.ByPosition if archive else storage.ByName
    saved = files.Saved(parsed, layout(parsed, group(reference.to_tree(model, archive))))
    _, report = keras.fold(saved, [], False)
    config = json.loads(json.dumps(parsed.owner.entry))
    return reference.fill(config, tree(saved.storage.tree()), archive), report


def norms_in(model):
    return sum(leaf["class_name"] == "BatchNormalization" for leaf in reference.leaves(model))


@pytest.mark.parametrize(
    ("fold", "seeds"),
    [
        (through_a_file, range(12)),
        (in_memory, range(12, 120)),
        pytest.param(through_a_file, range(1_000), marks=pytest.mark.huge),
        pytest.param(in_memory, range(20_000), marks=pytest.mark.huge),
    ],
)
def test_keras_models(fold, seeds, tmp_path):
    counts = Counter()
    for seed in seeds:
        net = RandomNet(seed)
        model = net.model(net.x, *net.outputs)
        folded, report = fold(model, seed % 4 < 2, tmp_path)
        assert_same(reference.run(folded, net.x.value), net, seed)
        assert norms_in(model) == len(report.folded) + len(report.kept), f"seed {seed}"
        assert norms_in(folded) == len(report.kept), f"seed {seed}"
        counts.update(folded=len(report.folded), kept=len(report.kept))
    print(counts)
    assert min(counts.values()) > len(seeds) / 2


class GraphDefOf:
    """The calls of a net as TensorFlow's operations. A shared layer shares its constants."""

    def __init__(self, net):
        self.model = pytest.importorskip("tensorboard.compat.proto.graph_pb2").GraphDef()
        self._constants = {}
        names = {id(net.x): self.add("Placeholder")}
        for size in net.x.value.shape:
            self.model.node[0].attr["shape"].shape.dim.add(size=size)
        for tensor in net.tensors:
            names[id(tensor)] = self._call(tensor, *(names[id(x)] for x in tensor.inputs))
        self.outputs = [names[id(y)] for y in net.outputs]

    def add(self, op, *inputs, **attributes):
        inputs = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        node = self.model.node.add(name=f"{op}_{len(self.model.node)}", op=op, input=inputs)
        for key, value in attributes.items():
            if isinstance(value, list):
                node.attr[key].list.i[:] = value
            else:
                setattr(node.attr[key], {bytes: "s", bool: "b", float: "f"}[type(value)], value)
        return node.name

    def _constant(self, values):
        array = np.asarray(values)
        if (key := (array.shape, array.tobytes())) not in self._constants:
            self._constants[key] = self.add("Const")
            tensor = self.model.node[-1].attr["value"].tensor
            tensor.dtype = "DT_DOUBLE" if array.dtype.kind == "f" else "DT_INT64"
            tensor.tensor_content = array.tobytes()
            for size in array.shape:
                tensor.tensor_shape.dim.add(size=size)
        return self._constants[key]

    def _call(self, tensor, x, *others):
        kind, config, weights = (tensor.layer[key] for key in ("class_name", "config", "weights"))
        window = {"padding": str(config.get("padding")).upper().encode()}
        window["strides"] = [1, *config.get("strides", ()), 1]
        match kind:
            case "BatchNormalization":
                return self._norm(x, config, list(weights), tensor.value.ndim)
            case "Conv2D" | "DepthwiseConv2D" | "SeparableConv2D":
                op = "Conv2D" if kind == "Conv2D" else "DepthwiseConv2dNative"
                y = self.add(op, x, weights[0], **window)
                y = self.add("Conv2D", y, weights[1], **window) if "Separable" in kind else y
            case "Dense":
                y = self.add("BatchMatMulV2", x, weights[0])
            case "AveragePooling2D" | "MaxPooling2D":
                op = "MaxPool" if "Max" in kind else "AvgPool"
                y = self.add(op, x, ksize=[1, *config["pool_size"], 1], **window)
            case "GlobalAveragePooling2D" | "GlobalMaxPooling2D":
                op = "Max" if "Max" in kind else "Mean"
                y = self.add(op, x, [1, -2], keep_dims=config["keepdims"])
            case "ZeroPadding2D" | "MirrorPad":
                op = "Pad" if "Zero" in kind else kind
                y = self.add(op, x, [[0, 0], *config["padding"], [0, 0]])
            case "UpSampling2D":
                y = self.add("ResizeNearestNeighbor", x, tensor.value.shape[1:3])
            case "Add" | "Subtract":
                y = self.add("AddN" if kind == "Add" else "Sub", x, *others)
            case "Average":
                for other in others:
                    x = self.add("AddV2", x, other)
                y = self.add("RealDiv", x, 1.0 + len(others))
            case "Concatenate":
                y = self.add("ConcatV2", x, *others, config["axis"])
            case "Flatten":
                y = self.add("Reshape", x, tensor.value.shape)
            case "Permute":
                y = self.add("Transpose", x, [0, *config["dims"]])
            case _:
                y = self.add({"ReLU": "Relu", "Dropout": "Identity"}[kind], x)
        y = self.add("BiasAdd", y, weights[-1]) if config.get("use_bias") else y
        return self.add("Relu", y) if config.get("activation") == "relu" else y

    def _norm(self, x, config, weights, rank):
        gamma = weights.pop(0) if config["scale"] else np.ones_like(weights[-1])
        beta = weights.pop(0) if config["center"] else np.zeros_like(gamma)
        (mean, var), eps = weights, config["epsilon"]
        if rank == 2:  # as freezing leaves it
            scale = gamma / np.sqrt(var + eps)
            return self.add("AddV2", self.add("Mul", x, scale), beta - mean * scale)
        order = b"NCHW" if np.ravel(config["axis"])[0] == 1 else b"NHWC"
        options = {"epsilon": eps, "is_training": False, "data_format": order}
        return self.add("FusedBatchNormV3", x, gamma, beta, mean, var, **options)


def run_graphdef(model, x, outputs):
    values = {}
    for node in model.node:
        inputs = [values[name] for name in node.input]
        values[node.name] = x if node.op == "Placeholder" else _run_node(node, *inputs)
    return [values[name] for name in outputs]


def _run_node(node, x=None, *rest):
    attr = node.attr
    padding = attr["padding"].s.decode().lower()
    match node.op:
        case "Const":
            tensor = attr["value"].tensor
            array = np.frombuffer(tensor.tensor_content, float if tensor.dtype == 2 else np.int64)
            return array.reshape([dim.size for dim in tensor.tensor_shape.dim])
        case "FusedBatchNormV3":
            shape = (-1, 1, 1) if attr["data_format"].s == b"NCHW" else -1
            gamma, beta, mean, var = (array.reshape(shape) for array in rest)
            return (x - mean) / np.sqrt(var + attr["epsilon"].f) * gamma + beta
        case "AvgPool" | "MaxPool":
            size, stride = attr["ksize"].list.i[1:3], attr["strides"].list.i[1:3]
            return reference.pool(x, size, stride, padding, node.op == "MaxPool")
    return {
        "Conv2D": lambda w: reference.conv(x, w, padding),
        "DepthwiseConv2dNative": lambda w: reference.depthwise(x, w, padding),
        "BatchMatMulV2": lambda w: x @ w,
        **dict.fromkeys(("Add", "AddN", "AddV2", "BiasAdd"), lambda *terms: x + sum(terms)),
        "Sub": lambda y: x - y,
        "Mul": lambda y: x * y,
        "RealDiv": lambda y: x / y,
        "Max": lambda axes: x.max(tuple(axes), keepdims=attr["keep_dims"].b),
        "Mean": lambda axes: x.mean(tuple(axes), keepdims=attr["keep_dims"].b),
        "Pad": lambda pads: np.pad(x, pads),
        "MirrorPad": lambda pads: np.pad(x, pads, "symmetric"),
        "ResizeNearestNeighbor": lambda size: x.repeat(size[0] // x.shape[1], 1),
        "ConcatV2": lambda *others: np.concatenate([x, *others[:-1]], others[-1]),
        "Reshape": lambda shape: x.reshape(shape),
        "Transpose": lambda order: x.transpose(order),
        "Relu": lambda: np.maximum(x, 0),
        "Identity": lambda: x,
    }[node.op](*rest)


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(20_000), marks=pytest.mark.huge)])
def test_graphdefs(seeds):
    counts = Counter()
    for seed in seeds:
        net = RandomNet(seed, graphdef=True)
        built = GraphDefOf(net)
        folded, report = graph.fold(built.model, outputs=built.outputs, partial=seed % 3 == 0)
        assert_same(run_graphdef(folded, net.x.value, built.outputs), net, seed)
        counts.update(folded=len(report.folded), kept=len(report.kept))
    print(counts)
    assert min(counts.values()) > len(seeds) / 2
