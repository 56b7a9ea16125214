"""Keras in NumPy, as naive as can be: it runs layers, and saves and loads both formats.

A model here is its JSON. Each layer's arrays are in its entry, under "weights". An HDF5 file is a
nested dict, whose attributes have keys that start with "@". `test_keras_itself` checks all this
against the real thing.
"""

import io
import json
import re
import zipfile
from collections import Counter

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MODELS = ("Functional", "Sequential")


def windows(x, size, padding, stride=(1, 1), fill=0.0):
    """View channels-last images as (batch, row, column, channel, *size)."""
    if padding == "same":
        sides = zip(x.shape[1:3], size, stride, strict=True)
        totals = [max((-(-n // s) - 1) * s + k - n, 0) for n, k, s in sides]
        pads = [(0, 0), *((t // 2, t - t // 2) for t in totals), (0, 0)]
        x = np.pad(x, pads, constant_values=fill)
    return sliding_window_view(x, size, (1, 2))[:, :: stride[0], :: stride[1]]


def conv(x, kernel, padding):
    return np.einsum("nhwikl,klio->nhwo", windows(x, kernel.shape[:2], padding), kernel)


def depthwise(x, kernel, padding):
    y = np.einsum("nhwikl,klim->nhwim", windows(x, kernel.shape[:2], padding), kernel)
    return y.reshape(*y.shape[:3], -1)


def pool(x, size, stride, padding, maximum):
    reduce = np.nanmax if maximum else np.nanmean
    return reduce(windows(x, size, padding, stride, np.nan), (-2, -1))


def _spatial(kind, config, x, weights):
    match kind:
        case "Conv2D":
            return conv(x, weights[0], config["padding"])
        case "DepthwiseConv2D":
            return depthwise(x, weights[0], config["padding"])
        case "SeparableConv2D":
            return depthwise(x, weights[0], config["padding"]) @ weights[1][0, 0]
        case "Dense":
            return x @ weights[0]
        case "AveragePooling2D" | "MaxPooling2D":
            return pool(x, config["pool_size"], config["strides"], config["padding"], "Max" in kind)
        case "GlobalAveragePooling2D" | "GlobalMaxPooling2D":
            return (np.max if "Max" in kind else np.mean)(x, (1, 2), keepdims=config["keepdims"])
        case "ZeroPadding2D":
            return np.pad(x, [(0, 0), *config["padding"], (0, 0)])
        case "MirrorPad":  # for GraphDefs
            return np.pad(x, [(0, 0), *config["padding"], (0, 0)], "symmetric")
        case "UpSampling2D":
            return x.repeat(config["size"][0], 1).repeat(config["size"][1], 2)
        case "Flatten":
            return x.reshape(len(x), -1)
        case "Permute":
            return x.transpose(0, *config["dims"])
        case "ReLU":
            return np.maximum(x, 0)
    assert kind in ("Activation", "Dropout", "InputLayer"), kind
    return x


def call(layer, *inputs):
    kind, config, weights = layer["class_name"], layer["config"], list(layer.get("weights", ()))
    x = inputs[0]
    match kind:
        case "Functional" | "Sequential":
            return run(layer, x)[0]
        case "Add" | "Average":
            return sum(inputs) / (len(inputs) if kind == "Average" else 1)
        case "Subtract":
            return x - inputs[1]
        case "Concatenate":
            return np.concatenate(inputs, config["axis"])
        case "BatchNormalization":
            gamma = weights.pop(0) if config["scale"] else 1
            beta = weights.pop(0) if config["center"] else 0
            (mean, var), (axis,) = weights, np.ravel(config["axis"])
            y = (np.moveaxis(x, axis, -1) - mean) / np.sqrt(var + config["epsilon"]) * gamma + beta
            return np.moveaxis(y, -1, axis)
    first = config.get("data_format") == "channels_first"
    y = _spatial(kind, config, np.moveaxis(x, 1, -1) if first else x, weights)
    assert len(weights) == len(variables(layer))
    y = y + weights[-1] if config.get("use_bias") else y
    y = {"linear": y, "relu": np.maximum(y, 0)}[config.get("activation", "linear")]
    return np.moveaxis(y, -1, 1) if first else y


def variables(layer):
    kind, config = layer["class_name"], layer["config"]
    if kind == "BatchNormalization":
        learned = ["gamma"] * config["scale"] + ["beta"] * config["center"]
        return [*learned, "moving_mean", "moving_variance"]
    if "use_bias" not in config:
        return []
    kernels = ["depthwise_kernel", "pointwise_kernel"] if "Separable" in kind else ["kernel"]
    return kernels + ["bias"] * config["use_bias"]


def _references(item):
    """Yield (layer, call) for each tensor in the JSON of either Keras."""
    if isinstance(item, list) and item and isinstance(item[0], str):
        yield item[0], item[1]
    elif isinstance(item, dict | list):
        for member in item.values() if isinstance(item, dict) else item:
            yield from _references(member)


def _wiring(model):
    """Return the layers by name, what each call reads, and the outputs. Models are called once."""
    layers = {layer["name"]: layer for layer in model["config"]["layers"]}

    def calls(item):
        return [(n, 0 if layers[n]["class_name"] in MODELS else i) for n, i in _references(item)]

    reads = {
        (name, index): calls(node)
        for name, layer in layers.items()
        for index, node in enumerate(layer["inbound_nodes"] or [[]])
    }
    return layers, reads, calls(model["config"]["output_layers"])


def run(model, x):
    if model["class_name"] == "Sequential":
        for layer in model["config"]["layers"]:
            x = call(layer, x)
        return [x]
    layers, reads, outputs = _wiring(model)
    values = {}

    def value(key):
        if key not in values:
            values[key] = call(layers[key[0]], *map(value, reads[key])) if reads[key] else x
        return values[key]

    return list(map(value, outputs))


def layers_of(model):
    """Return `model.layers` as Keras works it out, whatever the order in the config."""
    if model["class_name"] == "Sequential":
        return [x for x in model["config"]["layers"] if x["class_name"] != "InputLayer"]
    layers, reads, outputs = _wiring(model)
    met, visited = [], []

    def visit(key):
        if key not in visited:
            met.append(key[0])
            for source in reads[key]:
                visit(source)
            visited.append(key)

    for key in outputs:
        visit(key)
    depth = Counter()
    for key in reversed(visited):
        depth[key[0]] = max(depth[key], depth[key[0]])
        for source in reads[key]:
            depth[source] = max(depth[source], depth[key[0]] + 1)
    return [layers[name] for name in sorted(set(met), key=lambda n: (-depth[n], met.index(n)))]


def leaves(layer):
    if layer["class_name"] not in MODELS:
        return [layer]
    return [leaf for inner in layers_of(layer) for leaf in leaves(inner)]


def _by_position(model):
    counts = Counter()
    for layer in layers_of(model):
        stem = re.sub("(.)([A-Z][a-z]+)", r"\1_\2", layer["class_name"])
        stem = re.sub("([a-z])([A-Z])", r"\1_\2", stem).lower()
        yield f"{stem}_{counts[stem]}" if counts[stem] else stem, layer
        counts[stem] += 1


def _listed(layer):
    """Return (leaf, variable) for each weight, as an .h5 file lists them: the trainable first."""
    pairs = [(leaf, name) for leaf in leaves(layer) for name in variables(leaf)]
    return sorted(pairs, key=lambda p: "moving" in p[1] or not p[0]["config"]["trainable"])


def to_tree(model, archive):
    if archive:
        if model["class_name"] not in MODELS:
            return {"vars": {str(i): w for i, w in enumerate(model.get("weights", ()))}}
        return {"layers": {key: to_tree(layer, True) for key, layer in _by_position(model)}}
    groups = {}
    for layer in layers_of(model):
        group = groups[layer["config"]["name"]] = {"@weight_names": []}
        for leaf, name in _listed(layer):
            scope = leaf["config"]["name"]
            group["@weight_names"].append(f"{scope}/{name}")
            group.setdefault(scope, {})[name] = leaf["weights"][variables(leaf).index(name)]
    version = {"@keras_version": "3.0.0"}
    return {"model_weights": groups | {"@layer_names": list(groups)} | version} | version


def fill(model, tree, archive):
    """Give the layers of `model` their weights, by position alone, as Keras does."""
    if archive:
        for key, layer in _by_position(model):
            group = tree["layers"].get(key, {})
            if layer["class_name"] in MODELS:
                fill(layer, group, True)
            else:
                layer["weights"] = [array for key, array in _arrays(group.get("vars", {}))]
        return model
    root = tree["model_weights"]
    pieces = sorted(
        (key for key in root if key.startswith("@layer_names")), key=lambda k: (len(k), k)
    )
    groups = [root[name] for piece in pieces for name in _texts(root[piece])]
    groups = [group for group in groups if len(group["@weight_names"])]
    for layer, group in zip(filter(_listed, layers_of(model)), groups, strict=True):
        arrays = dict(_arrays(group))
        for (leaf, _), name in zip(_listed(layer), _texts(group["@weight_names"]), strict=True):
            leaf.setdefault("weights", []).append(arrays[name])
    return model


def _arrays(group, prefix=""):
    for key, member in sorted(group.items()):
        if isinstance(member, dict):
            yield from _arrays(member, f"{prefix}{key}/")
        elif not key.startswith("@"):
            yield prefix + key, member


def _texts(names):
    return [name.decode() if isinstance(name, bytes) else name for name in names]


def config_of(model):
    def without_weights(item):
        if isinstance(item, dict):
            return {key: without_weights(x) for key, x in item.items() if key != "weights"}
        return list(map(without_weights, item)) if isinstance(item, list) else item

    return json.dumps(without_weights(model))


def write_hdf5(target, tree):
    import h5py

    def write(group, tree):
        for key, member in tree.items():
            if key.startswith("@"):
                group.attrs[key[1:]] = member
            elif isinstance(member, dict):
                write(group.create_group(key), member)
            else:
                group[key] = member

    with h5py.File(target, "w") as file:
        write(file, tree)


def read_hdf5(source):
    import h5py

    def read(item):
        if isinstance(item, h5py.Dataset):
            return item[()]
        attributes = {f"@{key}": value for key, value in item.attrs.items()}
        return attributes | {key: read(member) for key, member in item.items()}

    with h5py.File(source, "r") as file:
        return read(file)


def save(model, path, config=None, tree=None):
    """Save `model`, or else a `config` and a `tree` that need not fit each other."""
    config, tree = config or config_of(model), tree or to_tree(model, path.suffix == ".keras")
    if path.suffix != ".keras":
        write_hdf5(path, tree | {"@model_config": config})
        return path
    write_hdf5(weights := io.BytesIO(), tree)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata.json", '{"keras_version": "3.0.0"}')
        archive.writestr("config.json", config)
        archive.writestr("model.weights.h5", weights.getvalue())
    return path


def load(path):
    if not zipfile.is_zipfile(path):
        tree = read_hdf5(path)
        return fill(json.loads(tree["@model_config"]), tree, False)
    with zipfile.ZipFile(path) as archive:
        tree = read_hdf5(io.BytesIO(archive.read("model.weights.h5")))
        return fill(json.loads(archive.read("config.json")), tree, True)
