"""The layers that a fold changes: convolutions, Dense, and the norm itself."""

import math
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from ...._common import named
from ... import rules
from ...algebra import FoldError, Layout, as_floats
from ...rules import Norm, Scaling, Shape, from_end, length
from .hdf5 import load
from .storage import misfit
from .topology import NORM, Layer

_Sizes: TypeAlias = tuple[int | None, ...]

_KINDS = {"Conv": "conv", "ConvTranspose": "deconv", "DepthwiseConv": "depthwise"}
_POLICIES = ("float16", "bfloat16", "float32", "float64", "mixed_float16", "mixed_bfloat16")
# Any other setting may change what a layer computes, if it is set.
_UNDERSTOOD = {
    *("activation", "autocast", "axis", "batch_input_shape", "center", "data_format"),
    *("depth_multiplier", "dilation_rate", "dtype", "epsilon", "filters", "fused", "groups"),
    *("input_shape", "kernel_size", "momentum", "name", "output_padding", "padding", "renorm"),
    *("renorm_clipping", "renorm_momentum", "scale", "strides", "synchronized", "trainable"),
    *("units", "use_bias"),
}
_FOR_TRAINING = ("_constraint", "_initializer", "_regularizer")


def obstacle(layer: Layer) -> str:
    """Say why a layer's weights must stay as they are, if they must."""
    config = layer.config
    if config.get("lora_rank"):
        return "it has LoRA weights"
    if layer.policy not in _POLICIES or config.get("quantization_config"):
        return "it is quantized"
    for key, value in config.items():
        if value is not None and key not in _UNDERSTOOD and not key.endswith(_FOR_TRAINING):
            return f"it has the setting {key!r}, which numbn does not know"
    if layer.weights is None:
        return "the names in the file do not tell which weights are its own"
    return ""


def check_fit(layer: Layer, shape: Shape) -> None:
    """Refuse the file if the weights are not those that Keras would make for such an input."""
    found = [weight.shape for weight in layer.weights or ()]
    if layer.family == NORM:
        expected = _norm_shapes(layer, shape, found)
    else:
        expected = _layer_shapes(layer, length(shape, _channel_axis(layer)))
    if len(found) != len(expected):
        raise misfit(f"{layer.path!r} needs {len(expected)} arrays, but has {len(found)}")
    for needed, stored in zip(expected, found, strict=True):
        if len(needed) != len(stored) or rules.refined(needed, stored) != stored:
            raise misfit(f"{layer.path!r} needs an array of shape {needed}, but has {stored}")


def _layer_shapes(layer: Layer, inputs: int | None) -> list[_Sizes]:
    config = layer.config
    kernel, outputs = tuple(config.get("kernel_size", ())), config.get("filters")
    multiplier = config.get("depth_multiplier", 1)
    multiplied = inputs and inputs * multiplier
    kernels: list[_Sizes]
    match layer.family:
        case "Dense":
            kernels = [(inputs, outputs := config["units"])]
        case "Conv":
            kernels = [(*kernel, inputs and inputs // config.get("groups", 1), outputs)]
        case "ConvTranspose":
            kernels = [(*kernel, outputs, inputs)]
        case "DepthwiseConv":
            kernels, outputs = [(*kernel, inputs, multiplier)], multiplied
        case _:
            kernels = [(*kernel, inputs, multiplier), (*[1] * len(kernel), multiplied, outputs)]
    return [*kernels, (outputs,)] if config["use_bias"] else kernels


def _norm_shapes(layer: Layer, shape: Shape, found: list[tuple[int, ...]]) -> list[_Sizes]:
    count = 2 + bool(layer.config["scale"]) + bool(layer.config["center"])
    one: _Sizes = found[0] if found else ()
    with suppress(FoldError):  # then it stays, and its arrays need only agree with each other
        one = (length(shape, _norm_axis(layer, shape)) or math.prod(filter(None, one)),)
    return [one] * count + (found[count:] if layer.config.get("renorm") else [])  # for training


def _channel_axis(layer: Layer) -> int:
    return -1 - layer.spatial if layer.channels_first else -1


def norm(layer: Layer, shape: Shape) -> Scaling:
    config = layer.config
    arrays = (load(weight) for weight in layer.weights or ())
    gamma = next(arrays) if config["scale"] else None
    beta = next(arrays) if config["center"] else None
    mean, var = next(arrays), next(arrays)
    parameters = Norm(
        layer,
        np.ones_like(mean) if gamma is None else gamma,
        np.zeros_like(mean) if beta is None else beta,
        mean,
        var,
        float(config["epsilon"]),
        adjustable=config["scale"] and config["center"],
    )
    return Scaling.of_norm(parameters, _norm_axis(layer, shape), shape)


def _norm_axis(layer: Layer, shape: Shape) -> int:
    axes = np.ravel(layer.config["axis"]).tolist()  # Keras 2 stores a list
    if len(axes) != 1:
        raise FoldError("it normalizes along several axes")
    if layer.inner and (axes[0] == 0 or axes[0] <= 1 - len(shape or ()) < 0):
        raise FoldError("it normalizes along the batch")
    return from_end(axes[0] + bool(layer.inner and axes[0] > 0), shape)


def linear(layer: Layer, part: int) -> rules.Layer:
    """Read a layer without its activation. A separable one has two parts."""
    config, weights = layer.config, layer.weights or []
    weight = as_floats(load(weights[part]), "weight")
    separable = layer.family == "SeparableConv"
    has_bias = config["use_bias"] and not (separable and part == 0)
    bias = as_floats(load(weights[-1]), "bias") if has_bias else None

    kind = ("depthwise", "conv")[part] if separable else _KINDS.get(layer.family, "affine")
    groups = config.get("groups", 1) if layer.family == "Conv" else 1
    # "causal" pads as many zeros as "same", all on one side.
    padding = "valid" if config.get("padding") == "valid" or part else "same"
    geometry: dict[str, Any] = {"padding": padding}
    if kind == "deconv":
        geometry["stride"] = config["strides"]
        if np.any(config.get("output_padding")):
            geometry["padding"] = -1  # its last outputs see no taps
    axis = _channel_axis(layer)
    layout = Layout.of("keras", kind, groups=groups)
    runs_in = named(layer.compute_dtype)
    return rules.Layer(
        weight, bias, layout, weight.dtype, axis, axis, geometry, compute_dtype=runs_in
    )
