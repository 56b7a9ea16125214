"""The three ways to fold a model: itself, a traced copy of it, or its weights file."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx, nn

from ..._folding.rules import Report
from .editing import Editor
from .example import observe, run
from .modules import check_fits, check_loaded, copied
from .planning import make_plan
from .program import read_program
from .tracing import check_traceable, trace


def fold(model: nn.Module, *example_inputs: Any) -> tuple[fx.GraphModule, Report]:
    """Return a copy of `model` with every norm folded that can be folded exactly, and a report.

    Call `model.eval()` first. Neither the model nor the inputs are changed.

    The norms are those that `fold_in_place` folds. The copy is a `torch.fx.GraphModule` with the
    model's forward and output types, and none of its other methods.

    The copy takes the positional arguments that the example had, and the others stay at their
    defaults. At each call it checks that each tensor has the example's rank, and that an argument
    that was None, a bool or a string has the example's value. What the model reads from plain
    Python, such as `self.training`, is fixed.

    `numbn.fold.FoldError` is raised if the model's own forward cannot be traced, or if the trace
    and the model differ on the example or on other values, or if the model counts its calls or
    draws Python's random numbers. `fold_in_place` takes such models.

    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    >>> folded, report = fold(model, torch.zeros(1, 3, 8, 8))
    >>> print(report)
    folded '1' into '0'
    1 folded, 0 kept
    """
    with _examining(model):
        check_traceable(model)
        folded = copied(model)
        report = fold_in_place(folded, *example_inputs)
        return trace(folded, example_inputs), report


def fold_in_place(model: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Fold the norms of `model` itself, and return a report on each.

    Call `model.eval()` first. A norm folds only if the model's source code shows that to be exact
    in every method and for every argument. The example, `model(*args, **kwargs)`, gives the rank
    and the type of the tensor at each layer, and other inputs must have those. It runs on copies of
    the model and of the arguments, so hooks see it.

    The model keeps its class, methods and output types, and its layers get new parameters. A folded
    norm becomes whatever else it did, such as its activation, or `nn.Identity`. It keeps neutral
    arrays under their old names, so that saved weights are right in the stock model too, or are
    refused by it. The model can be copied, pickled, scripted, compiled and exported.

    The report has each norm under `folded` or, with the reason, under `kept`. If the model fails on
    the example, `numbn.fold.FoldError` is raised and the model is as it was.

    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    >>> print(fold_in_place(model, torch.zeros(1, 3, 8, 8)))
    folded '1' into '0'
    1 folded, 0 kept
    >>> model[1]
    Identity()
    """
    with _examining(model):
        edit, report = _editor(model, args, kwargs).propose()
        if edit.removed:
            edit.apply(trial := copied(model))
            run(trial, args, kwargs, "without its norms")
        edit.apply(model)
    return report


def plan(model: nn.Module, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Return a plan for the model's weights file, from the call `model(*args, **kwargs)`.

    Give it to `numbn.fold.file`, or as JSON to `numbn fold --plan`, and load the result with
    `load_folded`. Call `model.eval()` first. The model is not changed, and need not be trained: the
    plan holds whatever the weights are.

    Its "pairs" are the folds of `fold_in_place` that join one norm with one layer, each with its
    eps, kind, groups and direction. The other norms are under "unpaired", with the reason.

    >>> model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8, eps=0.001)).eval()
    >>> plan(model, torch.zeros(1, 3))["pairs"]
    [{'layer': '0', 'norm': '1', 'kind': 'affine', 'groups': 1, 'direction': 'previous', \
'eps': 0.001}]
    """
    with _examining(model):
        return make_plan(_editor(model, args, kwargs))


def _editor(model: nn.Module, args: Any, kwargs: Any) -> Editor:
    check_fits(model, *args, **kwargs)
    program = read_program(model)
    return Editor(program, observe(model, program, args, kwargs))


@contextmanager
def _examining(model: nn.Module) -> Iterator[None]:
    check_loaded(model)
    # Parameters that are made in inference mode could not be trained or changed later.
    with torch.inference_mode(False), torch.no_grad():
        yield
