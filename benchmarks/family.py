"""What `renorm` and `ghost` cost, forward and backward: python -m benchmarks.family"""

import importlib.util
from collections.abc import Callable
from typing import Any

import numbn

from .contenders import tensors
from .grid import EPS, Batch, Shape
from .tables import microseconds, print_heading, print_row
from .timing import race

SHAPES = {
    str(shape): shape
    for shape in map(Shape, [(256, 512), (512, 512), (4096, 128), (32, 64, 28, 28), (4096, 1024)])
}
KINDS = "renorm", "ghost"


def _options(kind: str, batch: Batch) -> dict[str, Any]:
    """TabNet's ghosts have 128 samples, and those of images 16."""
    ghost = 128 if batch.x.ndim == 2 else 16
    return {"plain": {}, "renorm": {"renorm": (3, 5)}, "ghost": {"ghost": ghost}}[kind]


def _by_functions(batch: Batch, kind: str) -> Callable[[], Any]:
    x, gy, _, gamma, beta, mean, var, *_ = batch
    options = {"running_mean": mean.copy(), "running_var": var.copy(), **_options(kind, batch)}

    def step() -> Any:
        stats = numbn.batch_norm_forward(x, gamma, beta, **options)[1]
        return numbn.batch_norm_backward(gy, x, gamma, stats)

    return step


def _by_layers(batch: Batch, kind: str) -> dict[str, Callable[[], Any]]:
    """numbn's layer, the same without the option, and the option written in PyTorch."""
    import torch

    import numbn.torch

    (x, gy, *_), options = tensors(batch), _options(kind, batch)
    name, channels = f"BatchNorm{max(x.ndim - 2, 1)}d", x.shape[1]
    stock, axes = getattr(torch.nn, name)(channels), [0, *range(2, x.ndim)]

    def in_ghosts(x: Any) -> Any:
        return torch.cat([stock(part) for part in x.split(options["ghost"])])

    def renormalized(x: Any) -> Any:
        with torch.no_grad():
            var, mean = torch.var_mean(x, axes, correction=0)
            deviation = (stock.running_var + EPS).sqrt()
            r = ((var + EPS).sqrt() / deviation).clamp(1 / 3, 3)
            d = ((mean - stock.running_mean) / deviation).clamp(-5, 5)
        gamma, beta = stock.weight * r, stock.bias + stock.weight * d
        running = stock.running_mean, stock.running_var
        return torch.nn.functional.batch_norm(x, *running, gamma, beta, True)

    def step_of(forward: Any, layer: Any) -> Callable[[], Any]:
        leaves = x.requires_grad_(), layer.weight, layer.bias
        return lambda: torch.autograd.grad(forward(x), leaves, gy)

    ours, plain = (getattr(numbn.torch, name)(channels, **each) for each in (options, {}))
    steps = {
        "layer": step_of(ours, ours),
        "plain layer": step_of(plain, plain),
        "torch": step_of(in_ghosts if kind == "ghost" else renormalized, stock),
    }
    torch.testing.assert_close(steps["layer"](), steps["torch"](), rtol=1e-3, atol=1e-2)
    return steps


def measure(shape: str, kind: str) -> dict[str, float]:
    batch = Batch.random(SHAPES[shape])
    calls = {"functions": _by_functions(batch, kind), "plain": _by_functions(batch, "plain")}
    return race(calls | (_by_layers(batch, kind) if importlib.util.find_spec("torch") else {}))


class Options:
    params = (list(SHAPES), KINDS)
    param_names = ("shape", "option")
    unit = "× the plain norm's time"

    def track_time(self, shape: str, kind: str) -> float:
        seconds = measure(shape, kind)
        return seconds["functions"] / seconds["plain"]


def main() -> None:
    print("Median microseconds, float32. The last three columns need PyTorch.")
    print_heading("shape", "option", "functions", "÷ plain", "layer", "÷ plain", "speedup")
    for kind in KINDS:
        for shape in SHAPES:
            seconds = measure(shape, kind)
            row = [microseconds(seconds["functions"])]
            row.append(f"{seconds['functions'] / seconds['plain']:.2f}")
            if layer := seconds.get("layer"):
                ratios = layer / seconds["plain layer"], seconds["torch"] / layer
                row += microseconds(layer), *(f"{ratio:.2f}" for ratio in ratios)
            print_row(shape, kind, *row)


if __name__ == "__main__":
    main()
