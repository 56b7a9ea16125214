"""From the folds that a model's code allows to a plan for the model's weights file.

A plan may meet other weights than the model has now. So the rules see random norms, which shift and
have negative scales: what is exact for those is exact for any.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import nn

from ..._folding.algebra import FLATTEN_ORDERS, FoldError
from ..._folding.algebra.tensors import to_array
from ..._folding.checkpoints import VERSION, weights
from ..._folding.rules import Report
from .. import _private
from .editing import Edit, Editor, Objections, same_arrays
from .modules import ARRAYS, pruned
from .program import Program

Pair: TypeAlias = dict[str, Any]
State: TypeAlias = dict[str, torch.Tensor]

_NOTE = "These pairs follow from the model's code, for inputs of the example's ranks."


def make_plan(editor: Editor) -> dict[str, Any]:
    planner = _Planner(editor)
    while True:
        edit, report = editor.propose()
        if editor.rule_out(planner.beyond_pairs(edit, report)):
            continue
        pairs, objections = planner.pairs(edit, report)
        if not editor.rule_out(objections):
            unpaired = [{"norm": kept.norm, "note": kept.reason} for kept in report.kept]
            return _plan(pairs) | {"notes": [_NOTE], "unpaired": unpaired}


def _plan(pairs: list[Pair]) -> dict[str, Any]:
    return {"version": VERSION, "framework": "pytorch", "pairs": pairs}


class _Planner:
    def __init__(self, editor: Editor) -> None:
        self._editor, self._program = editor, editor.program
        _randomize_norms(editor.program)
        self._position = {node: index for index, node in enumerate(editor.program.graph.nodes)}
        self._states: dict[str, State] = defaultdict(dict)
        for name, tensor in editor.program.model.state_dict().items():
            self._states[name.rpartition(".")[0]][name] = tensor

        names = Counter(
            id(m) for _, m in editor.program.model.named_modules(remove_duplicate=False)
        )
        for path in (*self._program.layers, *self._program.norms):
            module = self._program.modules[path]
            if names[id(module)] > 1:
                editor.rule_out({path: "it has several names, which a weights file ties"})
            elif pruned(module):
                editor.rule_out({path: "it is pruned, so call torch.nn.utils.prune.remove first"})
            elif path in self._program.layers and not (
                path and isinstance(module, _private.ConvNd | nn.Linear)
            ):
                editor.rule_out({path: "it is not one of PyTorch's layers inside the model"})

    def beyond_pairs(self, edit: Edit, report: Report) -> Objections:
        """Object to the folds that do not join one norm with one layer."""
        objections = dict.fromkeys(edit.contiguous, "a view may need the strides that it gives")
        norms = defaultdict(list)
        for entry in report.folded:
            if len(entry.into) == 1 and entry.into[0] in self._program.layers:
                norms[entry.into[0]].append(entry.norm)
            else:
                into = ", ".join(map(repr, entry.into))
                objections[entry.norm] = (
                    f"it folds into {into}, and a pair is one norm and one layer"
                )
        for layer, rivals in norms.items():
            start = self._position[self._program.layers[layer][0]]
            gaps = {norm: self._position[self._program.norms[norm][0]] - start for norm in rivals}
            first, *others = sorted(rivals, key=lambda norm: (gaps[norm] < 0, abs(gaps[norm])))
            objections |= dict.fromkeys(others, f"its layer {layer!r} is paired with {first!r}")
        return objections

    def pairs(self, edit: Edit, report: Report) -> tuple[list[Pair], Objections]:
        """State the folds as pairs, and object to those that no pair can state."""
        pairs, objections = [], {}
        for entry in report.folded:
            (layer,), norm = entry.into, entry.norm
            try:
                pairs.append(
                    self._pair(layer, norm, self._states[layer] | self._states[norm], edit)
                )
            except FoldError as refusal:
                objections[norm] = str(refusal)
        return pairs, objections

    def _pair(self, layer: str, norm: str, state: State, edit: Edit) -> Pair:
        """Find the pair that gives the layer the very arrays that the rules gave it."""
        reason = "its channels reach the layer in an order that a pair cannot state"
        for pair in self._candidates(layer, norm):
            if "flatten" in pair and not edit.arrays[layer]["weight"].any(axis=0).all():
                raise FoldError(
                    f"the zeros in {layer!r} hide the order of its inputs: load its weights"
                )
            try:
                if same_arrays(_folded(state, pair), edit.arrays[layer]):
                    return pair
            except FoldError as refusal:
                reason = f"a pair cannot state its fold into {layer!r} ({refusal})"
        raise FoldError(reason)

    def _candidates(self, layer: str, norm: str) -> Iterator[Pair]:
        role = self._editor.layers[layer]
        pair = {
            "layer": layer,
            "norm": norm,
            "kind": role.layout.kind,
            "groups": role.layout.groups,
        }
        pair |= {"direction": "previous", "eps": float(self._program.parts[norm].eps)}
        yield pair
        geometry = {name: np.asarray(value).tolist() for name, value in role.geometry.items()}
        yield (pair := pair | {"direction": "next"} | geometry)
        for order in FLATTEN_ORDERS if role.layout.kind == "affine" else ():
            yield pair | {"flatten": order}


def _folded(state: State, pair: Pair) -> dict[str, Any]:
    arrays, _ = weights({name: to_array(tensor) for name, tensor in state.items()}, _plan([pair]))
    return {name.rpartition(".")[2]: array for name, array in arrays.items()}


def _randomize_norms(program: Program) -> None:
    """Give new tensors to the norms of `program`, whose modules are copies."""
    generator = torch.Generator().manual_seed(0)
    for path in (path for path in program.norms if path not in program.obstacles):
        for name in ARRAYS:
            if (old := getattr(program.modules[path], name, None)) is not None:
                new = torch.rand(old.shape, generator=generator, device="cpu").to(old.dtype) + 0.5
                new = -new if name == "weight" else new
                is_parameter = isinstance(old, nn.Parameter)
                setattr(program.modules[path], name, nn.Parameter(new) if is_parameter else new)
