"""From a Keras model to the neutral view. The layers of nested models join the one graph."""

from collections import Counter, defaultdict
from typing import Literal, NamedTuple, TypeAlias

from ...algebra import FoldError
from ...rules import Graph, Identity, Kept, Node, Reading, Role, Shape, checking, refined
from . import weighted, weightless
from .topology import INPUT, NORM, WEIGHTED, Layer, LayerCall, Model, Tensor, objects, shape_of

Stage: TypeAlias = Literal["depthwise", "transpose", "main", "activation"]

_SHARED = "it belongs to another model too"


class Origin(NamedTuple):
    """The layer that a node comes from. One call may become several nodes, one for each stage."""

    layer: Layer
    stage: Stage
    obstacle: str


def read(model: Model, outputs: list[str]) -> Graph:
    builder = _Builder(model.is_keras_3)
    builder.add(model)
    graph = Graph(builder.nodes)
    for name in (*builder.outputs, *outputs):
        graph.keep_output(name)
    for name, shape in builder.shapes.items():
        graph.values[name].shape = shape
    for name, dtype in builder.dtypes.items():
        graph.values[name].dtype = dtype
    _keep_norms_after_training_calls(graph, builder.training, builder.shielded)
    for node in graph:
        with checking(node):
            _prepare(graph, node)
        graph.classify(node, lambda node: _reading(graph, node))
    graph.out_of_reach += [
        Kept(str(inner["config"].get("name")), f"it is inside the layer {layer.path!r}")
        for layer in model
        if not layer.body
        for inner in objects(layer.config)
        if inner["class_name"] == NORM
    ]
    return graph


class _Builder:
    """Makes the nodes, and names the values between them."""

    def __init__(self, is_keras_3: bool) -> None:
        self._is_keras_3 = is_keras_3
        self.nodes: list[Node] = []
        self.outputs: list[str] = []
        self.shapes: dict[str, Shape] = {}  # as the file records them
        self.dtypes: dict[str, str] = {}
        self.training: list[Node] = []  # the calls that may switch Keras 3 to training
        self.shielded: set[Node] = set()  # in nested models called with training=False
        self._names: defaultdict[LayerCall, dict[int, str]] = defaultdict(dict)
        self._taken: Counter[str] = Counter()

    def add(self, model: Model, given: str | None = None, obstacle: str = "") -> list[str]:
        """Add a model's layers and return its outputs, which are pinned if no input is `given`."""
        layers = [*filter(None, [model.unlisted_input]), *model.layers]
        calls = [call for layer in layers for call in layer.calls]
        for call in calls:
            self._names[call][0] = self._fresh(call.layer.path)
        reads = {call: [self._value(tensor) for tensor in call.inputs] for call in calls}
        outputs = [self._value(tensor) for tensor in model.outputs]
        if given:
            reads[model.inputs[0].source] = [given]
        else:
            self.outputs += outputs

        for layer in layers:
            inherited = _SHARED if layer.shared else obstacle
            if layer.body:
                self._add_nested(layer, layer.body, reads, inherited)
                continue
            for call in layer.calls:
                self._add_call(call, reads[call], inherited or call.obstacle)
        return outputs

    def _add_nested(
        self, layer: Layer, body: Model, reads: dict[LayerCall, list[str]], obstacle: str
    ) -> None:
        obstacle = obstacle or max(call.obstacle for call in layer.calls)
        x = reads[layer.calls[0]]
        is_inlined = len(layer.calls) == len(x) == len(body.inputs) == len(body.outputs) == 1
        first_node, training_calls = len(self.nodes), len(self.training)
        outputs = self.add(body, x[0] if is_inlined else None, obstacle)
        trains_inside = len(self.training) > training_calls
        if not trains_inside and all(call.training is False for call in layer.calls):
            self.shielded.update(self.nodes[first_node:])
        if is_inlined:
            self._add_call(layer.calls[0], outputs, obstacle)
            return
        for call in layer.calls:
            self._add_call(call, reads[call], "it has several calls, inputs or outputs")
            self.nodes[-1].after = outputs  # for their shapes
            if trains_inside:
                self.training.append(self.nodes[-1])

    def _add_call(self, call: LayerCall, reads: list[str], obstacle: str) -> None:
        layer = call.layer
        if layer.family in WEIGHTED and len(layer.calls) > 1:
            obstacle = obstacle or "it is called more than once"
        *early, last = _stages(layer)
        writes = [[self._fresh(f"{layer.path}:{stage}")] for stage in early]
        writes.append([name for _, name in sorted(self._names[call].items())])
        for stage, names in zip((*early, last), writes, strict=True):
            origin = Origin(layer, stage, obstacle)
            self.nodes.append(Node(layer.path, layer.entry["class_name"], origin, reads, names))
            reads = names
        with checking(self.nodes[-1]):
            if call.training or (self._is_keras_3 and layer.may_train_inside):
                self.training.append(self.nodes[-1])
        if layer.family == NORM and call is layer.calls[0]:
            self.nodes[-1].listed_as = "norm"

    def _value(self, tensor: Tensor) -> str:
        names = self._names[tensor.source]
        if tensor.output not in names:
            names[tensor.output] = self._fresh(f"{names[0]}[{tensor.output}]")
        if tensor.shape:
            self.shapes[names[tensor.output]] = tensor.shape
        if tensor.dtype:
            self.dtypes[names[tensor.output]] = tensor.dtype
        return names[tensor.output]

    def _fresh(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._taken[wish] += 1
            name = f"{wish}:{self._taken[wish]}"
        self._taken[name] = 0
        return name


def _keep_norms_after_training_calls(graph: Graph, calls: list[Node], shielded: set[Node]) -> None:
    """Keras 3 passes one call's `training=True` on to every layer that runs later, in any branch.

    Only a norm that feeds all such `calls` is sure to run before them.
    """
    calls = list(dict.fromkeys(calls))
    bits = {call: 1 << number for number, call in enumerate(calls)}
    every_call = (1 << len(bits)) - 1
    feeds: defaultdict[Node | None, int] = defaultdict(int)
    for node in reversed(graph.nodes) if calls else ():
        for name in node.reads:
            feeds[graph.values[name].producer] |= feeds[node] | bits.get(node, 0)
        layer, _, obstacle = node.source
        if layer.family == NORM and feeds[node] != every_call and node not in shielded:
            missed = every_call & ~feeds[node]
            reason = (
                f"it may run after {calls[missed.bit_length() - 1].name!r}, which is called with "
                "training=True or may call its own layers so, and Keras 3 passes that on"
            )
            node.source = node.source._replace(obstacle=obstacle or reason)


def _stages(layer: Layer) -> list[Stage]:
    stages: list[Stage] = ["main"]
    if layer.family == "SeparableConv":
        stages.insert(0, "depthwise")
    if layer.family == "Flatten" and layer.channels_first:
        stages.insert(0, "transpose")
    if layer.family in WEIGHTED and layer.config.get("activation") not in (None, "linear"):
        stages.append("activation")
    return stages


def _prepare(graph: Graph, node: Node) -> None:
    """Add the shapes and types around a node, and check its weights against those shapes."""
    layer, stage, obstacle = node.source
    if layer.family == NORM and len(layer.calls) == len(node.reads) == 1:
        x = graph.values[node.reads[0]]
        built = shape_of((layer.entry.get("build_config") or {}).get("input_shape"))
        if built and len(built) != len(x.shape or ()):  # a norm runs only on this rank
            x.shape = built
    shapes = [graph.shape(name) for name in node.reads]

    shape: Shape = None
    if layer.family == INPUT:
        shape = shape_of(layer.config.get("batch_shape") or layer.config.get("batch_input_shape"))
    elif layer.body:
        outputs = node.after or node.reads
        shape = graph.shape(outputs[0]) if outputs else None
    elif stage != "transpose":
        shape = weightless.output_shape(layer, shapes)
    output = graph.values[node.writes[0]]
    output.shape = refined(output.shape, shape)
    sources = (layer.body and node.after) or node.reads
    dtypes = [graph.values[name].dtype for name in sources]
    output.dtype = weightless.output_dtype(layer, dtypes, recorded=output.dtype)

    if layer.family in WEIGHTED and stage == _stages(layer)[0] and not weighted.obstacle(layer):
        is_stored_elsewhere = obstacle == _SHARED and not layer.weights
        if not is_stored_elsewhere:
            weighted.check_fit(layer, shapes[0] if shapes else None)


def _reading(graph: Graph, node: Node) -> Reading | None:
    if node.source.obstacle:
        raise FoldError(node.source.obstacle)
    role = _role(graph, node) if node.reads else None
    return None if role is None else Reading(role, node.reads)


def _role(graph: Graph, node: Node) -> Role | None:
    layer, stage, _ = node.source
    shapes = [graph.shape(name) for name in node.reads]
    if layer.family in WEIGHTED:
        return _weighted(layer, stage, shapes)
    if len(shapes) > 1:
        return weightless.merge(layer, shapes)
    if layer.family == INPUT:  # of a nested model, which adapts an input of another rank
        declared = graph.shape(node.writes[0])
        same_rank = not declared or len(declared) == len(shapes[0] or ())
        return Identity() if same_rank else None
    if layer.body:
        return Identity()
    if stage == "transpose":
        return weightless.channels_to_end(shapes[0] and shapes[0][bool(layer.inner) :])
    return weightless.single(layer)


def _weighted(layer: Layer, stage: Stage, shapes: list[Shape]) -> Role:
    if stage == "activation":
        name = layer.config["activation"]
        raise FoldError(f"it ends in {repr(name) if isinstance(name, str) else 'an activation'}")
    if obstacle := weighted.obstacle(layer):
        raise FoldError(obstacle)
    if len(shapes) > 1:
        raise FoldError("it is called with a mask")
    if layer.family == NORM:
        return weighted.norm(layer, shapes[0])
    return weighted.linear(layer, part=int(layer.family == "SeparableConv" and stage == "main"))
