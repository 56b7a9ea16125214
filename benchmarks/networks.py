"""The models that whole steps are timed on, with random weights, and their batches' shapes."""

import itertools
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


def _dense(*widths: int) -> Any:
    from torch import nn

    blocks = [
        (nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU()) for a, b in itertools.pairwise(widths)
    ]
    return nn.Sequential(*sum(blocks, ()), nn.Linear(widths[-1], 5))


def _board_game() -> Any:
    """A residual tower on a small board."""
    from torch import nn

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.conv1, self.conv2 = (nn.Conv2d(16, 16, 3, 1, 1, bias=False) for _ in range(2))
            self.bn1, self.bn2, self.relu = nn.BatchNorm2d(16), nn.BatchNorm2d(16), nn.ReLU()

        def forward(self, x: Any) -> Any:
            y = self.relu(self.bn1(self.conv1(x)))
            return self.relu(self.bn2(self.conv2(y)) + x)

    stem = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()
    return nn.Sequential(*stem, Block(), Block(), nn.Flatten(), nn.Linear(16 * 6 * 7, 5))


def _audio() -> Any:
    from torch import nn

    blocks = [(nn.Conv1d(n, 32, 5, 2), nn.BatchNorm1d(32), nn.ReLU()) for n in (13, 32, 32)]
    return nn.Sequential(*sum(blocks, ()), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 5))


def _graph() -> Any:
    """Each row is a node, which adds up its two neighbours on a ring and is then classified."""
    from torch import nn

    class Graph(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(n, 64) for n in (32, 64, 64))
            self.norms = nn.ModuleList(nn.BatchNorm1d(64) for _ in range(3))
            self.head = nn.Linear(64, 5)

        def forward(self, x: Any) -> Any:
            for layer, norm in zip(self.layers, self.norms, strict=True):
                x = norm(layer(x + x.roll(1, 0) + x.roll(-1, 0))).relu()
            return self.head(x)

    return Graph()


def _library(name: str) -> Any:
    """torchvision's C operators do not load beside a CPU build of PyTorch. Its models need none."""
    unneeded = "torchvision._meta_registrations"
    sys.modules.setdefault(unneeded, ModuleType(unneeded))
    return __import__(name)


def _torchvision(name: str) -> Callable[[], Any]:
    return lambda: _library("torchvision").models.get_model(name)


Networks = dict[str, tuple[Callable[[], Any], tuple[int, ...]]]

SMALL: Networks = {
    "tiny MLP": (lambda: _dense(16, 64, 64), (32, 16)),
    "small MLP": (lambda: _dense(64, 256, 256, 256), (256, 64)),
    "board game": (_board_game, (32, 3, 6, 7)),
    "audio": (_audio, (16, 13, 100)),
    "graph": (_graph, (600, 32)),
}
LARGE: Networks = {
    "four conv blocks": (conv_blocks, (25, 3, 84, 84)),
    **{
        name: (_torchvision(name), IMAGES)
        for name in ("resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0", "densenet121")
    },
    "timm mobilenetv3": (lambda: _library("timm").create_model("mobilenetv3_large_100"), IMAGES),
}
NETWORKS = SMALL | LARGE
