"""Get a graph from a model, by tracing or by watching it, and run the rules over that."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx, nn

from ..._folding.rules import Report, apply_rules, write_folded
from .editing import Editor
from .modules import check_loaded
from .planning import make_plan
from .read import read
from .tracing import trace
from .write import Writer


def fold(model: nn.Module, *example_inputs: Any) -> tuple[fx.GraphModule, Report]:
    """Return a copy of `model` with every norm folded that can be folded exactly, and a report.

    Call `model.eval()` first. Neither the model nor the inputs are changed.

    The copy is a `torch.fx.GraphModule` with the model's forward and output types, and none of its
    other methods. Layers keep their names, type, device and memory order. A layer that is called
    twice or has a tied weight is copied for each fold, as `folded_NAME` if its name is in use. An
    output may have other strides than the model's.

    The copy takes the positional arguments that the example had, and the others stay at their
    defaults. An example that is None, a bool or a string is fixed, and checked at each call. What
    the model reads from plain Python, such as `self.training`, is fixed too.

    A norm that cannot be folded stays, and the report gives the reason. `numbn.fold.FoldError` is
    raised if the model's own forward cannot be traced, or if the trace and the model differ on the
    example or in a second call. `fold_in_place` takes such models.

    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    >>> folded, report = fold(model, torch.zeros(1, 3, 8, 8))
    >>> print(report)
    folded '1' into '0'
    1 folded, 0 kept
    """
    with _examining(model):
        traced = trace(model, example_inputs)
        graph = read(traced)
        report = apply_rules(graph, partial=False, offer_partial=False)
        return write_folded(graph, traced, Writer), report


def fold_in_place(model: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Fold the norms of `model` itself, as far as the call `model(*args, **kwargs)` shows them.

    Call `model.eval()` first. The model keeps its class, methods and output types. A folded norm
    becomes what else it did, such as its activation, or `nn.Identity`. Its layers get new
    parameters. The example runs on copies of the model and of the arguments, so hooks see it.

    The result is exact on the paths that the example took. A norm that the example did not reach
    stays, but a branch that it did not take must not use a changed layer without its norm. What
    another thread or a C++ extension reads from a tensor is not seen.

    Returns a report, with each norm under `folded` or, with the reason, under `kept`. If the model
    fails on the example, or runs differently without its norms, `numbn.fold.FoldError` is raised
    and the model is as it was.

    The folded model can be copied, pickled, scripted, compiled and exported.

    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    >>> print(fold_in_place(model, torch.zeros(1, 3, 8, 8)))
    exact on the paths that the example took
    folded '1' into '0'
    1 folded, 0 kept
    >>> model[1]
    Identity()
    """
    with _examining(model):
        editor = Editor(model, args, kwargs)
        edit, report = editor.propose()
        while editor.rule_out(editor.try_out(edit)):
            edit, report = editor.propose()
        edit.apply(model)
    return report


def plan(model: nn.Module, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Return a plan for the model's weights file, from the call `model(*args, **kwargs)`.

    Give it to `numbn.fold.file`, or as JSON to `numbn fold --plan`, and load the result with
    `load_folded`. Call `model.eval()` first. The model is not changed, and need not be trained: the
    plan holds whatever the weights are, on the paths that the example took.

    Its "pairs" are the folds of `fold_in_place` that join one norm with one layer, each with its
    eps, kind, groups and direction. The other norms are under "unpaired", with the reason.

    >>> model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8, eps=0.001)).eval()
    >>> plan(model, torch.zeros(1, 3))["pairs"]
    [{'layer': '0', 'norm': '1', 'kind': 'affine', 'groups': 1, 'direction': 'previous', \
'eps': 0.001}]
    """
    with _examining(model):
        return make_plan(Editor(model, args, kwargs))


@contextmanager
def _examining(model: nn.Module) -> Iterator[None]:
    check_loaded(model)
    # Tensors made in inference mode do not record changes in place, which the guards look for.
    with torch.inference_mode(False), torch.no_grad():
        yield
