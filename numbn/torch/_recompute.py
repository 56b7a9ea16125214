"""Dropping norms' outputs from what autograd holds, and making them again when it asks."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import _passes
from ._calls import PLAIN, Call, Maybe, Maybes, saved_tensor_hooks


class Unchanged:
    """Some tensors, which must not be changed in place from now on."""

    def __init__(self, tensors: Maybes) -> None:
        self._tensors = tensors
        self._versions = [None if each is None else each._version for each in tensors]

    def __call__(self) -> Maybes:
        for tensor, version in zip(self._tensors, self._versions, strict=True):
            if tensor is not None and tensor._version != version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation, or by a fused batch "
                    f"norm, has been modified by an inplace operation: it is at version "
                    f"{tensor._version}; expected version {version} instead"
                )
        return self._tensors


class _Recipe:
    def __init__(self, call: Call, tensors: Maybes, y: Tensor, stats: Maybe) -> None:
        x, gamma, beta, mean, var, _, mask = (t if t is None else t.detach() for t in tensors)
        if call.training:
            gamma = beta = mean = var = None
        else:  # a training call would move the statistics without a new version
            mean, var = mean.clone(), var.clone()  # type: ignore[union-attr]
        self.call, self.saved = call, Unchanged((x, gamma, beta, mean, var, None, mask, stats))
        self.version, self.dtype = y._version, y.dtype


class _Dropped:
    """What is left of a norm's output, or of a view of one."""

    def __init__(self, recipe: _Recipe, tensor: Tensor) -> None:
        self._recipe, self._view = recipe, (tensor.shape, tensor.stride(), tensor.storage_offset())
        shell = tensor.detach()
        shell.data = tensor.new_empty(0)  # it keeps counting the tensor's versions
        self._shell = Unchanged((shell,))

    def __call__(self) -> Maybes:
        self._shell()
        return (_passes.repeat(self._recipe.call, *self._recipe.saved()).as_strided(*self._view),)


class _Context(threading.local):
    recipes: "weakref.WeakKeyDictionary[Any, _Recipe] | None" = None  # by each output's storage


context = _Context()


def remembering(
    call: Call, make: Callable[[], tuple[Tensor, Maybe]], tensors: Maybes
) -> tuple[Tensor, Maybe]:
    """An output stays if making it again would take the block before, through a residual, or if
    autograd would not hold its input anyway."""
    y, stats = make()
    holds_x = any(each is not None and each.requires_grad for each in tensors)
    if context.recipes is not None and holds_x and type(y) is Tensor and not call.has_residual:
        context.recipes[y.untyped_storage()] = _Recipe(call, tensors, y, stats)
    return y, stats


def _pack(tensor: Tensor) -> Unchanged | _Dropped:
    """With hooks, autograd no longer looks for changes in place. So what is packed does."""
    if context.recipes and type(tensor) in PLAIN and torch._C._has_storage(tensor):
        recipe = context.recipes.get(tensor.untyped_storage())
        if recipe and (tensor._version, tensor.dtype) == (recipe.version, recipe.dtype):
            return _Dropped(recipe, tensor)
    return Unchanged((tensor.detach(),))


def _unpack(packed: Unchanged | _Dropped) -> Any:
    return packed()[0]


def has_foreign_hooks() -> bool:
    return (hooks := saved_tensor_hooks()) is not None and hooks[0] is not _pack


@contextlib.contextmanager
def recompute() -> Iterator[None]:
    """Within this context, autograd does not hold the outputs of numbn's norms.

    It holds each norm's input anyway, and one pass makes the output again from that when a later
    layer's gradient needs it. Put the forward pass inside, and `convert(model, fuse=True)` first,
    so that those outputs are the activated ones. The gradients keep their bits, unless an output
    is changed through `.data`, which nothing can notice.

    These are saved-tensor hooks, so they replace any around them, and `torch.func.grad` refuses
    to run inside.

    An output with a residual is still held. The running statistics move once.

    >>> import numbn.torch
    >>> norm, head = numbn.torch.BatchNorm1d(8, activation="silu"), torch.nn.Linear(8, 1)
    >>> with recompute():
    ...     loss = head(norm(torch.randn(4, 8))).sum()
    >>> loss.backward()
    """
    outer = context.recipes
    context.recipes = weakref.WeakKeyDictionary() if outer is None else outer
    try:
        with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
            yield
    finally:
        context.recipes = outer
