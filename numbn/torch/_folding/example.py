"""What a run on the example shows, and the code cannot: the ranks and types at each module."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from ..._folding.algebra import FoldError
from .modules import copied, same_random_numbers
from .program import Program
from .remains import GAP


class Seen(NamedTuple):
    """One call of a layer or of a norm."""

    rank: int
    channels: int | None = None  # of a norm's input
    input_type: torch.dtype | None = None
    output_type: torch.dtype | None = None
    copies: bool = False  # whether a norm makes a contiguous tensor of one that is not


def observe(model: nn.Module, program: Program, args: Any, kwargs: Any) -> dict[str, set[Seen]]:
    """Run a copy of `model`, and return what the layers and norms of `program` meet."""
    model, seen = copied(model), dict[str, set[Seen]]()

    def record(path: str, module: nn.Module, args: Any, kwargs: Any, y: Any) -> None:
        x = [*args, *kwargs.values()][0]
        if path in program.norms:
            x = _normalized(module, program.parts[path].rest, args, kwargs, x)
        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor) and not x.is_nested:
            channels = x.shape[1] if path in program.norms and x.dim() > 1 else None
            copies = x.layout == torch.strided and y.is_contiguous() and not x.is_contiguous()
            seen.setdefault(path, set()).add(Seen(x.dim(), channels, x.dtype, y.dtype, copies))

    for path in _changeable(program):
        model.get_submodule(path).register_forward_hook(partial(record, path), with_kwargs=True)
    run(model, args, kwargs, "on the example inputs")
    return seen


def run(model: nn.Module, args: Any, kwargs: Any, when: str) -> None:
    """Call `model` on copies of the arguments, and leave the random number generators alone."""
    args, kwargs = copied((args, kwargs))
    with same_random_numbers(model), torch.compiler.set_stance("force_eager"):
        try:
            model(*args, **kwargs)
        except Exception as error:  # it comes from the user's code
            raise FoldError(f"the model fails {when}: {error}") from error


def _changeable(program: Program) -> Iterable[str]:
    return (path for path in program.layers | program.norms if path not in program.obstacles)


def _normalized(norm: nn.Module, rest: fx.Graph, args: Any, kwargs: Any, first: Any) -> Any:
    """Return what a norm normalizes, which need not be its first argument as it comes."""
    (source,) = next(node for node in rest.nodes if node.name == GAP).all_input_nodes
    inputs = list(rest.find_nodes(op="placeholder"))
    if source is inputs[0]:
        return first
    runner = fx.Interpreter(norm, graph=rest, garbage_collect_values=False)
    named = [kwargs.get(node.target, *node.args) for node in inputs[len(args) :]]
    runner.run(*copied((*args, *named)))
    return runner.env[source]
