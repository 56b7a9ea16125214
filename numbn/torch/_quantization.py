"""Eager quantization looks modules up by their exact class. So its tables get rows for ours."""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.ao.quantization import fuser_method_mappings, quantization_mappings

from ._convert import STOCK, revert


def _stock(module: nn.Module) -> nn.Module:
    """A twin that shares the module's tensors."""
    if type(module) not in STOCK:
        return module
    if module.activation:
        raise NotImplementedError("a norm with an activation of its own cannot be quantized")
    return revert(copy.copy(module))


def _on_stock(fuse: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    return lambda is_qat, *modules: fuse(is_qat, *map(_stock, modules))


def _from_stock(quantized: Any) -> type:
    def from_float(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        return quantized.from_float(_stock(module), *args, **kwargs)

    return type(quantized.__name__, (), {"from_float": staticmethod(from_float)})


def register() -> None:
    fusers = fuser_method_mappings._DEFAULT_OP_LIST_TO_FUSER_METHOD
    quantized = quantization_mappings.DEFAULT_STATIC_QUANT_MODULE_MAPPINGS
    for ours, theirs in STOCK.items():
        for pattern, fuse in list(fusers.items()):
            if theirs in pattern:
                fusers[tuple(ours if kind is theirs else kind for kind in pattern)] = _on_stock(
                    fuse
                )
        if theirs in quantized:
            quantized[ours] = _from_stock(quantized[theirs])
