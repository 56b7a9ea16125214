"""Whole training steps beside torch.nn's, and the memory they hold: python -m benchmarks.models"""

import argparse
import contextlib
import importlib.util
from collections.abc import Sequence
from statistics import geometric_mean, median
from typing import Any, NamedTuple

from .networks import NETWORKS
from .tables import print_heading, print_row
from .timing import turns

CONTENDERS = ("torch.nn", "fused", "recomputed", "compiled", "ceiling")
# PyTorch's second order of a depthwise convolution takes minutes, and of a hard sigmoid is missing.
PENALIZED = ("four conv blocks", "resnet18")


class Case(NamedTuple):
    network: str
    is_last: bool
    has_penalty: bool

    def __str__(self) -> str:
        return ", ".join([self.network, *["last"] * self.is_last, *["penalty"] * self.has_penalty])


CASES = {
    str(case): case
    for has_penalty in (False, True)
    for network in (PENALIZED if has_penalty else NETWORKS)
    for is_last in (False, True)[: 1 + (len(NETWORKS[network][1]) == 4)]
    for case in [Case(network, is_last, has_penalty)]
}


def _ceiling(model: Any) -> Any:
    """The model without its norms and their activations: the most that any norm could gain."""
    from torch import nn

    import numbn.torch

    norms = {row.name for row in numbn.torch.report(model)}
    for name, module in list(model.named_modules()):
        is_activation = isinstance(module, nn.ReLU | nn.ReLU6 | nn.SiLU | nn.Hardswish)
        if name in norms or (is_activation and name.rpartition(".")[0] not in norms):
            model.set_submodule(name, nn.Identity())
    return model


class Trainer:
    def __init__(self, case: Case, contender: str) -> None:
        import torch

        import numbn.torch

        torch.manual_seed(0)
        build, shape = NETWORKS[case.network]
        model, self.x = build(), torch.randn(shape)
        if case.is_last:
            model, self.x = (each.to(memory_format=torch.channels_last) for each in (model, self.x))
        self.x.requires_grad_(case.has_penalty)
        self.labels = torch.randint(5, shape[:1])
        self.context = (
            numbn.torch.recompute if contender == "recomputed" else contextlib.nullcontext
        )
        if contender in ("fused", "recomputed"):
            model = numbn.torch.convert(model, fuse=True)
        elif contender != "torch.nn":
            torch.compiler.reset()
            model = (
                torch.compile(model, dynamic=False) if contender == "compiled" else _ceiling(model)
            )
        # At a rate of 0 the steps cost the same, and the contenders keep the same weights.
        self.model, self.optimizer = model, torch.optim.SGD(model.parameters(), lr=0.0)

    def forward(self) -> Any:
        import torch

        with self.context():
            return torch.nn.functional.cross_entropy(self.model(self.x), self.labels)

    def step(self) -> float:
        import torch

        self.optimizer.zero_grad()
        loss = self.forward()
        if self.x.requires_grad:
            loss = loss + torch.autograd.grad(loss, self.x, create_graph=True)[0].square().sum()
        loss.backward(inputs=list(self.model.parameters()))
        self.optimizer.step()
        return loss.item()

    def held(self) -> int:
        """The bytes that a forward pass allocates and does not free."""
        import torch

        with torch.profiler.profile(profile_memory=True) as profile:
            loss = self.forward()
        del loss
        events = profile.profiler.kineto_results.events()
        return sum(event.nbytes() for event in events if event.name() == "[memory]")


class Outcome(NamedTuple):
    seconds: float  # of torch.nn's step
    speedups: dict[str, list[float]]  # in each turn
    held: dict[str, int]


def measure(case: Case, contenders: Sequence[str], rounds: int = 7) -> Outcome:
    import torch

    names = [name for name in contenders if not (name == "compiled" and case.has_penalty)]
    trainers = {name: Trainer(case, name) for name in sorted(names, key="compiled".__eq__)}
    losses = {}
    for name, trainer in trainers.items():
        torch.manual_seed(0)
        losses[name] = trainer.step()
    for name in losses.keys() & {"fused", "recomputed"}:
        if not abs(losses[name] / losses["torch.nn"] - 1) < 1e-2:
            raise SystemExit(f"{case} disagree: {losses}")
    times = turns({name: trainer.step for name, trainer in trainers.items()}, rounds)
    stock = times["torch.nn"]
    speedups = {
        name: [a / b for a, b in zip(stock, own, strict=True)] for name, own in times.items()
    }
    return Outcome(median(stock), speedups, {name: each.held() for name, each in trainers.items()})


class Steps:
    params = (list(CASES), CONTENDERS[1:3])
    param_names = ("case", "contender")
    unit = "× torch.nn's"
    timeout = 600

    def setup(self, *_: str) -> None:
        if not all(map(importlib.util.find_spec, ("torch", "torchvision", "timm"))):
            raise NotImplementedError("needs PyTorch, torchvision and timm")

    def track_time(self, case: str, contender: str) -> float:
        return 1 / median(measure(CASES[case], ["torch.nn", contender]).speedups[contender])

    def track_held_memory(self, case: str, contender: str) -> float:
        return Trainer(CASES[case], contender).held() / Trainer(CASES[case], "torch.nn").held()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, metavar="CASE")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS[1:], default=CONTENDERS[1:])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    names, outcomes = options.contenders, {}

    print("Speed over torch.nn's step: the median of the turns, and their range. Then held memory.")
    print_heading("model", "torch.nn: ms, MB", *names, *(f"{name} MB" for name in names))
    for case in map(CASES.__getitem__, options.cases):
        seconds, speedups, held = outcomes[case] = measure(
            case, ["torch.nn", *names], options.rounds
        )
        ratios = [
            f"{median(own):.2f} ({min(own):.2f}–{max(own):.2f})" if own else ""
            for own in map(speedups.get, names)
        ]
        shares = [f"{held[name] / held['torch.nn']:.2f}×" if name in held else "" for name in names]
        print_row(case, f"{seconds * 1e3:.1f}, {held['torch.nn'] / 1e6:.0f}", *ratios, *shares)

    for title, has_penalty in (("first order", False), ("penalty", True)):
        own = [each.speedups for case, each in outcomes.items() if case.has_penalty == has_penalty]
        medians = [[median(each[name]) for each in own if name in each] for name in names]
        print_row(
            title, "geometric mean", *(f"{geometric_mean(m):.2f}" if m else "" for m in medians)
        )


if __name__ == "__main__":
    main()
