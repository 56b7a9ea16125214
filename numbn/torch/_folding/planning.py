"""From the folds that a watched run allows to a plan for the model's weights file.

A plan may meet other weights than the model has now. So the rules see stand-in norms, which shift
and have negative scales: what is exact for those is exact for any.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from ..._folding.algebra import FLATTEN_ORDERS, FoldError
from ..._folding.algebra.tensors import to_array
from ..._folding.checkpoints import VERSION, weights
from ..._folding.rules import Report
from .editing import Edit, Editor, Objections, same_arrays
from .remains import ARRAYS
from .sites import key

Pair: TypeAlias = dict[str, Any]
State: TypeAlias = dict[str, torch.Tensor]

_NOTE = "These pairs are exact on the paths that one example took through the model."


def make_plan(editor: Editor) -> dict[str, Any]:
    planner = _Planner(editor)
    while True:
        edit, report = editor.propose()
        if editor.rule_out(planner.beyond_pairs(edit, report)):
            continue
        pairs, loaded, objections = planner.pairs(edit, report)
        if not editor.rule_out(objections or editor.try_out(loaded)):
            unpaired = [{"norm": kept.norm, "note": kept.reason} for kept in report.kept]
            return _plan(pairs) | {"notes": [_NOTE], "unpaired": unpaired}


def _plan(pairs: list[Pair]) -> dict[str, Any]:
    return {"version": VERSION, "framework": "pytorch", "pairs": pairs}


class _Planner:
    def __init__(self, editor: Editor) -> None:
        self._editor, self._sites = editor, editor.sites
        self._stand_ins = _put_stand_ins(editor)
        self._position = {node: index for index, node in enumerate(editor.watch.graph.nodes)}
        self._states: dict[str, State] = defaultdict(dict)
        for name, tensor in editor.model.state_dict().items():
            self._states[name.rpartition(".")[0]][name] = tensor

        names = Counter(id(m) for _, m in editor.model.named_modules(remove_duplicate=False))
        for path in (*self._sites.layers, *self._sites.norms):
            module = self._sites.modules[path]
            if names[id(module)] > 1:
                editor.rule_out({path: "it has several names, which a weights file ties"})
            elif path in self._sites.layers and not (
                path and isinstance(module, _ConvNd | nn.Linear)
            ):
                editor.rule_out({path: "it is not one of PyTorch's layers inside the model"})

    def beyond_pairs(self, edit: Edit, report: Report) -> Objections:
        """Object to the folds that do not join one norm with one layer."""
        objections = dict.fromkeys(edit.contiguous, "a view may need the strides that it gives")
        norms = defaultdict(list)
        for entry in report.folded:
            if len(entry.into) == 1 and entry.into[0] in self._sites.layers:
                norms[entry.into[0]].append(entry.norm)
            else:
                into = ", ".join(map(repr, entry.into))
                objections[entry.norm] = (
                    f"it folds into {into}, and a pair is one norm and one layer"
                )
        for layer, rivals in norms.items():
            start = self._position[self._sites.layers[layer][0]]
            gaps = {norm: self._position[self._sites.norms[norm][0]] - start for norm in rivals}
            first, *others = sorted(rivals, key=lambda norm: (gaps[norm] < 0, abs(gaps[norm])))
            objections |= dict.fromkeys(others, f"its layer {layer!r} is paired with {first!r}")
        return objections

    def pairs(self, edit: Edit, report: Report) -> tuple[list[Pair], Edit, Objections]:
        """State the folds as pairs. Also return what those would do to the model as it is."""
        pairs, loaded, objections = [], Edit(removed=edit.removed), {}
        for entry in report.folded:
            (layer,), norm = entry.into, entry.norm
            state = self._states[layer] | self._states[norm]
            try:
                pair = self._pair(layer, norm, state | self._stand_ins[norm], edit)
                loaded.arrays[layer] = _folded(state, pair)
                pairs.append(pair)
            except FoldError as refusal:
                objections[norm] = str(refusal)
        return pairs, loaded, objections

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
        pair |= {"direction": "previous", "eps": float(self._sites.parts[norm].eps)}
        yield pair
        geometry = {name: np.asarray(value).tolist() for name, value in role.geometry.items()}
        yield (pair := pair | {"direction": "next"} | geometry)
        for order in FLATTEN_ORDERS if role.layout.kind == "affine" else ():
            yield pair | {"flatten": order}


def _folded(state: State, pair: Pair) -> dict[str, Any]:
    arrays, _ = weights({name: to_array(tensor) for name, tensor in state.items()}, _plan([pair]))
    return {name.rpartition(".")[2]: array for name, array in arrays.items()}


def _put_stand_ins(editor: Editor) -> dict[str, State]:
    """Give the rules other arrays for each norm, and return those."""
    generator, watch = torch.Generator().manual_seed(0), editor.watch
    stand_ins: dict[str, State] = defaultdict(dict)
    for path in editor.sites.norms:
        for name in ARRAYS:
            if node := watch.attributes.get(key(path, name)):
                old = watch.run.constants[node]
                new = torch.rand(old.shape, generator=generator, device="cpu").to(old.dtype) + 0.5
                new = -new if name == "weight" else new
                watch.run.constants[node] = stand_ins[path][key(path, name)] = new
    return stand_ins
