"""The pools, reductions, resizes, pads and slices that a norm can pass."""

from typing import Any

from ...algebra import FoldError
from ...rules import Constants, Graph, Node, Resample, from_end, length
from .operators import margins
from .protos import attribute, optional_input

# With these, even an axis that keeps its length is sampled between or beyond its elements.
_SHIFTING = (b"tf_crop_and_resize", b"tf_half_pixel_for_nn")


def read(node: Node, graph: Graph, constants: Constants, opset: int) -> Resample | None:
    source = node.source

    def setting(name: str, index: int) -> Any:
        """Most settings were attributes in old opsets, and are inputs now."""
        if given := optional_input(source, index):
            return constants.get(given, f"input {name!r}").ravel().tolist()
        return attribute(source, name)

    def along(axes: Any, **how: bool) -> Resample:
        return Resample.of(axes, graph.shape(node.reads[0]), **how)

    match node.op:
        case "AveragePool" | "MaxPool":
            return _pool(node)
        case "GlobalAveragePool" | "GlobalMaxPool":
            axes = range(from_end(1, graph.shape(node.reads[0])) + 1, 0)
            return along(axes, maximum=node.op == "GlobalMaxPool")
        case "ReduceMean" | "ReduceMax" | "ReduceSum" if axes := setting("axes", 1):
            drops = not attribute(source, "keepdims", 1)
            is_max, is_sum = node.op == "ReduceMax", node.op == "ReduceSum"
            return along(axes, maximum=is_max, zeros=is_sum, drops_axes=drops)
        case "Slice":
            return along(setting("axes", 3) or range(len(setting("starts", 1))))
        case "Pad":
            widths = margins(setting("pads", 1), setting("axes", 3))
            fills = attribute(source, "mode", b"constant") == b"constant"
            fills &= any(max(pair) > 0 for pair in widths.values())
            if fills and setting("value", 2) not in (None, 0, [0]):
                raise FoldError("it pads with a constant other than zero")
            return along([axis for axis, pair in widths.items() if any(pair)], zeros=fills)
        case "Resize" | "Upsample":
            if attribute(source, "coordinate_transformation_mode") in _SHIFTING:
                raise FoldError("it may sample between its channels, or beyond its input")
            axes = attribute(source, "axes")
            if scales := setting("scales", 1 if opset < 11 else 2):
                pairs = zip(axes or range(-len(scales), 0), scales, strict=True)
                return along([axis for axis, scale in pairs if scale != 1])
            return along(_resized_axes(node, graph, constants))
    return None


def _pool(node: Node) -> Resample:
    source = node.source
    window, pads = attribute(source, "kernel_shape"), attribute(source, "pads") or [0]
    is_padded = any(pads) or (attribute(source, "auto_pad") or b"").startswith(b"SAME")
    has_gaps = max(attribute(source, "dilations") or [1]) > 1
    if is_padded and (has_gaps or any(pad >= n for pad, n in zip(pads, 2 * window, strict=False))):
        raise FoldError("a window may hold nothing but padding")
    overhangs = is_padded or attribute(source, "ceil_mode")
    zeros = bool(overhangs and attribute(source, "count_include_pad"))
    return Resample(tuple(range(-len(window), 0)), maximum=node.op == "MaxPool", zeros=zeros)


def _resized_axes(node: Node, graph: Graph, constants: Constants) -> list[int]:
    """Return the axes whose lengths a Resize to given sizes may change."""
    source, before = node.source, graph.shape(node.reads[0])
    axes = attribute(source, "axes") or range(from_end(0, before), 0)
    axes = [from_end(axis, before) for axis in axes]
    if attribute(source, "keep_aspect_ratio_policy", b"stretch") != b"stretch":
        return axes
    try:
        sizes = constants.get(source.input[3], "sizes").tolist()
    except FoldError:  # they hold the batch's size, and inference may know the others
        sizes = [length(graph.shape(node.writes[0]), axis) for axis in axes]
    pairs = zip(axes, sizes, strict=True)
    return [axis for axis, size in pairs if not size or size != length(before, axis)]
