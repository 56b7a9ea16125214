"""The order that Keras gives the layers of a functional model, and so expects of their weights.

It depends on the lengths of paths, so taking a layer out may reorder others.
"""

from collections import Counter
from collections.abc import Mapping

from .topology import Layer, LayerCall, Model, Tensor


def in_keras_order(model: Model, bypass: Mapping[Layer, Tensor]) -> list[Layer]:
    """Sort by the distance from the outputs, and then by when a search from there meets a layer.

    The layers in `bypass` count as gone, and each is read as the tensor that it maps to.
    """

    def sources(tensors: list[Tensor]) -> list[LayerCall]:
        return [bypass.get(tensor.source.layer, tensor).source for tensor in tensors]

    met: dict[Layer, int] = {}
    entered: set[LayerCall] = set()
    finished: list[LayerCall] = []
    stack = [(call, False) for call in reversed(sources(model.outputs))]
    while stack:
        call, leaving = stack.pop()
        if leaving:
            finished.append(call)
        elif call not in entered:
            entered.add(call)
            met.setdefault(call.layer, len(met))
            stack.append((call, True))
            stack += [(source, False) for source in reversed(sources(call.inputs))]

    distance: Counter[LayerCall | Layer] = Counter()
    for call in reversed(finished):
        distance[call.layer] = max(distance[call], distance[call.layer])
        for source in sources(call.inputs):
            distance[source] = max(distance[source], distance[call.layer] + 1)
    for unused in sources(model.inputs):
        met.setdefault(unused.layer, -1)
    return sorted(met, key=lambda layer: (-distance[layer], met[layer]))
