"""The ONNX adapter.

model       A model whose large tensors lie apart, so that it is cheap to copy and edit.
scope       One graph of it, be that the main one, a subgraph or a function, in the neutral view.
read        The roles of a scope's nodes; `constants`, `shapes` and `resampling` help.
write       The scope, as the rules have left it.
folding     Those steps, for every scope.
"""

from .folding import fold
from .recalibration import recalibrate
from .training import to_training

__all__ = ["files", "fold", "recalibrate", "runtime", "samples", "to_training"]
