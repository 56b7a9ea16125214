"""Trace a model, and run the rules of `numbn.graph` over the trace."""

from typing import Any

import torch
from torch import fx, nn

from ..._folding.rules import Report, apply_rules, write_folded
from .modules import check_loaded
from .read import read
from .tracing import trace
from .write import Writer


def fold(model: nn.Module, *example_inputs: Any) -> tuple[fx.GraphModule, Report]:
    """Return a copy of `model` with every norm folded that can be folded exactly, and a report.

    Call `model.eval()` first. The copy is a `torch.fx.GraphModule` that takes arguments like
    `example_inputs`, with the same ranks. Neither the model nor the inputs are changed.

    A norm that cannot be folded stays, and the report gives the reason. A model that cannot be
    traced raises `numbn.fold.FoldError`.

    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    >>> folded, report = fold(model, torch.zeros(1, 3, 8, 8))
    >>> print(report)
    folded '1' into '0'
    1 folded, 0 kept
    """
    check_loaded(model)
    # Tensors made in inference mode do not record changes in place, which the guards look for.
    with torch.inference_mode(False), torch.no_grad():
        traced = trace(model, example_inputs)
        graph = read(traced)
        report = apply_rules(graph, partial=False, offer_partial=False)
        return write_folded(graph, traced, Writer), report
