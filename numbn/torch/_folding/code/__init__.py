"""Reading Python code without running it, into a graph that covers every path through it.

Whatever is fixed stands for itself: a module, a function, a setting such as `self.stride`. Whatever
depends on an argument is a node of a `torch.fx.Graph`. A branch on a fixed value is decided, and a
loop over one is unrolled. Of any other branch both sides are read, and a *choice* node joins the
values that differ. Nothing folds through a choice, or through a function that is not known.

- `values` builds the graph, and follows the modules that a node may turn out to be.
- `statements` and `expressions` read the syntax tree of one function.
- `objects` says what an attribute or a call gives.
"""

from .objects import HOOKS, Reader, getter_of, is_library
from .values import ARGUMENTS, Function, Starred, choice, unknown

__all__ = [
    "ARGUMENTS",
    "HOOKS",
    "Function",
    "Reader",
    "Starred",
    "choice",
    "getter_of",
    "is_library",
    "unknown",
]
