"""A pass under `vmap`: the mapped axis is one more channel axis."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ._calls import LEAVES, Call, OptionalTensors

Dims = Sequence[int | None]


def _channel_axis(rank: int) -> int:
    """Return the channel axis of one sample: 0 for a per-channel tensor, and otherwise 1."""
    return min(rank - 1, 1)


def _merged(size: int, tensor: Tensor, dim: int | None) -> Tensor:
    axis = _channel_axis(tensor.ndim - (dim is not None))
    spread = tensor.expand(size, *tensor.shape) if dim is None else tensor
    merged = spread.movedim(dim or 0, axis).flatten(axis, axis + 1)
    return merged.contiguous() if merged.ndim <= 2 else merged


def over_batch(
    apply: Callable[..., OptionalTensors],
    size: int,
    tensors: OptionalTensors,
    dims: Dims,
    mask_at: int,
) -> tuple[OptionalTensors, Dims]:
    """`apply(*tensors)` for each of `size` samples. Returns the results, and their mapped axes."""
    if dims[mask_at] is not None:  # all channels share a mask, so each sample needs its own call
        each_own = [
            [t] * size if t is None or dim is None else t.unbind(dim)
            for t, dim in zip(tensors, dims, strict=True)
        ]
        samples = [apply(*own) for own in zip(*each_own, strict=True)]
        stacked = [
            each[0] if each[0] is None else torch.stack(each) for each in zip(*samples, strict=True)
        ]
        return tuple(stacked), [None if each is None else 0 for each in stacked]

    merged = [
        tensor if tensor is None or at == mask_at else _merged(size, tensor, dim)
        for at, (tensor, dim) in enumerate(zip(tensors, dims, strict=True))
    ]
    results = apply(*merged)
    axes = [None if result is None else _channel_axis(result.ndim) for result in results]
    pairs = zip(results, axes, strict=True)
    return tuple(r if r is None else r.unflatten(axis, (size, -1)) for r, axis in pairs), axes


def forward_over_batch(
    apply: Callable[..., OptionalTensors],
    call: Call,
    size: int,
    tensors: OptionalTensors,
    dims: Dims,
) -> tuple[OptionalTensors, Dims]:
    """`over_batch` for a forward pass, whose running statistics must get their new values."""
    places, mask_at = (LEAVES.index("mean"), LEAVES.index("var")), len(LEAVES)
    if not call.training or tensors[places[0]] is None:
        return over_batch(apply, size, tensors, dims, mask_at)
    varies = dims[LEAVES.index("x")] is not None or dims[mask_at] is not None
    if varies and any(dims[at] is None for at in places):
        raise RuntimeError(
            "Batch norm got a batched tensor as input while the running_mean or running_var, which "
            "will be updated in place, were not batched. Use eval mode, or "
            "torch.func.replace_all_batch_norm_modules_"
        )

    def also_running(*given: Tensor | None) -> OptionalTensors:
        own = [
            each.clone() if at in places and each is not None else each
            for at, each in enumerate(given)
        ]
        return *apply(*own), *(own[at] for at in places)

    (y, stats, *moved), axes = over_batch(also_running, size, tensors, dims, mask_at)
    for at, new in zip(places, moved, strict=True):
        running, dim = tensors[at], dims[at]
        running.copy_(new[0] if dim is None else new.movedim(0, dim))  # type: ignore[union-attr, index]
    return (y, stats), axes[:2]
