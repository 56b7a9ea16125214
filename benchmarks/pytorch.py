"""numbn.torch beside torch.nn, for asv and as a table: python -m benchmarks.pytorch"""

import copy
import importlib.util
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

from .compare import microseconds, print_heading, print_row
from .contenders import layer_for, through_autograd
from .grid import GRID, Batch
from .timing import race

PASSES = ("forward and backward", "second order")


def race_layers(shape: str, passes: str) -> dict[str, float]:
    import torch

    import numbn.torch

    batch, modules = Batch.random(GRID[shape]), {"numbn": numbn.torch, "torch": torch.nn}
    return race(
        {n: through_autograd(batch, layer_for(batch, m))[passes] for n, m in modules.items()}
    )


def _gradient_penalty() -> tuple[Any, tuple[int, ...], bool]:
    from torch import nn

    blocks = [
        (nn.Conv2d(inputs, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2))
        for inputs in (3, 32, 32, 32)
    ]
    return nn.Sequential(*sum(blocks, ()), nn.Flatten(), nn.Linear(800, 5)), (25, 3, 84, 84), True


def _resnet18() -> tuple[Any, tuple[int, ...], bool]:
    from torch import nn

    class Block(nn.Module):
        def __init__(self, inputs: int, width: int) -> None:
            super().__init__()
            stride = width // inputs
            first, second = unit(inputs, width, 3, stride), unit(width, width, 3, 1)
            self.main = nn.Sequential(first, nn.ReLU(inplace=True), second)
            self.shortcut = unit(inputs, width, 1, stride) if stride > 1 else nn.Identity()

        def forward(self, x: Any) -> Any:
            return (self.main(x) + self.shortcut(x)).relu_()

    def unit(inputs: int, width: int, size: int, stride: int) -> Any:
        conv = nn.Conv2d(inputs, width, size, stride, size // 2, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(width))

    widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
    stem = unit(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head), (8, 3, 224, 224), False


NETWORKS = {"gradient penalty": _gradient_penalty, "ResNet-18": _resnet18}


def race_steps(network: str) -> dict[str, float]:
    import torch

    import numbn.torch

    torch.manual_seed(0)
    original, shape, penalized = NETWORKS[network]()
    x, labels = torch.randn(shape, requires_grad=penalized), torch.randint(5, shape[:1])

    def stepper(model: Any) -> Callable[[], None]:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

        def step() -> None:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x), labels)
            if penalized:
                loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
            loss.backward()
            optimizer.step()

        return step

    converted = numbn.torch.convert(copy.deepcopy(original))
    return race({"numbn": stepper(converted), "torch": stepper(original)}, rounds=11)


def _speedup(seconds: dict[str, float]) -> float:
    return seconds["torch"] / seconds["numbn"]


class _AgainstPyTorch:
    unit = "× torch.nn's time"
    timeout = 300

    def setup(self, *_: str) -> None:
        if not importlib.util.find_spec("torch"):
            raise NotImplementedError("PyTorch is not installed")


class Layers(_AgainstPyTorch):
    params = (list(GRID), PASSES)
    param_names = ("shape", "passes")

    def track_time_over_pytorch(self, shape: str, passes: str) -> float:
        return 1 / _speedup(race_layers(shape, passes))


class Steps(_AgainstPyTorch):
    params = (list(NETWORKS),)
    param_names = ("network",)

    def track_time_over_pytorch(self, network: str) -> float:
        return 1 / _speedup(race_steps(network))


def main() -> None:
    def show(name: str, what: str, seconds: dict[str, float]) -> float:
        print_row(name, what, *map(microseconds, seconds.values()), f"{_speedup(seconds):.2f}")
        return _speedup(seconds)

    print("Median microseconds, float32")
    print_heading("shape", "passes", "numbn", "torch.nn", "speedup")
    for passes in PASSES:
        speedups = [show(shape, passes, race_layers(shape, passes)) for shape in GRID]
        print_row("geometric mean", passes, "", "", f"{geometric_mean(speedups):.2f}")
    for network in NETWORKS:
        show(network, "whole step", race_steps(network))


if __name__ == "__main__":
    main()
