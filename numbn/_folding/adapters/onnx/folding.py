"""Folding every graph of a model: its functions, its subgraphs and the main one."""

from collections import Counter
from typing import Any

import onnx

from ...rules import Constants, Report, apply_rules, write_folded
from . import protos
from .constants import constants_of, no_constants
from .functions import Functions, key_of
from .model import Model
from .read import classify
from .scope import Scope, bodies
from .write import Writer


def fold(
    source: onnx.ModelProto | Model,
    outputs: list[str],
    partial: bool,
    freeze_initializers: bool = False,
) -> tuple[Any, Report]:
    model = Model.of(source)
    main = model.proto.graph
    if freeze_initializers and not protos.lists_initializers_as_inputs(model.proto):
        protos.drop(main.input, set(map(protos.entry_name, protos.initializers(main))).__contains__)
    functions = Functions(model.proto)
    budget = no_constants()

    # A fold that holds for every caller is made once, inside the function. The others are tried
    # at each call, with the function's nodes in the call's place.
    alone = {
        key_of(function): _fold(Scope(model, function), budget, partial=False)[0]
        for function in model.proto.functions
    }
    scope = Scope(model, main, functions=functions)
    for name in outputs:
        scope.graph.keep_output(name)
    reports = [_fold(scope, budget, partial)[0]]
    functions.drop_unused()
    reports += [
        Report(r.folded, () if k in functions.expanded else r.kept) for k, r in alone.items()
    ]
    return model.like(source), _joined(reports)


def _fold(scope: Scope, outer: Constants, partial: bool) -> tuple[Report, bool]:
    """Fold `scope` and its subgraphs in place. Also return whether that has changed anything."""
    graph = scope.graph
    inner = _read_and_fold_subgraphs(scope, outer, partial)
    report = apply_rules(graph, partial=partial)
    changed = bool(scope.edited) or any(node.rewritten or node.removed for node in graph.nodes)
    if changed or scope.is_main:
        write_folded(graph, scope, Writer)
    graph.forget_weights()
    return _joined([report, *inner]), changed


def _read_and_fold_subgraphs(scope: Scope, outer: Constants, partial: bool) -> list[Report]:
    """Do the steps that need the scope's constants, so that those are freed before it folds."""
    constants = constants_of(scope, outer)
    classify(scope, constants)

    reports = []
    for node in scope.graph.nodes:
        for body in bodies(node):
            captured = Counter(protos.captures([body]))
            report, changed = _fold(
                Scope(scope.model, body, scope, scope.functions), constants, partial
            )
            reports.append(report)
            if changed:
                scope.edited.add(node)
                captured -= Counter(protos.captures([body]))
                scope.graph.release(name for name in captured.elements() if name in constants)
    return reports


def _joined(reports: list[Report]) -> Report:
    folded = tuple(entry for report in reports for entry in report.folded)
    return Report(folded, tuple(entry for report in reports for entry in report.kept))
