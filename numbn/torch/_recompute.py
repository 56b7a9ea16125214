"""Dropping norms' outputs from what autograd holds, and making them again when it asks.

PyTorch does not notice a change made through `.data` or NumPy. So an output is dropped only if its
checksum shows it unchanged, and what is made again must have the same checksum.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _passes
from ._calls import PLAIN_TENSORS, Call, OptionalTensors
from ._private import has_storage, version_of


class _Context(threading.local):
    recipes: "weakref.WeakKeyDictionary[Any, _Recipe] | None" = None  # by each output's storage


context = _Context()


def _checksum(tensor: Tensor) -> int:
    """Return a number that depends on every byte of the tensor's storage, and on their order."""
    words = tensor.new_empty(0, dtype=torch.int16).set_(tensor.untyped_storage())
    if words.is_cpu:
        return _passes.checksum(words)
    mixed = words.cumsum(0).mul_(0x2545F4914F6CDD1D)
    return int(mixed.bitwise_xor_(mixed >> 29).sum())


class _Recipe(NamedTuple):
    """How to make one output again. It owns its per-channel values, as the norm's may go."""

    call: Call
    saved: OptionalTensors
    checksum: int

    def make(self) -> Tensor:
        y = _passes.repeat(self.call, *self.saved)
        if _checksum(y) != self.checksum:
            raise RuntimeError(
                "recompute() cannot make a norm's output again, because its input or mask has been "
                "modified by an inplace operation. Change a clone, or run without recompute()."
            )
        return y


def remember(call: Call, y: Tensor, stats: Tensor | None, x: Tensor, *others: Tensor | None) -> Any:
    """Note how to make `y` again, and return a weak reference to its storage.

    An output is held after all if making it again would take the block before, through a residual,
    or if autograd would not hold its input anyway.
    """
    *per_channel, residual, mask = others
    if residual is not None or not any(t is not None and t.requires_grad for t in (x, *others)):
        return None
    own = [None if call.training or t is None else t.detach().clone() for t in per_channel]
    recipe = _Recipe(call, (x.detach(), *own, None, mask, stats), _checksum(y))
    context.recipes[y.untyped_storage()] = recipe  # type: ignore[index]
    return weakref.ref(y.untyped_storage())


def _recipe_after_relu(tensor: Tensor, recipes: Any) -> _Recipe | None:
    """Return the recipe of `tensor` if it is the output of a ReLU that read a norm's output."""
    relu = tensor.grad_fn
    if relu is None or relu.name() != "ReluBackward0":
        return None
    output = getattr(relu.next_functions[0][0], "output", None)
    before = recipes.get(storage) if output and (storage := output()) is not None else None
    if before is None or before.call.activation:
        return None
    call = before.call._replace(activation="relu")
    recipe = _Recipe(call, before.saved, _checksum(_passes.repeat(call, *before.saved)))
    recipes[tensor.untyped_storage()] = recipe
    return recipe


class _Packed:
    """A saved tensor. With hooks, autograd no longer looks for changes in place, so this does."""

    def __init__(self, tensor: Tensor, recipe: _Recipe | None) -> None:
        self.tensor, self.version, self.recipe = tensor.detach(), version_of(tensor), recipe
        if recipe:
            self.view = tensor.shape, tensor.stride(), tensor.storage_offset()
            self.tensor.data = tensor.new_empty(0)  # it goes on counting the tensor's versions

    def unpack(self) -> Tensor:
        if (version := version_of(self.tensor)) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: it is at version {version}; expected version {self.version}"
            )
        return self.recipe.make().as_strided(*self.view) if self.recipe else self.tensor


def pack(tensor: Tensor) -> _Packed:
    recipes = context.recipes
    is_plain = type(tensor) in PLAIN_TENSORS and has_storage(tensor)
    if not (recipes and is_plain) or tensor.is_neg() or tensor.is_nested:
        return _Packed(tensor, None)
    recipe = _recipe_after_relu(tensor, recipes) or recipes.get(tensor.untyped_storage())
    is_same = recipe and tensor.dtype == recipe.saved[0].dtype  # type: ignore[union-attr]
    return _Packed(tensor, recipe if is_same and _checksum(tensor) == recipe.checksum else None)  # type: ignore[union-attr]


@contextlib.contextmanager
def recompute() -> Iterator[None]:
    """Within this context, autograd does not hold the outputs of numbn's norms.

    It holds each norm's input anyway, and one pass makes the output again from that when a later
    layer's gradient needs it. Put the forward pass inside. The output of a ReLU that follows a norm
    is dropped too, and after `convert(model, fuse=True)` that of any fused activation.

    The gradients keep their bits, and the running statistics move once. An output is still held if
    it has a residual, or has been changed in any way. If a norm's input is changed before the
    backward pass, that raises an error. On a GPU, each of these checks waits for the device.

    These are saved-tensor hooks, so they replace any around them, and `torch.func.grad` refuses
    to run inside.

    >>> import numbn.torch
    >>> norm, head = numbn.torch.BatchNorm1d(8, activation="silu"), torch.nn.Linear(8, 1)
    >>> with recompute():
    ...     loss = head(norm(torch.randn(4, 8))).sum()
    >>> loss.backward()
    """
    outer = context.recipes
    context.recipes = weakref.WeakKeyDictionary() if outer is None else outer
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, _Packed.unpack):
            yield
    finally:
        context.recipes = outer
