"""Building models for `keras_reference`, by hand and at random."""

from itertools import count
from typing import NamedTuple

import numpy as np

from . import keras_reference as reference


class Tensor(NamedTuple):
    layer: dict
    call: int
    value: np.ndarray
    inputs: tuple = ()


class Net:
    """Runs each layer as it is called, in float64. It writes the JSON of Keras 2 or 3."""

    def __init__(self, seed=0, version=3, first=False):
        self.rng, self.version, self.first = np.random.default_rng(seed), version, first
        self.axis = 1 if first else -1
        self.format = {"data_format": "channels_first" if first else "channels_last"}
        self.tensors = []
        self._numbers = count()

    def input(self, *shape, value=None):
        value = self.rng.normal(size=(2, *shape)) if value is None else value
        key = "batch_shape" if self.version == 3 else "batch_input_shape"
        layer = self.layer("InputLayer", **{key: [None, *value.shape[1:]]})
        del layer["config"]["trainable"]
        return Tensor(layer, 0, value)

    def layer(self, kind, *shapes, **config):
        name = config.pop("name", f"{kind.lower()}_{next(self._numbers)}")
        config = {"name": name, "trainable": True, "dtype": "float64"} | config
        weights = [self.rng.normal(size=shape) / 2 for shape in shapes]
        return {"class_name": kind, "name": name, "config": config, "weights": weights}

    def call(self, layer, *inputs):
        number = sum(tensor.layer is layer for tensor in self.tensors)
        value = reference.call(layer, *(x.value for x in inputs))
        self.tensors.append(Tensor(layer, number, value, inputs))
        return self.tensors[-1]

    def op(self, kind, *inputs, **config):
        return self.call(self.layer(kind, **config), *inputs)

    def linear(self, x, kind="Conv2D", outputs=3, size=1, bias=False, **config):
        inputs, k = x.value.shape[-1 if kind == "Dense" else self.axis], [size, size]
        spatial = {"kernel_size": k, "strides": [1, 1], "padding": "valid", **self.format}
        multiplier = 1 + outputs % 2
        deep = [*k, inputs, multiplier]
        match kind:
            case "Dense":
                shapes, own = [(inputs, outputs)], {"units": outputs}
            case "Conv2D":
                shapes, own = [(*k, inputs, outputs)], spatial | {"filters": outputs}
            case "DepthwiseConv2D":
                shapes, own = [deep], spatial | {"depth_multiplier": multiplier}
                outputs = inputs * multiplier
            case "SeparableConv2D":
                shapes = [deep, (1, 1, inputs * multiplier, outputs)]
                own = spatial | {"depth_multiplier": multiplier, "filters": outputs}
        config = own | {"use_bias": bias, "activation": "linear"} | config
        return self.call(self.layer(kind, *shapes, *[outputs] * bias, **config), x)

    def norm(self, x, gammas=None, axis=None, scale=True, center=True, **config):
        axis = axis or self.axis
        size = x.value.shape[axis]
        config = {"scale": scale, "center": center, "epsilon": 2.0**-6} | config
        config["axis"] = axis if self.version == 3 else [axis % x.value.ndim]
        layer = self.layer("BatchNormalization", *[size] * (2 + scale + center), **config)
        layer["weights"][-1] = self.rng.uniform(0.2, 2, size)
        if scale and gammas:
            layer["weights"][0] = self.rng.choice(gammas, size) * self.rng.uniform(0.5, 2, size)
        return self.call(layer, x)

    def model(self, x, *outputs):
        """Return the functional model, without the calls that no output needs."""
        needed, pending = {}, list(outputs)
        while pending:
            if id(tensor := pending.pop()) not in needed:
                needed[id(tensor)] = tensor
                pending += tensor.inputs
        entries, numbers = {x.layer["name"]: x.layer | {"inbound_nodes": []}}, {id(x): 0}

        def place(tensor, is_output=False):
            skips = tensor.layer["class_name"] in reference.MODELS
            if self.version == 3:
                skips = is_output and tensor.layer["class_name"] == "Functional"
            return [tensor.layer["name"], numbers[id(tensor)] + skips, 0]

        for tensor in (tensor for tensor in self.tensors if id(tensor) in needed):
            entry = entries.setdefault(tensor.layer["name"], tensor.layer | {"inbound_nodes": []})
            numbers[id(tensor)] = len(entry["inbound_nodes"])
            entry["inbound_nodes"].append(self._node([(place(t), t) for t in tensor.inputs]))
        model = self._container("Functional", list(entries.values()))
        model["config"]["input_layers"] = [place(x)]
        model["config"]["output_layers"] = [place(y, True) for y in outputs]
        model["config"]["layers"] = reference.layers_of(model)
        return model

    def sequential(self, x, *tensors):
        layers = [{k: v for k, v in t.layer.items() if k != "name"} for t in (x, *tensors)]
        return self._container("Sequential", layers)

    def _container(self, kind, layers):
        name = f"{kind.lower()}_{next(self._numbers)}"
        return {"class_name": kind, "name": name, "config": {"name": name, "layers": layers}}

    def _node(self, inputs):
        if self.version == 2:
            return [[*place, {}] for place, _ in inputs]
        tensors = [
            {
                "class_name": "__keras_tensor__",
                "config": {
                    "shape": [None, *tensor.value.shape[1:]],
                    "dtype": "float64",
                    "keras_history": place,
                },
            }
            for place, tensor in inputs
        ]
        return {"args": [tensors] if len(tensors) > 1 else tensors, "kwargs": {}}


class RandomNet(Net):
    """Few channels and square sizes, so that a wrong axis or a wrong layer's weights still fit."""

    def __init__(self, seed, graphdef=False):
        super().__init__(seed, 2 + seed % 2, first=not graphdef and seed % 5 == 0)
        self.graphdef = graphdef
        self.x = self.input(3, 3, 3)
        self.outputs = self._grow(self.x, self.pick(range(3, 11)), nest=not graphdef)
        if self.chance(0.4):
            self.outputs[0] = self._classifier(self.outputs[0])

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, p):
        return bool(self.rng.random() < p)

    def _grow(self, x, steps, nest):
        start, values = len(self.tensors), [x]
        for _ in range(steps):
            y = self.pick(values) if self.chance(0.15) else values[-1]
            moves = [self._linear] * 5 + [self._norm] * 6 + [self._resample] * 4 + [self._merge] * 3
            moves += [self._plain, self._again] + [self._nested] * nest
            values.append(self.pick(moves)(y, values))
        read = {id(t) for tensor in self.tensors[start:] for t in tensor.inputs}
        return [y for y in reversed(values[1:]) if id(y) not in read or self.chance(0.05)]

    def _linear(self, x, _=None, padding=None):
        kinds = ["Conv2D"] * 3 + ["DepthwiseConv2D", "SeparableConv2D", "Dense"]
        config = {"activation": "relu" if self.chance(0.1) else "linear"}
        config["trainable"] = self.chance(0.8)
        if (kind := self.pick(kinds[:3] if padding else kinds)) != "Dense":
            small = min(x.value.shape[1:]) < 2
            config["padding"] = padding or ("same" if small or self.chance(0.5) else "valid")
        outputs = 3 if padding else self.pick([1, 2, 3, 3])
        return self.linear(x, kind, outputs, self.pick([1, 2]), self.chance(0.5), **config)

    def _norm(self, x, _=None):
        axis = self.pick([1, -1]) if self.chance(0.1) else None
        gammas = self.pick([[1], [1], [1, -1], [1, 1, 0]])
        return self.norm(x, gammas, axis, self.chance(0.85), self.chance(0.85))

    def _resample(self, x, _=None):
        match self.pick(["Average", "Average", "Max", "Max", "Pad", "Up", "Global"]):
            case "Pad":
                kind = "MirrorPad" if self.graphdef and self.chance(0.5) else "ZeroPadding2D"
                return self.op(
                    kind, x, padding=self.rng.integers(0, 2, (2, 2)).tolist(), **self.format
                )
            case "Up":
                return self.op(
                    "UpSampling2D", x, size=[2, 1], interpolation="nearest", **self.format
                )
            case "Global":
                return self._global(x, keepdims=True)
            case kind:
                padding = "same" if min(x.value.shape[1:]) < 2 or self.chance(0.6) else "valid"
                window = {"pool_size": [2, 2], "strides": [self.pick([1, 1, 2])] * 2}
                return self.op(f"{kind}Pooling2D", x, padding=padding, **window, **self.format)

    def _global(self, x, keepdims):
        kind = self.pick(["GlobalAveragePooling2D", "GlobalMaxPooling2D"])
        return self.op(kind, x, keepdims=keepdims, **self.format)

    def _merge(self, x, values):
        def branch():
            y = self._linear(x, padding="same") if self.chance(0.85) else self.pick(values)
            y = self._norm(y) if self.chance(0.3) else y
            return self._resample(y) if self.chance(0.3) else y

        terms = [branch() for _ in range(self.pick([2, 2, 3]))]
        shapes = [term.value.shape for term in terms]
        if len(set(shapes)) == 1 and self.chance(0.3):
            y = self.op("Concatenate", *terms, axis=self.pick([self.axis, self.axis, 2]))
        elif all(len({*sizes} - {1}) < 2 for sizes in zip(*shapes, strict=True)):
            y = self.op(self.pick(["Add", "Average", "Subtract"][: 5 - len(terms)]), *terms)
        else:
            y = self._linear(x)
        return self._norm(y) if self.chance(0.7) else y

    def _plain(self, x, _):
        options = [("ReLU", {}), ("Dropout", {"rate": 0.5}), ("Permute", {"dims": [3, 1, 2]})]
        kind, config = self.pick(options)
        return self.op(kind, x, **config)

    def _again(self, x, values):
        """Call an earlier layer once more."""
        fitting = [
            y.layer
            for y in values
            if y.layer.get("weights") and y.inputs[0].value.shape == x.value.shape
        ]
        return self.call(self.pick(fitting), x) if fitting else self._norm(x)

    def _nested(self, x, _):
        inner = self.input(value=x.value)
        if self.chance(0.5):
            return self.call(self.model(inner, self._grow(inner, 3, self.chance(0.3))[0]), x)
        chain = [inner]
        for _ in range(self.pick([1, 2, 3])):
            chain.append(self.pick([self._linear, self._norm, self._resample])(chain[-1]))
        return self.call(self.sequential(*chain), x)

    def _classifier(self, x):
        x = self._norm(x) if self.chance(0.7) else x
        x = self._global(x, False) if self.chance(0.5) else self.op("Flatten", x, **self.format)
        x = self.norm(x, axis=-1) if self.chance(0.3) else x
        return self.linear(x, "Dense", bias=self.chance(0.5))
