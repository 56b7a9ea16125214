"""Fold the batch norms of ONNX and TensorFlow graphs, or turn them back to training.

`numbn fold` applies the same rules to whole Keras models, and `numbn.torch` to live ones.

Patterns
--------
*Norm* stands for any scale-and-shift, and `…` for any number of transparent nodes.

| Before | After | When |
|---|---|---|
| norm → norm | norm | Both run along the same axis |
| layer → … → norm | layer → … | The norm runs along the layer's channels |
| layers → concat → norm | layers → concat | Every branch can take it; any axis, any nesting |
| layers → sum → norm | layers → sum | Every term can take the scale; one takes the shift |
| norm → … → matrix product | … → matrix product | It runs along the inputs, also if flattened |
| norm → … → conv | … → conv | The conv has no padding, or the norm no shift |
| norm → … → deconv | … → deconv | Stride 1 and padding ≥ dilation·(k − 1), or no shift |
| norm → … → any layer | Add → … → layer | `partial`; no scale is zero |
| norm → ReLU → layer | Add → ReLU → layer | `partial`; every scale is positive |
| norm → ReLU6 → layer | Add → ReLU → Min → layer | The same; also for any clip from 0 |

A norm passes a pool, resize, pad or slice that leaves the channels alone. It passes a maximum only
if every scale is positive. Where zeros are filled in or averaged, or an axis is summed, it passes
only if it has no shift. Other operators and metadata come through untouched, and constants that a
fold leaves unused are removed. A value that a fold changes goes, or gets the suffix `_folded`.

Why a norm stays
----------------
- A value on the way is seen by something else: a second consumer, a graph output, a subgraph or a
  control edge. Reading only its shape does not count.
- A parameter is not constant, or an input can override it. A shared weight is no obstacle: it is
  copied.
- It is in training mode.
- Its constant does not lie along the layer's channels alone, or the shapes that would show that are
  unknown.
- It, the next layer or a node on the way changes the type of its input.
- The result does not fit the weight's type, or the norm's mean would cost the next layer too many
  digits. `numbn.fold` states the limits.
- The weights are quantized, other than as described under ONNX.
- Its layer is across a subgraph's border.

A corrupt or cyclic graph is refused. Time is linear in the number of nodes, and no depth of graph
meets a recursion limit. Files are written as `numbn.fold.file` writes them.

ONNX
----
Opsets 7 and newer are read.

- **Layers:** Conv, ConvTranspose, Gemm, MatMul.
- **Norms:** BatchNormalization, unless `spatial=0` gives each position its own statistics; Mul,
  Div, Add or Sub with a constant.
- **Clamps:** Relu, Clip. **Concats and sums:** Concat; Add, Sub, Sum, Mean.
- **Pools, resizes and pads:** AveragePool, MaxPool and their Global forms; ReduceMean, ReduceMax,
  ReduceSum; Resize, Upsample, Pad, Slice.
- **Transparent:** Identity, Dropout, Flatten, Reshape, Squeeze, Unsqueeze, Transpose.

A constant may be stored (dense or sparse), or computed from constants and from the types and fixed
sizes of other values, as an unoptimized export's zero biases and weight norms are. That may make
2²⁸ numbers, and four more for each that it reads from the file; past that, a norm stays. From IR
version 4 on, an input can override the initializer of its name. Recorded shapes can be stale, so
they are used only after non-standard operators.

A layer whose weight comes from a DequantizeLinear takes the norm that follows it, from opset 13 on.
The weight must have 8 bits and a float32 scale, for the whole tensor or for each output channel.
Its integers stay, or are stored if a QuantizeLinear made them, and the scale takes γ/σ. Where γ is
negative the integers are negated, and the norm stays if they would overflow. The bias is written
in float32. If the input is quantized too, runtimes turn the bias into int32, in steps of the
input's scale times the weight's. The norm stays if a tiny γ would make that overflow.

Norms fold inside the bodies of If, Loop and Scan, with constants from outside too. What folds in a
function for every caller folds there, once. Otherwise each call is tried by itself: one that a fold
changes is inlined, and a function that loses its last caller is removed. A model's calls may stand
for 2²⁰ nodes, and nest 64 deep.

External data must lie in the model's folder, and not behind a link. A model that has some, or that
grows past protobuf's 2 GiB, is written with its weights in `OUTPUT.data`. `numbn fold` holds a
model about twice over. A weight with a norm on each side is briefly held three times, and that of a
Gemm whose `alpha` is not 1 seven times.

`--verify` runs both files on onnxruntime, on the CPU with its optimizations off, with seeded normal
inputs. A dynamic first axis gets length 2, any other 64, and integer inputs are 0 or 1. If an input
reaches a norm with no layer between, a second run gives it that norm's mean and variance. A model
that cannot run on these is refused, and only the branches that they take are compared. Each output
may differ by a share of its largest magnitude, by the coarsest type among weights and outputs: 1e-9
for float64, 1e-4 for float32, 2e-2 for float16 and 1e-1 for bfloat16. Quantized activations
bypass their QuantizeLinear and DequantizeLinear in both runs, as these would turn a change in the
last digit into a whole step.

GraphDef
--------
Both NHWC and NCHW are read. TensorFlow is not needed.

- **Layers:** Conv2D, Conv3D, DepthwiseConv2dNative, Conv2DBackpropInput, MatMul, BatchMatMul(V2).
- **Norms:** FusedBatchNorm(V2, V3), which is in training mode unless it says otherwise;
  BatchNormWithGlobalNormalization, BiasAdd; Mul, (Real)Div, Add(V2) or Sub with a constant.
- **Clamps:** Relu, Relu6. **Concats and sums:** Concat(V2); Add(V2), Sub, AddN.
- **Pools, resizes and pads:** AvgPool(3D), MaxPool(3D); Mean, Max, Sum; ResizeBilinear,
  ResizeNearestNeighbor, Pad(V2), MirrorPad.
- **Transparent:** Identity, StopGradient, Reshape, Squeeze, ExpandDims, Transpose, BatchToSpaceND.

A norm inside a function stays. A value named in `outputs` is not taken for a constant, since it may
be fed. NextIteration loops are not cycles. A conv that may have groups gets its bias from an Add,
as TensorFlow would fuse a BiasAdd into a kernel that has none.

Keras files
-----------
`numbn fold` takes a whole Sequential or functional model, as `model.save` of Keras 2 or 3 writes
it. It needs no Keras, and runs nothing that is in the file. The output is for inference: it is not
compiled, and has no optimizer state. Layers gain a bias where they need one. Inputs and outputs
keep their names. An inner layer whose output changes gets the suffix `_folded`, and so does a
nested model whose input or output does. `--outputs` names layers that must keep both, such as
`base/conv1` in a nested model. There is no `--partial`, as Keras has no layer for the shift that
it leaves.

- **Layers:** Dense; Conv1D to 3D, with groups, and their transposes; depthwise and separable convs.
- **Norms:** BatchNormalization, also with `scale=False`, `center=False` or `renorm`.
- **Concats and sums:** Concatenate; Add, Subtract, Average, `a + b`, `a - b`.
- **Pools, resizes and pads:** average and max pooling, also global; nearest and bilinear UpSampling
  and Resizing; Cropping, ZeroPadding.
- **Transparent:** Flatten, Reshape, Permute, Identity, a linear Activation, dropout and noise.
- **TimeDistributed** around any one of these counts as that layer.

Both data formats work. Norms fold inside nested models, and across the border of one that has one
call, one input and one output. An `.h5` file does not record where a class comes from, so there a
class of your own must not have the name of one of these. A norm also stays if:

- Its layer has an `activation=`. Such a layer can still take the norm before it.
- It or its layer is called twice, or belongs to two models.
- It or a model around it is called with `training=True`, or it is called with a mask.
- In Keras 3, any other call has `training=True`, which Keras passes on to the layers that run
  later. A custom layer that holds other layers counts as such a call, since its code may make one.
  The norm still folds if it feeds every such call, or if its model is called with `training=False`.
  An `.h5` file does not show what a custom layer holds, and no file shows what a Lambda calls. If
  those pass `training=True`, later norms fold by their stored statistics, which Keras 3 ignores.
- Its layer is quantized, has LoRA weights, or has a setting that numbn does not know.
- It has several axes. Keras 2 counts an axis from the front, so in its `.h5` files the rank must be
  known too. Where nothing shows it, a convolution is taken to have one batch axis.
- It is inside another layer, or in a model within a TimeDistributed.
- It is in a nested model of an `.h5` file whose weights are not named after their layers.

A folded norm leaves a linear Activation, which computes nothing, if it was an output. Keras finds
weights by the order of the layers, which can change when one is taken out, so numbn lays them out
for the new order. Where it cannot be sure of that, all norms of that model leave an Activation: if
two models share a layer, after `add_loss`, and in a nested model of an `.h5` file whose weights
would have to be reordered.

Memory peaks at about twice the file's size plus 10 MB, and an archive's weights are unpacked into a
temporary file. A file that is damaged, whose config does not fit its weights, or that is past one
of these limits is refused:

| What | At most |
|---|---|
| Data that an archive or its HDF5 declares | 1 GiB, or 100 times the file's size if that is more |
| The config | 128 MiB, nested 200 levels deep, which is about 65 models in one another |
| A layer's name | 1,000 characters |
| HDF5 | Groups 200 deep. No links to groups or to other files, and no data in other files |
"""

from .._common import formerly_in as _formerly_in
from .._folding.adapters import fold, recalibrate, to_training
from .._folding.rules import Folded as Folded  # a pickled report looks for its entries here
from .._folding.rules import Kept as Kept
from .._folding.rules import Report

__all__ = ["Report", "fold", "recalibrate", "to_training"]

# Pickles of the first release name this module.
_formerly_in("numbn.graph._report", Report, Folded, Kept)
