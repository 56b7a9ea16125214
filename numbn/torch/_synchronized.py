"""The passes of a norm whose batch is spread over processes, as in `_passes`.

Each takes one collective, and a second order through a curved activation two. As for any other
layer, the gradients of gamma and beta are this process's share, and adding or averaging them is
left to DistributedDataParallel.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._engine.maths import Fusion, Operation, fused, fusion, operations, synchronized
from .._engine.maths.sums import MomentSums, average
from . import _passes
from ._calls import SAVED, Call, OptionalTensors
from ._passes import COTANGENTS, STATS, run


def forward(call: Call, *tensors: Tensor | None) -> OptionalTensors:
    named = _passes.forward_arguments(call, *tensors)
    own = run(fused(operations.MOMENTS, Fusion(has_mask=call.has_mask)), named)
    rows = torch.stack([own[name] for name in operations.MOMENTS.results])
    everyone = rows.new_empty((dist.get_world_size(call.group), *rows.shape))
    dist.all_gather(list(everyone), rows, call.group)

    # `MomentSums.merge`, over all the processes at once.
    shards = MomentSums.of(*everyone.transpose(0, 1))
    count = shards.m.sum(0)
    start = shards.pivot.gather(0, shards.m.argmax(0, keepdim=True))[0]
    pivot = start + average(shards.about(start).sum_e.sum(0), count)
    moved = shards.about(pivot)
    sums = MomentSums(count, pivot, moved.sum_e.sum(0), moved.sum_ee.sum(0))

    whole = fusion.keeping_z(fused(operations.FORWARD, call.fusion))
    found = run(synchronized.second_half(whole), named | sums._asdict())
    return found["y"], torch.stack([found[name] for name in STATS])


def _named(call: Call, names: tuple[str, ...], tensors: OptionalTensors) -> dict[str, Any]:
    named: dict[str, Any] = _passes.named(call, names, tensors)
    return named | dict(zip(STATS, named["stats"], strict=True))


def _added_up(call: Call, own: dict[str, Tensor]) -> dict[str, Tensor]:
    rows = {name: row for name, row in own.items() if name != "mask"}
    totals = torch.stack(list(rows.values()))
    dist.all_reduce(totals, group=call.group)
    return dict(zip(rows, totals, strict=True))


def _backward(call: Call, whole: Operation, named: dict[str, Any]) -> dict[str, Tensor]:
    own = run(synchronized.first_half(whole), named)
    found = run(synchronized.second_half(whole), named | _added_up(call, own))
    return found | {"ggamma": own["sum_gh"], "gbeta": own["sum_g"]}


def backward(call: Call, gy: Tensor | None, *saved: Tensor | None) -> OptionalTensors:
    named = _named(call, ("gy", *SAVED), (gy, *saved))
    return _passes.gradients(_backward(call, fused(operations.BACKWARD, call.fusion), named))


def second_order(call: Call, gy: Tensor | None, *tensors: Tensor | None) -> OptionalTensors:
    named = _named(call, ("gy", *SAVED, *COTANGENTS), (gy, *tensors))
    whole = fused(operations.SECOND_ORDER, call.fusion)
    own = run(synchronized.first_half(whole), named)
    a = 0.0 if named["gggamma"] is None else named["gggamma"]
    totals = _added_up(call, own | {"sum_ag": a * own["sum_g"], "sum_agh": a * own["sum_gh"]})
    g, gh, ag, agh = (average(totals[f"sum_{of}"], totals["m"]) for of in ("g", "gh", "ag", "agh"))

    skews = {"skew_g": a * g - ag, "skew_gh": a * gh - agh}
    found = run(synchronized.second_half(whole), named | totals | skews)
    found["ggamma2"] = named["r"] * (own["sum_ug"] - own["sum_u"] * g - own["sum_uh"] * gh)
    if call.fusion.is_curved:
        plain = fused(operations.BACKWARD, call.plain.fusion)
        for name, gradient in _backward(call, plain, named | {"gy": found["q"]}).items():
            if name != "mask":
                found[f"{name}2"] += gradient
    return _passes.second_gradients(call.fusion, found)
