"""Fold batch norms into the weights of the layers beside them: exactly, or not at all.

A refusal raises `FoldError`, and a file that cannot be opened or written an `OSError`. The commands
exit with 0 when done, 1 for a refusal and 2 for wrong usage.

Rounding
--------
Results are computed in float64 and rounded once to the weight's type: float16, bfloat16, float32 or
float64. Float32 subnormals are flushed to zero, since they slow inference down. Your arrays are
never changed. Integer and quantized weights, var + eps ≤ 0, and results that are not finite in the
stored type are refused. So is underflow, where it would show in the output:

- In float16, if it costs a channel more than rounding costs the layer's strongest channel. The
  norm's mean and variance tell how large each channel's inputs are. So a channel that a tiny γ has
  switched off may vanish, but not one whose weights are tiny because its inputs are huge. For a
  `ScaleShift(scale, shift)`, which has no statistics, all inputs are taken to be equally large.
- In `scale_into_next`, if the weight would lose its share of the shift.

A layer that takes the norm *before* it must subtract the norm's mean itself, after multiplying.
Its rounding errors then grow by about |mean| / deviation, averaged over its inputs by their
weights. A fold may cost the layer's type a third of its digits, so it is refused past a growth of
6.3 in bfloat16, 12.7 in float16, 256 in float32 and 200,000 in float64. It is also refused if the
type cannot hold an input six deviations from the mean. A `ScaleShift(scale, shift)` is taken to
standardize its input.

The plan
--------
A plan is a JSON object with `"version": 1` and a list of `pairs`. Its top may also hold
`framework`, an `eps` and `missing` for all pairs, and `"whole": true` for a Keras file that is no
shard. `notes`, `unsure`, `unpaired` and a pair's `note` are ignored, as is any `null`. An unknown
field is refused. Surrounding spaces, and case outside names, do not matter. A pair has:

- `layer`, `norm`: names or patterns. Required.
- `eps`: required here or at the top.
- `direction`: "previous" (the default), into the layer before the norm; "next", into the layer
  after it; or "scale", the scale alone into the layer after it, while the norm stays to shift.
- `kind`: "conv", "deconv", "depthwise" or "affine". It is required for a convolution after the
  norm, and where something suggests a deconv: a name like `deconv`, a shape that fits nothing else,
  or equal widths with an even kernel or a name like `up`. Otherwise it comes from Keras's or
  nnabla's path, or is affine for a matrix and conv for the rest.
- `groups`: 1 by default. State them for every grouped layer, except a conv that the norm follows.
- `axes`: a `Layout`'s, such as "o...i", in place of the framework's.
- `padding`: required for "next" into a convolution. It is as in `into_next`, but not negative.
- `stride`, `dilation`: a number, or one per axis. "next" into a deconv requires `stride`.
- `flatten`: "channels_first" or "channels_last", if a flatten lies before the next layer.
- `activation`: "relu", if "scale" passes through one. "relu6" is refused, as its cap would change.
- `missing`: for a Keras norm with three arrays, "gamma" if it has `scale=False` and "beta" if
  `center=False`. The file does not tell.

With "previous", the fields from `padding` to `activation` are refused: they betray a forgotten
direction.

Names
-----
A layer or norm is named by the path of its arrays, or by a shorter name that is unique.

| Framework | Layer's arrays | Norm's arrays | Full name | Shorter |
|---|---|---|---|---|
| pytorch | weight, bias | weight, bias, running_mean, running_var | `state_dict/module.fc` | `fc` |
| chainer | W, b | gamma, beta, avg_mean, avg_var | `block/conv1` | |
| nnabla | W, b | gamma, beta, mean, var | `conv1/conv` | `conv1` |
| keras | vars/0, vars/1 | vars/0 to vars/3 | `layers/conv2d` | `conv2d`, or its own name |
| flax | kernel, bias | scale, bias, mean, var | `Conv_0`, without its collection | |

A norm is recognized by its mean and variance. In Keras it is three or four vectors of one length,
or two or more under a name like `bn`. The `state_dict()` of numbn's own layer is a norm beside any
framework's weights. A layer or norm with further arrays, such as a gain or a quantization scale, is
refused. For a layer that is any array under its path, such as LoRA factors, except those of a norm
in the plan. A layer inside Flax's WeightNorm or SpectralNorm is refused too. So are weights with an
`ema` copy of the parameters that has no statistics of its own. A Keras separable conv takes only
the norm that follows it. An nnabla norm's shape tells whether channels are last.

Each `*` in the layer's name matches as much as it can, and the same `*` in the norm's name stands
for that text. Layers with no such norm are passed over. A pair that matches nothing, or a module in
two pairs, is refused.

Limits
------
| What | At most |
|---|---|
| Data that a file declares | 32 GiB, and above 1 GiB no more than 100 times the file's size |
| Entries in a model | 1,000,000, with 2²⁸ characters of paths if nested |
| Depth of nested mappings, or of HDF5's groups | 64 |
| A plan; an index | 64 MiB; 256 MiB |
| `*` in a name | 4 |

Declared sizes are checked before the data is allocated, and `suggest` reads only names and shapes.
The exception to both is PyTorch's format from before 1.6, which has no index and is loaded whole.
Folding safetensors takes the memory of the file, or of the largest shard; the direction "scale"
copies its weight.
"""

from .._common import formerly_in as _formerly_in
from .._folding.algebra import (
    FoldError,
    Layout,
    ScaleShift,
    into_next,
    into_previous,
    scale_into_next,
)
from .._folding.algebra import ShiftError as ShiftError  # pickles look for it here
from .._folding.checkpoints import FoldedPair as FoldedPair  # and for this
from .._folding.checkpoints import Report, file, suggest, weights

__all__ = [
    "FoldError",
    "Layout",
    "Report",
    "ScaleShift",
    "file",
    "into_next",
    "into_previous",
    "scale_into_next",
    "suggest",
    "weights",
]

# Pickles of the first release name these modules.
_formerly_in("numbn.fold._errors", FoldError, ShiftError)
_formerly_in("numbn.fold._layout", Layout)
_formerly_in("numbn.fold._report", Report, FoldedPair)
_formerly_in("numbn.fold._scale_shift", ScaleShift)
