"""Running a pass: directly, or as an operator that PyTorch's dispatcher sees.

The operator is for `torch.compile`, which calls it without looking inside, and for dispatch modes.
It has no derivative of its own, since it only ever runs inside an autograd function.
"""

import torch
from torch import Tensor

from .._engine.gpu_support import GpuKernelError
from . import _composed, _devices, _passes, _private, _synchronized
from ._calls import LEAVES, PLAIN_TENSORS, SAVED, Call, OptionalTensors, memory_format_of

FORWARD, BACKWARD, SECOND_ORDER = "forward", "backward", "second_order"
_RUNNING = slice(LEAVES.index("mean"), LEAVES.index("var") + 1)


def run_pass(name: str, call: Call, *tensors: Tensor | None) -> OptionalTensors:
    if call.group is not None:
        return getattr(_synchronized, name)(call, *tensors)
    is_plain = all(tensor is None or type(tensor) in PLAIN_TENSORS for tensor in tensors)
    if is_plain and not _private.dispatch_mode_count():
        return _on_kernels(name, call, *tensors)

    options = call._replace(activation=call.activation or "")[:-1]
    results = iter(_run(name, list(tensors), *options))
    found = [
        None if template is None else next(results) for template in _templates(name, call, tensors)
    ]
    if name == FORWARD and call.training:
        for running, new in zip(tensors[_RUNNING], found[2:], strict=True):
            if running is not None and new is not None:
                running.copy_(new)
    return tuple(found[:2] if name == FORWARD else found)


def _on_kernels(name: str, call: Call, *tensors: Tensor | None) -> OptionalTensors:
    """Run a pass. If a GPU's kernel for a gradient fails, PyTorch's arithmetic takes its place."""
    try:
        return getattr(_passes, name)(call, *tensors)
    except GpuKernelError as error:
        _devices.give_up(error)
        if name == FORWARD:
            raise
    gy, *leaves, mask, _ = tensors[: 1 + len(SAVED)]
    return getattr(_composed, name)(call, mask, gy, *leaves, *tensors[1 + len(SAVED) :])


def _templates(
    name: str, call: Call, tensors: OptionalTensors
) -> list[tuple[Tensor, torch.dtype] | None]:
    """For each result of a pass, a tensor of its shape, and its type. A forward pass also returns
    new running statistics: an operator with side effects is harder on the compiler."""
    gy, x, _, _, mean, var = (None, *tensors)[:6] if name == FORWARD else tensors[:6]
    assert x is not None
    if name == FORWARD:
        extra = [x.new_empty(()).expand(len(_passes.STATS), x.shape[1]).double(), mean, var]
        found = [x, *(extra if call.training else [None])]
        return [None if each is None else (each, each.dtype) for each in found]

    channel = x.new_empty(()).expand(x.shape[1])
    per_channel = channel, torch.promote_types(x.dtype, torch.float32)
    statistic = None if call.training else per_channel
    has_residual = call.has_residual and (name == BACKWARD or call.fusion.is_curved)
    whole = x, x.dtype
    leaves = [
        whole,
        per_channel,
        per_channel,
        statistic,
        statistic,
        whole if has_residual else None,
    ]
    if name == BACKWARD:
        return leaves
    return [whole, *([None] * len(LEAVES) if gy is None else leaves)]


def _call_of(*options: object) -> Call:
    call = Call(*options)  # type: ignore[arg-type]
    return call._replace(activation=call.activation or None)


@torch.library.custom_op("numbn::batch_norm", mutates_args=())
def _run(
    name: str,
    tensors: list[Tensor | None],
    training: bool,
    eps: float,
    decay: float,
    activation: str,
    slope: float,
    has_residual: bool,
    has_mask: bool,
) -> list[Tensor]:
    call, running = _call_of(training, eps, decay, activation, slope, has_residual, has_mask), []
    if name == FORWARD and training:
        running = [None if each is None else each.clone() for each in tensors[_RUNNING]]
        tensors = [*tensors[: _RUNNING.start], *running, *tensors[_RUNNING.stop :]]
    found = zip(
        (*_on_kernels(name, call, *tensors), *running),
        _templates(name, call, tuple(tensors)),
        strict=True,
    )
    return [result.to(template[1]) for result, template in found if result is not None and template]


@_run.register_fake
def _(name: str, tensors: list[Tensor | None], *options: object) -> list[Tensor]:
    templates = filter(None, _templates(name, _call_of(*options), tuple(tensors)))
    return [
        torch.empty_like(like, dtype=dtype, memory_format=memory_format_of(like))
        for like, dtype in templates
    ]
