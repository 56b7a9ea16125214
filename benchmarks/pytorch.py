"""numbn.torch's layers beside torch.nn's, for asv and as a table: python -m benchmarks.pytorch"""

import copy
import functools
import importlib.util
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

from .contenders import layer_for, through_autograd
from .grid import GRID, Batch
from .networks import conv_blocks
from .tables import microseconds, print_heading, print_row
from .timing import race

PASSES = ("forward and backward", "second order")
_SMALL = 1 << 20  # bytes of input below which Python is much of a call


def _idle_layer(batch: Batch) -> Any:
    """Python's floor: PyTorch's layer around an autograd function that only allocates."""
    import torch

    class Idle(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Any, gamma: Any, beta: Any) -> Any:
            ctx.save_for_backward(x, gamma, beta)
            return torch.empty_like(x)

        @staticmethod
        def backward(ctx: Any, gy: Any) -> Any:
            return tuple(map(torch.empty_like, ctx.saved_tensors))

    def forward(x: Any) -> Any:
        layer.num_batches_tracked.add_(1)
        return Idle.apply(x, layer.weight, layer.bias)

    layer = layer_for(batch, torch.nn)
    layer.forward = forward
    return layer


def race_layers(shape: str, passes: str) -> dict[str, float]:
    import torch

    import numbn.torch

    batch = Batch.random(GRID[shape])
    layers = {"numbn": layer_for(batch, numbn.torch), "torch": layer_for(batch, torch.nn)}
    if passes == PASSES[0] and batch.x.nbytes < _SMALL:
        layers["floor"] = _idle_layer(batch)
    return race({name: through_autograd(batch, each)[passes] for name, each in layers.items()}, 5)


def _loss(model: Any, state: Any, x: Any, labels: Any) -> Any:
    import torch

    return torch.nn.functional.cross_entropy(torch.func.functional_call(model, state, x), labels)


def _maml(model: Any) -> Callable[[], Any]:
    """Four tasks of five support and five query images, with one inner step."""
    import torch

    images, labels = torch.randn(2, 4, 5, 3, 84, 84), torch.arange(5)
    state, loss = dict(model.named_parameters()), functools.partial(_loss, model, labels=labels)

    def adapted_loss(support: Any, query: Any) -> Any:
        inner = torch.func.grad(loss)(state, support)
        return loss({name: value - 0.01 * inner[name] for name, value in state.items()}, query)

    return lambda: torch.autograd.grad(
        torch.vmap(adapted_loss)(*images).sum(), list(state.values())
    )


def _hessian_vector_product(model: Any) -> Callable[[], Any]:
    import torch

    x, labels = torch.randn(25, 3, 84, 84), torch.arange(25) % 5
    names, parameters = zip(*model.named_parameters(), strict=True)

    def loss(*values: Any) -> Any:
        return _loss(model, dict(zip(names, values, strict=True)), x, labels)

    return lambda: torch.autograd.functional.hvp(loss, parameters, parameters)


TRANSFORMS = {"MAML under vmap": _maml, "Hessian-vector product": _hessian_vector_product}


def race_transform(name: str) -> dict[str, float]:
    import numbn.torch

    stock = conv_blocks(track_running_stats=False)
    models = {"numbn": numbn.torch.convert(copy.deepcopy(stock), fuse=True), "torch": stock}
    return race({key: TRANSFORMS[name](model) for key, model in models.items()})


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


class Transforms(_AgainstPyTorch):
    params = (list(TRANSFORMS),)
    param_names = ("transform",)

    def track_time_over_pytorch(self, transform: str) -> float:
        return 1 / _speedup(race_transform(transform))


def main() -> None:
    def show(name: str, what: str, seconds: dict[str, float]) -> float:
        times = [microseconds(seconds.get(key)) for key in ("numbn", "torch", "floor")]
        print_row(name, what, *times, f"{_speedup(seconds):.2f}")
        return _speedup(seconds)

    print("Median microseconds, float32. The floor is an autograd function that does nothing.")
    print_heading("shape", "passes", "numbn", "torch.nn", "floor", "speedup")
    for passes in PASSES:
        speedups = [show(shape, passes, race_layers(shape, passes)) for shape in GRID]
        print_row("geometric mean", passes, "", "", "", f"{geometric_mean(speedups):.2f}")
    for name in TRANSFORMS:
        show("four conv blocks", name, race_transform(name))


if __name__ == "__main__":
    main()
