"""A model's config as layers, their calls, and the tensors between those.

The objects here point into the JSON, so that an edit changes nothing else in it.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ...algebra import FoldError
from ...rules import Shape
from . import limits
from .hdf5 import Weight

Json: TypeAlias = Any

INPUT = "InputLayer"
NORM = "BatchNormalization"
WEIGHTED = ("Conv", "ConvTranspose", "DepthwiseConv", "SeparableConv", "Dense", NORM)
_MODELS = ("Functional", "Model", "Sequential")
_OPERATION_MODULES = ("keras.src.ops.", "keras.src.activations.", "keras.src.quantizers.")
_OPERATORS = {  # `a + b` and `a - b` in Keras 2
    "__operators__.add": "Add",
    "math.add": "Add",
    "math.subtract": "Subtract",
}


@dataclass(eq=False, slots=True)
class Tensor:
    """A reference in the config to an output of a layer's call."""

    reference: list[Any]  # it starts with the layer's name, and the numbers of the call and output
    wrapper: Json = None  # Keras 3 puts one around the reference
    source: "LayerCall" = field(init=False, repr=False)

    @property
    def output(self) -> int:
        return self.reference[2]

    @property
    def shape(self) -> Shape:
        return shape_of(self.wrapper and self.wrapper["config"].get("shape"))

    @property
    def dtype(self) -> str | None:
        return str(self.wrapper["config"]["dtype"]) if self.wrapper else None


@dataclass(eq=False, slots=True)
class LayerCall:
    """One use of a layer. Keras calls this an inbound node."""

    layer: "Layer" = field(repr=False)
    inputs: list[Tensor]
    obstacle: str = ""  # if it has arguments that are no tensors
    training: bool | None = None  # if the call states it, and Keras 3 may pass it on to later ones


class Layer:
    """An entry of a model's list of layers, or the model at the top.

    For a TimeDistributed, the `family`, the `config` and the `weights` are those of the layer
    inside. That layer's axes stay the same when they are counted from the end.
    """

    def __init__(self, entry: Json, prefix: str) -> None:
        self.entry = entry
        self.inner: Json = _distributed_layer(entry)
        self.name: str = entry.get("name") or self.own_config.get("name") or entry["class_name"]
        self.saved_name = self.name  # which stays if a fold renames the layer
        if max(len(self.name), len(entry["class_name"])) > limits.NAME:
            raise FoldError(f"a layer's name is longer than the limit of {limits.NAME} characters")
        self.path = prefix + self.name
        # "Conv2DTranspose" is of the family "ConvTranspose", and has two spatial axes.
        kind = _kind(self.inner or entry)
        self.family = re.sub("[123]D", "", kind)
        self.spatial = int(found[0]) if (found := re.search("[123](?=D)", kind)) else 0
        self.calls: list[LayerCall] = []
        self.body: Model | None = None
        self.weights: list[Weight] | None = None  # if `storage` can tell which they are
        self.shared = False  # with another model or layer, which holds it too
        self.holds_layers = False  # if `storage` can see that

    @property
    def own_config(self) -> dict[str, Any]:
        return config if isinstance(config := self.entry["config"], dict) else {}

    @property
    def config(self) -> dict[str, Any]:
        return self.inner["config"] if self.inner else self.own_config

    @property
    def channels_first(self) -> bool:
        return self.config.get("data_format") == "channels_first"

    @property
    def is_operation(self) -> bool:
        """Keras 3 lists `a + b` and the like among the layers, but does not count them as such."""
        return str(self.entry.get("module")).startswith(_OPERATION_MODULES)

    @property
    def may_train_inside(self) -> bool:
        """Whether it may call another layer with `training=True`, apart from those of its body."""
        if self.body:
            return False
        inner = [entry for entry in objects(self.own_config) if "trainable" in entry["config"]]
        nodes = (node for entry in inner for node in entry.get("inbound_nodes", ()))
        runs_user_code = self.holds_layers and not all(map(_kind, [self.entry, *inner]))
        return runs_user_code or any(_call(self, node).training for node in nodes)

    @property
    def policy(self) -> str:
        """The name of its dtype policy, such as "float32" or "mixed_float16"."""
        return _policy(self.config)

    @property
    def compute_dtype(self) -> str:
        """The type that it casts float inputs to. Quantization adds a prefix to a policy."""
        return self.policy.rpartition("_")[2]


class Model:
    """A Sequential or functional model. Its `owner` is the entry of the config that holds it."""

    def __init__(self, owner: Layer, prefix: str) -> None:
        self.owner = owner
        self.is_sequential = owner.family == "Sequential"
        # Before Keras 2.2.3, a Sequential's config was just the list.
        self.entries: list[Json] = owner.config["layers"] if owner.config else owner.entry["config"]
        self.layers = [Layer(entry, prefix) for entry in self.entries]
        self.unlisted_input: Layer | None = None
        for layer in self.layers:
            if layer.family in _MODELS:
                layer.body = Model(layer, f"{layer.path}/")
        self.inputs, self.outputs = self._chain(prefix) if self.is_sequential else self._connect()

    def __iter__(self) -> Iterator[Layer]:
        """Yield the layers at every depth."""
        for layer in self.layers:
            yield layer
            yield from layer.body or ()

    @property
    def is_keras_3(self) -> bool:
        return any(layer.family == INPUT and "batch_shape" in layer.config for layer in self)

    def _chain(self, prefix: str) -> tuple[list[Tensor], list[Tensor]]:
        layers = self.layers
        if not layers or layers[0].family != INPUT:
            shape = layers[0].own_config.get("batch_input_shape") if layers else None
            config = {"batch_shape": shape or self.owner.config.get("build_input_shape")}
            config["dtype"] = layers[0].compute_dtype if layers else None
            self.unlisted_input = Layer({"class_name": INPUT, "config": config}, prefix)
            layers = [self.unlisted_input, *layers]
        tensors: list[Tensor] = []
        for layer in layers:
            layer.calls = [LayerCall(layer, tensors[-1:])]
            tensors.append(Tensor([layer.name, 0, 0]))
            tensors[-1].source = layer.calls[0]
        return tensors[:1], tensors[-1:]

    def _connect(self) -> tuple[list[Tensor], list[Tensor]]:
        by_name = {layer.name: layer for layer in self.layers}
        if len(by_name) < len(self.layers):
            raise FoldError(f"two layers of {self.owner.name!r} have the same name")
        for layer in self.layers:
            nodes = layer.entry["inbound_nodes"]
            layer.calls = [_call(layer, node) for node in nodes] or [LayerCall(layer, [])]
        inputs, outputs = (
            [leaf for leaf in _leaves(self.owner.config[key]) if isinstance(leaf, Tensor)]
            for key in ("input_layers", "output_layers")
        )
        read = [tensor for layer in self.layers for call in layer.calls for tensor in call.inputs]

        # A nested model's calls are counted from 0 or 1, by its class and the version of Keras.
        # Each is used somewhere, so the least number is the first. Keras 3 adds 1 for outputs only.
        numbers = {tensor: tensor.reference[1] for tensor in (*read, *inputs, *outputs)}
        if any(tensor.wrapper for tensor in read):
            for tensor in outputs:
                numbers[tensor] -= "input_layers" in by_name[tensor.reference[0]].config
        first: dict[str, int] = {}
        for tensor, number in numbers.items():
            first[tensor.reference[0]] = min(number, first.get(tensor.reference[0], number))
        for tensor, number in numbers.items():
            if (name := tensor.reference[0]) not in by_name:
                raise FoldError(f"its config uses the layer {name[: limits.NAME]!r}, but lacks it")
            calls = by_name[name].calls
            tensor.source = calls[number - first[name] if len(calls) > 1 else 0]
        return inputs, outputs


def parse(text: str | bytes) -> Model:
    try:
        entry = json.loads(text)
    except RecursionError:
        raise limits.too_deep() from None
    except ValueError as error:
        raise FoldError(f"its config is not JSON ({error})") from None
    shared = {_identity(found) for found in objects(entry) if "shared_object_id" in found}
    top = Layer(entry, "")
    if top.family not in _MODELS or (top.config and "layers" not in top.config):
        raise FoldError(
            f"it holds a subclassed model, {entry['class_name']!r}, whose topology is in its "
            "code. Call its save_weights, and fold that file with `numbn plan`"
        )
    model = Model(top, "")
    for layer in model:
        layer.shared = any(_identity(e) in shared for e in (layer.entry, layer.inner) if e)
    return model


def objects(config: Json) -> Iterator[Json]:
    """Yield everything in `config` that Keras would make an object of."""
    pending = [(config, 1)]
    while pending:
        item, depth = pending.pop()
        if depth > limits.DEPTH:
            raise limits.too_deep()
        if isinstance(item, dict) and "class_name" in item and isinstance(item.get("config"), dict):
            yield item
        members = item.values() if isinstance(item, dict) else item
        pending += [(member, depth + 1) for member in members if isinstance(member, dict | list)]


def shape_of(sizes: Json) -> Shape:
    if not isinstance(sizes, list) or not all(isinstance(n, int | None) for n in sizes):
        return None
    return tuple(size if size and size > 0 else None for size in sizes)


def _policy(config: dict[str, Any]) -> str:
    match policy := config.get("dtype") or "float32":
        case {"config": {"name": name}}:
            return str(name)
        case {"config": {"mode": mode, "source_name": source}}:
            return f"{mode}_from_{source or 'float32'}"
    return str(policy)


def _distributed_layer(entry: Json) -> Json:
    """Return the entry of the one plain layer inside a TimeDistributed, or else None."""
    if _kind(entry) != "TimeDistributed":
        return None
    inner = entry["config"]["layer"]
    if _kind(inner) in ("", "TimeDistributed", *_MODELS):
        return None
    return inner if _policy(inner["config"]) == _policy(entry["config"]) else None


def _identity(entry: Json) -> str:
    """Return a key that all entries of one object have. Keras may mark only some as shared."""
    config = entry["config"]
    return repr((entry["class_name"], isinstance(config, dict) and config.get("name")))


def _kind(entry: Json) -> str:
    """Return the name of the class if it is Keras's own layer, or does what that one does."""
    name, config = entry["class_name"], entry["config"]
    if not re.match(r"(tf_)?keras(\.|$)", str(entry.get("module", "keras"))):
        return ""
    if re.fullmatch(f"(Sync)?{NORM}(V[12])?", name):
        return NORM
    if name == "TFOpLambda":
        return _OPERATORS.get(config.get("function"), "")
    # An operation has neither of these settings, and may have a layer's name but another meaning.
    is_layer = "trainable" in config or "dtype" in config
    return name if is_layer or name in (INPUT, *_MODELS, "Add", "Subtract") else ""


def _call(layer: Layer, node: Json) -> LayerCall:
    training = None
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:  # Keras 3
        keywords, training = [node["kwargs"]], node["kwargs"].get("training")
        leaves = list(_leaves([node["args"], keywords]))
    else:  # Keras 2 repeats the keywords after each tensor of the first argument
        leaves = list(_leaves(node))
        references = (leaf.reference for leaf in leaves if isinstance(leaf, Tensor))
        keywords = [reference[3] for reference in references if len(reference) == 4]
        leaves += _leaves(keywords)
    call = LayerCall(
        layer, [leaf for leaf in leaves if isinstance(leaf, Tensor)], training=training
    )
    if any(given.get("training") for given in keywords):
        call.obstacle = "it is called with training=True"
    elif any(not isinstance(leaf, Tensor | None) and leaf is not False for leaf in leaves):
        call.obstacle = "it is called with a constant argument"
    return call


def _leaves(item: Json) -> Iterator[Tensor | Json]:
    """Flatten arguments in the order in which Keras does."""
    match item:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": reference}}:
            yield Tensor(reference, item)
        case {"class_name": "__tuple__", "config": members}:
            yield from _leaves(members)
        case ["_CONSTANT_VALUE", -1, _, *keywords]:
            yield True
            yield from _leaves(keywords)
        case [str(), int(), int()] | [str(), int(), int(), dict()]:
            yield Tensor(item)
        case dict():
            yield from _leaves([item[key] for key in sorted(item)])
        case list():
            for member in item:
                yield from _leaves(member)
        case _:
            yield item
