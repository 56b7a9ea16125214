"""The models that whole steps are timed on, with random weights, and their batches' shapes."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

IMAGES = 8, 3, 224, 224


def conv_blocks(**options: Any) -> Any:
    from torch import nn

    blocks = [
        (
            nn.Conv2d(inputs, 32, 3, padding=1),
            nn.BatchNorm2d(32, **options),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
        for inputs in (3, 32, 32, 32)
    ]
    return nn.Sequential(*sum(blocks, ()), nn.Flatten(), nn.Linear(800, 5))


def _mlp() -> Any:
    from torch import nn

    blocks = [(nn.Linear(n, 256), nn.BatchNorm1d(256), nn.ReLU()) for n in (64, 256, 256)]
    return nn.Sequential(*sum(blocks, ()), nn.Linear(256, 5))


def _library(name: str) -> Any:
    """torchvision's C operators do not load beside a CPU build of PyTorch. Its models need none."""
    unneeded = "torchvision._meta_registrations"
    sys.modules.setdefault(unneeded, ModuleType(unneeded))
    return __import__(name)


def _torchvision(name: str) -> Callable[[], Any]:
    return lambda: _library("torchvision").models.get_model(name)


NETWORKS: dict[str, tuple[Callable[[], Any], tuple[int, ...]]] = {
    "four conv blocks": (conv_blocks, (25, 3, 84, 84)),
    "small MLP": (_mlp, (256, 64)),
    **{
        name: (_torchvision(name), IMAGES)
        for name in ("resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0", "densenet121")
    },
    "timm mobilenetv3": (lambda: _library("timm").create_model("mobilenetv3_large_100"), IMAGES),
}
