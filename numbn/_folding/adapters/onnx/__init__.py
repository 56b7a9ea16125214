"""The ONNX adapter.

model       A model whose large tensors lie apart, so that it is cheap to copy and edit.
scope       One graph of it, be that the main one, a subgraph or a function, in the neutral view.
functions   The nodes that a call stands for.
constants   A scope's constants, through `operators`, and its `shapes`.
read        The roles of its nodes, with `resampling` for pools, resizes and pads, and
            `quantized` for weights behind a DequantizeLinear.
write       The scope, as the rules have left it.
folding     Those steps, for every scope.

`training` and `recalibration` work on a model's norms, and `verification` compares two models.
"""

from .folding import fold
from .recalibration import recalibrate
from .training import to_training

__all__ = ["files", "fold", "recalibrate", "samples", "to_training", "verification"]
