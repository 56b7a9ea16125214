"""The layers that a norm can pass, and what any layer tells of its output's shape and type."""

import numpy as np

from ...rules import Concat, Identity, Rearrange, Resample, Reshape, Role, Shape, Sum
from .topology import INPUT, NORM, WEIGHTED, Layer, shape_of

_IDENTITIES = {  # at inference
    *("ActivityRegularization", "AlphaDropout", "Dropout", "GaussianDropout", "GaussianNoise"),
    *("Identity", "SpatialDropout"),
}
_KEEP_RANK = {
    *("Activation", "Add", "Average", "Concatenate", "Dense", "ELU", "GroupNormalization"),
    *("LayerNormalization", "LeakyReLU", "Masking", "Maximum", "Minimum", "Multiply", NORM),
    *("Normalization", "PReLU", "ReLU", "Rescaling", "Resizing", "Softmax", "Subtract"),
    *("ThresholdedReLU", "UnitNormalization", *_IDENTITIES),
}
_RECURRENT = ("GRU", "LSTM", "SimpleRNN")
_MAKE_FLOATS = {  # even of integers
    *("Bidirectional", "CategoryEncoding", "Embedding", "Normalization", "Rescaling", "Resizing"),
    *_RECURRENT,
    *WEIGHTED,
}
_INTERPOLATIONS = ("nearest", "bilinear")


def merge(layer: Layer, shapes: list[Shape]) -> Role | None:
    """Read a layer that has several inputs."""
    match layer.family:
        case "Add":
            return Sum((1,) * len(shapes))
        case "Subtract" if len(shapes) == 2:
            return Sum((1, -1))
        case "Average":
            return Sum((1 / len(shapes),) * len(shapes))
        case "Concatenate":
            return Concat.of(layer.config["axis"], shapes)
    return None


def single(layer: Layer) -> Role | None:
    """Read a layer that has one input."""
    config = layer.config
    maximum = "Max" in layer.family
    match layer.family:
        case family if family in _IDENTITIES:
            return Identity()
        case "Activation" if config["activation"] == "linear":
            return Identity()
        case "Flatten" | "Reshape":
            return Reshape()
        case "Permute":
            return Rearrange.transpose([0, *config["dims"]])
        case "AveragePooling" | "MaxPooling" | "Cropping":  # an average leaves its padding out
            return Resample(_spatial_axes(layer), maximum=maximum)
        case "GlobalAveragePooling" | "GlobalMaxPooling":
            drops = not config.get("keepdims")
            return Resample(_spatial_axes(layer), maximum=maximum, drops_axes=drops)
        case "UpSampling" | "Resizing" if not config.get("pad_to_aspect_ratio"):
            if config.get("interpolation", "nearest") in _INTERPOLATIONS:
                return Resample(_spatial_axes(layer))
        case "ZeroPadding":
            return Resample(_spatial_axes(layer), zeros=bool(np.any(config["padding"])))
    return None


def channels_to_end(shape: Shape) -> Role | None:
    """Read what a Flatten with channels first does before it flattens."""
    return Rearrange.transpose([0, *range(2, len(shape)), 1]) if shape and shape[1:] else None


def _spatial_axes(layer: Layer) -> tuple[int, ...]:
    end = 0 if layer.channels_first else -1
    return tuple(range(end - (layer.spatial or 2), end))


def output_shape(layer: Layer, shapes: list[Shape]) -> Shape:
    """Return what is known of the output's shape. Keras 2's norms need at least the rank."""
    if not layer.inner:
        return _output_shape(layer, shapes)
    shape = _output_shape(layer, [shape and shape[1:] for shape in shapes])  # of one time step
    return shape and (None, *shape)


def _output_shape(layer: Layer, shapes: list[Shape]) -> Shape:
    config = layer.config
    rank = None if None in shapes else max((len(shape or ()) for shape in shapes), default=None)
    match layer.family:
        case "Reshape":
            return shape_of([None, *config["target_shape"]])
        case "Flatten":
            rank = 2
        case "GlobalAveragePooling" | "GlobalMaxPooling" if not config.get("keepdims"):
            rank = 2
        case "Embedding":
            rank = rank and rank + 1
        case family if family in _RECURRENT:
            rank = 3 if config["return_sequences"] else 2
        case "Bidirectional" if config["layer"]["class_name"] in _RECURRENT:
            rank = 3 if config["layer"]["config"]["return_sequences"] else 2
        case "Conv" | "ConvTranspose" | "DepthwiseConv" | "SeparableConv":
            rank = rank or layer.spatial + 2
        case family if family.endswith(("Cropping", "Padding", "Pooling", "UpSampling")):
            rank = layer.spatial + 2
        case family if family not in _KEEP_RANK:
            return None
    return (None,) * rank if rank else None


def output_dtype(layer: Layer, inputs: list[str | None], recorded: str | None) -> str | None:
    """Return the type of a layer's output. Keras casts a layer's float inputs, but no others.

    The type that Keras 3 has `recorded` is often just the layer's own, even where integers pass
    through. So it is used only for layers and operations that tell nothing else.
    """
    if layer.family == INPUT or layer.family in _MAKE_FLOATS:
        return layer.compute_dtype
    if recorded and (layer.is_operation or layer.family in ("", "Lambda")) and not layer.body:
        return recorded
    not_float = [dtype for dtype in inputs if dtype and "float" not in dtype]
    if layer.body or layer.is_operation or layer.entry["class_name"] == "TFOpLambda":
        return next(iter(inputs), None)
    return not_float[0] if not_float else layer.compute_dtype
