"""Layers whose weight lies behind a DequantizeLinear, as after quantization-aware training.

Such a weight is `scale·(integers − zero)`. A norm that follows the layer goes into the scale, which
then has one number for each output channel, and the integers stay.
"""

from dataclasses import dataclass, replace
from typing import NoReturn, Self

import numpy as np

from ...algebra import Array, FoldError, Layout, ScaleShift
from ...rules import Constants, Layer, Node, Resample, Transparent, Value
from .protos import attribute, dtype_of, optional_input

DEQUANTIZE = "DequantizeLinear"
_PER_CHANNEL_OPSET = 13
_INTEGERS = ("int8", "uint8")
_MOST_BIAS_STEPS = 2**30  # half of int32, as the products are added to it


@dataclass(frozen=True, kw_only=True)
class QuantizedLayer(Layer):
    """Its `weight` holds the integers. `scale` and `zero` run along the weight's `channel_axis`."""

    scale: Array
    zero: Array
    channel_axis: int
    input_scale: float | None  # if the layer's input is quantized too

    @classmethod
    def of(
        cls, layer: Layer, dequantizer: Node, x: Value, constants: Constants, opset: int
    ) -> Self:
        """Complete a `layer` that reads `x`, and whose weight is the integers of `dequantizer`."""
        if opset < _PER_CHANNEL_OPSET:
            raise FoldError(f"its quantized weight needs opset {_PER_CHANNEL_OPSET} to be scaled")
        if layer.layout.kind == "deconv" and layer.layout.groups > 1:
            raise FoldError("no one axis of its quantized weight holds the output channels")
        integers, scale, zero = _operands(dequantizer, constants, "weight")
        if integers.dtype.name not in _INTEGERS:
            raise FoldError(f"its weight is quantized to {integers.dtype.name}, not to 8 bits")
        axis = layer.layout.axes.index("o")
        channels = [size if i == axis else 1 for i, size in enumerate(integers.shape)]
        if scale.size > 1 and list(scale.shape) != channels:
            raise FoldError("its weight is quantized along another axis than its output channels")
        scale, zero = (np.broadcast_to(x, channels).ravel() for x in (scale, zero))
        common = vars(replace(layer, dtype=scale.dtype))
        input_scale = _scale_of(x, constants)
        return cls(**common, scale=scale, zero=zero, channel_axis=axis, input_scale=input_scale)

    def before(self, norm: ScaleShift) -> Self:
        # To the algebra, the scales are the weight of a layer with one input.
        column = Layer(self.scale[:, None], self.bias, Layout("affine", "oi"), self.dtype, -1, -1)
        column = column.before(norm)
        signed = column.weight.ravel()
        scale = np.where(signed == 0, self.scale, np.abs(signed))
        if self.input_scale and column.bias is not None:
            # A runtime that computes in integers stores the bias in int32, in steps of this size.
            step = self.input_scale * scale.astype(np.float64)
            if (np.abs(column.bias) > _MOST_BIAS_STEPS * step).any():
                raise FoldError("a scale is so small that the bias would not fit a runtime's int32")
        return replace(self, weight=self._times(np.sign(signed)), bias=column.bias, scale=scale)

    def after(self, norm: ScaleShift) -> NoReturn:
        raise FoldError("the next layer's weight is quantized, so its inputs cannot be scaled")

    def scaled_by(self, norm: ScaleShift, activation: str | None) -> NoReturn:
        self.after(norm)

    def _times(self, signs: Array) -> Array:
        """Return the integers with each channel times -1, 0 or 1, as a scale must be positive."""
        if (signs == 1).all():
            return self.weight
        shape = [-1 if axis == self.channel_axis else 1 for axis in range(self.weight.ndim)]
        zero, signs = (x.astype(np.int16).reshape(shape) for x in (self.zero, signs))
        integers, limits = zero + signs * (self.weight - zero), np.iinfo(self.weight.dtype)
        if integers.min() < limits.min or integers.max() > limits.max:
            raise FoldError(
                f"a scale is negative, and the negated weight does not fit {self.weight.dtype.name}"
            )
        return integers.astype(self.weight.dtype)


def _scale_of(x: Value, constants: Constants) -> float | None:
    """Return the step that `x` is quantized to. Runtimes carry it through pools and reshapes."""
    while (node := x.producer) and isinstance(node.role, Transparent | Resample):
        x = node.inputs[0]
    if node is None or node.op != DEQUANTIZE or node.reads[1] not in constants:
        return None
    return float(np.abs(constants.get(node.reads[1], "input's scale")).min())


def dequantized(node: Node, constants: Constants, what: str) -> Array:
    """Evaluate a DequantizeLinear. That is for a bias alone: a weight must keep its integers."""
    integers, scale, zero = _operands(node, constants, what)
    return (integers.astype(np.int64) - zero).astype(scale.dtype) * scale


def _operands(node: Node, constants: Constants, what: str) -> tuple[Array, Array, Array]:
    """Return the integers of a DequantizeLinear, and a scale and zero that broadcast over them."""
    source = node.source
    integers, scale = constants.get(source.input[0], what), constants.get(source.input[1], "scale")
    output_type = attribute(source, "output_dtype")
    is_float32 = scale.dtype == np.float32 and (not output_type or dtype_of(output_type) == "f")
    if integers.dtype.kind not in "iu" or not is_float32 or attribute(source, "block_size"):
        raise FoldError(f"its {what} is not quantized to integers, by a float32 scale per channel")
    name = optional_input(source, 2)
    zero = constants.get(name, "zero point") if name else np.zeros(scale.shape, integers.dtype)
    axis = attribute(source, "axis", 1)
    return integers, along_axis(scale, axis, integers), along_axis(zero, axis, integers)


def along_axis(values: Array, axis: int, x: Array) -> Array:
    """Shape a quantizer's scale or zero point so that it broadcasts over `x`."""
    shape = [1] * x.ndim
    if values.size > 1:
        shape[axis] = -1
    return values.reshape(shape)


def quantize(x: Array, scale: Array, zero: Array | None = None, *, axis: int) -> Array:
    """Evaluate a QuantizeLinear. PyTorch exports one between a float weight and its dequantizer."""
    zero = np.zeros((), np.uint8) if zero is None else zero
    if zero.dtype.name not in _INTEGERS or not x.dtype == scale.dtype == np.float32:
        raise FoldError("it is not quantized from float32 to 8 bits")
    if not np.isfinite(steps := np.rint(x / along_axis(scale, axis, x))).all():
        raise FoldError("it is not finite")
    limits = np.iinfo(zero.dtype)
    return (steps + along_axis(zero, axis, x)).clip(limits.min, limits.max).astype(zero.dtype)
