"""The passes of a norm whose batch is spread over processes. Each takes one collective.

As for any other layer, the gradients of gamma and beta are this process's share, and adding or
averaging them is left to DistributedDataParallel.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._engine.maths import formulas, operations, synchronized
from ._passes import BatchStatistics, Maybe, run


class SharedStatistics(BatchStatistics):
    def __init__(self, eps: float, momentum: float, group: Any) -> None:
        super().__init__(eps, momentum)
        self.group = group

    def forward(self, x: Tensor, gamma: Maybe, beta: Maybe, mean: Maybe, var: Maybe) -> Tensor:
        own = run(operations.MOMENTS, x)
        count = torch.full_like(own[0], x.numel() // x.shape[1])
        shards = self._gather(count, *own)

        # The merge of `formulas.merge_moments`, over all the processes at once.
        self.count = shards[0].sum(0)
        pivot = formulas.average((shards[0] * shards[1]).sum(0), self.count)
        moved = formulas.move_pivot(formulas.moment_sums(*shards), pivot)
        sums = self.count, pivot, *(terms.sum(0) for terms in moved)
        return self._normalize(synchronized.FORWARD_MAP, x, *sums, gamma, beta, mean, var)

    def backward(self, gy: Tensor, x: Tensor, gamma: Maybe, *_: None) -> tuple[Maybe, ...]:
        sum_g, sum_ge, sum_gh = run(synchronized.BACKWARD_SUMS, x, gy, *self.stats)
        sums = self.count, None, *self._add_up(sum_g, sum_ge)
        (gx,) = run(synchronized.BACKWARD_MAP, x, gy, *sums, *self.stats, gamma)
        return gx, sum_gh, sum_g, None, None

    def second_order(
        self, gy: Tensor, x: Tensor, gamma: Maybe, mean: None, var: None, *cotangents: Maybe
    ) -> tuple[Maybe, ...]:
        u, a, b = cotangents[:3]
        g, ge, gh, sum_u, ue, uh, ug = run(synchronized.SECOND_ORDER_SUMS, x, gy, u, *self.stats)
        a = torch.zeros_like(g) if a is None else a
        totals = self._add_up(g, ge, sum_u, ue, ug, gh, a * g, a * gh)
        mean_g, *_, mean_gh, mean_ag, mean_agh = formulas.average(totals, self.count)

        sums = self.count, None, *totals[:5]
        skews = a * mean_g - mean_ag, a * mean_gh - mean_agh
        given = *sums, *self.stats, gamma, a, b, *skews
        gx2, ggy2 = run(synchronized.SECOND_ORDER_MAP, x, gy, u, *given)
        return ggy2, gx2, self.stats[2] * (ug - sum_u * mean_g - uh * mean_gh), None, None

    def _gather(self, *rows: Tensor) -> Tensor:
        """Every process's rows, as (row, process, channel)."""
        own = torch.stack(rows)
        everyone = own.new_empty((dist.get_world_size(self.group), *own.shape))
        dist.all_gather(list(everyone), own, self.group)
        return everyone.transpose(0, 1)

    def _add_up(self, *rows: Tensor) -> Tensor:
        totals = torch.stack(rows)
        dist.all_reduce(totals, group=self.group)
        return totals
