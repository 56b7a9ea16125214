"""Editing a Keras model's config and weights to match the folded neutral view."""

from collections import defaultdict
from collections.abc import Collection

from ... import rules
from ...algebra import ScaleShift
from ...rules import FOLDED, Graph, Node, Scaling
from .hdf5 import Weight
from .order import in_keras_order
from .storage import Storage
from .topology import INPUT, Json, Layer, Model, Tensor


def write(graph: Graph, model: Model, storage: Storage, outputs: Collection[str]) -> None:
    nodes = defaultdict(list)
    for node in graph.nodes:
        nodes[node.source.layer].append(node)
        if node.rewritten or node.removed:
            for follower in node.absorbed:
                follower.removed = True

    models = [model, *(layer.body for layer in model if layer.body)]
    homes = {layer: home for home in models for layer in home.layers}
    folded: dict[Model, list[Layer]] = {home: [] for home in models}  # in the order of running
    for layer, parts in nodes.items():
        if parts[0].removed:
            layer.weights = []
            folded[homes[layer]].append(layer)
        elif any(node.rewritten for node in parts):
            layer.weights = _weights(layer, parts)

    changed = {node.source.layer for node in graph.nodes if _output_has_changed(graph, node)}
    named = {layer for layer in model if layer.path in outputs}
    named.update(tensor.source.layer for tensor in model.outputs)
    for home in models:
        _rename(home, changed, named)

    # The first model that Keras meets stores a shared layer's weights, so then no order may change.
    fixed = any(layer.shared for layer in model)
    for home, norms in folded.items():
        needed = named | _at_the_ends(home, norms) if norms else named
        gone = [] if fixed else [norm for norm in norms if norm not in needed]
        _remove(home, gone, storage)
        remaining = set(home.layers)
        for norm in filter(remaining.__contains__, norms):
            _replace_by_activation(norm)
        if home.owner.entry.get("compile_config"):  # the optimizer's state no longer fits
            del home.owner.entry["compile_config"]


def _output_has_changed(graph: Graph, node: Node) -> bool:
    return node.source.stage == "main" and graph.values[node.writes[0]].changed


def _rename(model: Model, changed: set[Layer], named: set[Layer]) -> None:
    """Rename each layer whose output has changed, and each nested model whose input has."""
    taken = {layer.name for layer in model.layers}
    for layer in model.layers:
        inputs = [x.source.layer for x in layer.body.inputs] if layer.body else []
        if (
            layer.family != INPUT
            and layer not in named
            and not changed.isdisjoint([layer, *inputs])
        ):
            while layer.name in taken:
                layer.name += FOLDED
            taken.add(layer.name)
            layer.own_config["name"] = layer.name
            if "name" in layer.entry:
                layer.entry["name"] = layer.name
    read = (x for layer in model.layers for call in layer.calls for x in call.inputs)
    for tensor in (*read, *model.outputs):
        tensor.reference[0] = tensor.source.layer.name


def _weights(layer: Layer, nodes: list[Node]) -> list[Weight]:
    if isinstance(scaling := nodes[0].role, Scaling):
        norm = scaling.as_norm()
        return [norm.gamma, norm.beta, norm.mean, norm.var, *(layer.weights or ())[4:]]
    *depthwise, last = (node.role for node in nodes if isinstance(node.role, rules.Layer))
    for first in depthwise:
        if first.bias is not None:  # a separable layer has one bias, at its end
            # With statistics of 0 and 1, the bias is not mistaken for a mean that cancels.
            last = last.after(ScaleShift.from_batch_norm(1, first.bias, 0, 1, eps=0))
    layer.config["use_bias"] = last.bias is not None
    arrays = *(first.weight for first in depthwise), last.weight, last.bias
    return [array for array in arrays if array is not None]


def _at_the_ends(model: Model, norms: list[Layer]) -> set[Layer]:
    """Return the folded norms whose entries must stay, as they are an input or an output."""
    needed = {n for n in norms if n.calls[0].inputs[0].source.layer is model.unlisted_input}
    emptied = len(norms) == sum(layer.family != INPUT for layer in model.layers)
    if emptied or not model.is_sequential:
        needed.update(tensor.source.layer for tensor in model.outputs)
    return needed


def _remove(model: Model, norms: list[Layer], storage: Storage) -> None:
    """Take the norms out, unless Keras might then give some layer another's weights."""
    bypass: dict[Layer, Tensor] = {}
    for norm in norms:
        (x,) = norm.calls[0].inputs
        bypass[norm] = bypass.get(x.source.layer, x)
    if model.is_sequential:
        order = [layer for layer in model.layers if layer not in bypass]
    else:
        order = in_keras_order(model, bypass)
        # The file shows what its Keras made of the old model, which tests our idea of the order.
        if in_keras_order(model, {}) != model.layers or not storage.follows(model, order):
            return
    for tensor in (x for layer in order for call in layer.calls for x in call.inputs):
        tensor.reference[:3] = bypass.get(tensor.source.layer, tensor).reference[:3]
    model.layers = order
    model.entries[:] = [layer.entry for layer in order]


def _replace_by_activation(norm: Layer) -> None:
    """Turn a norm into a linear Activation, which every Keras has, and which computes nothing."""
    kept = ("name", "trainable", "dtype", "batch_input_shape")
    config = {key: norm.own_config[key] for key in kept if key in norm.own_config}
    norm.entry |= {"class_name": "Activation", "config": config | {"activation": "linear"}}
    if "module" in norm.entry:
        norm.entry |= {"module": "keras.layers", "registered_name": None}
    if "inbound_nodes" in norm.entry:  # an Activation takes none of a norm's keywords
        (x,) = norm.calls[0].inputs
        node: Json = {"args": [x.wrapper], "kwargs": {}} if x.wrapper else [[*x.reference[:3], {}]]
        norm.entry["inbound_nodes"] = [node]
