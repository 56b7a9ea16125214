"""Whole steps beside torch.nn's, and the memory they hold: python -m benchmarks.models"""

import argparse
import contextlib
import importlib.util
import random
from collections.abc import Sequence
from statistics import geometric_mean, median
from typing import Any, NamedTuple

from .networks import LARGE, NETWORKS, SMALL
from .tables import print_heading, print_row
from .timing import turns

# "compiled" is the stock model under torch.compile, and "ceiling" the model without its norms.
CONTENDERS = ("converted", "fused", "recomputed", "compiled", "ceiling")
# PyTorch's second order of a depthwise convolution takes minutes, and of a hard sigmoid is missing.
PENALIZED = ("four conv blocks", "resnet18")


class Case(NamedTuple):
    network: str
    last: bool = False  # channels last
    penalty: bool = False  # a gradient penalty in the loss
    evaluation: bool = False  # a forward pass alone, under no_grad
    changing: bool = False  # another batch size at each step
    compiled: bool = False  # every contender is under torch.compile, torch.nn's too

    def __str__(self) -> str:
        return ", ".join([self.network, *(f for f in self._fields[1:] if getattr(self, f))])


BOTH = False, True
GROUPS = {
    "training": [Case(name) for name in SMALL],
    "training-changing": [Case(name, changing=True) for name in SMALL],
    "evaluation": [Case(name, evaluation=True) for name in SMALL],
    "evaluation-changing": [Case(name, evaluation=True, changing=True) for name in SMALL],
    "large": [Case(name, last) for name in LARGE for last in BOTH],
    "penalty": [Case(name, last, penalty=True) for name in PENALIZED for last in BOTH],
    "compiled": [Case(name, compiled=True) for name in ("small MLP", "board game", PENALIZED[0])],
}
CASES = {str(case): case for group in GROUPS.values() for case in group}
CASES |= {str(case): case for name in NETWORKS for case in [Case(name, compiled=True)]}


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
        # A changing batch is from half to one and a half times the usual one.
        self.sizes = range(shape[0] // 2, 3 * shape[0] // 2) if case.changing else shape[:1]
        self.case, self.random = case, random.Random(0)
        model, self.x = build(), torch.randn(max(self.sizes), *shape[1:])
        if case.last:
            model, self.x = (each.to(memory_format=torch.channels_last) for each in (model, self.x))
        self.x.requires_grad_(case.penalty)
        self.labels = torch.randint(5, self.x.shape[:1])
        self.context = (
            numbn.torch.recompute if contender == "recomputed" else contextlib.nullcontext
        )
        if contender in ("converted", "fused", "recomputed"):
            numbn.torch.convert(model, fuse=contender != "converted")
        elif contender == "ceiling":
            _ceiling(model)
        model.train(not case.evaluation)
        if case.compiled or contender == "compiled":
            model = torch.compile(model, dynamic=False)
        # At a rate of 0 the steps cost the same, and the contenders keep the same weights.
        self.model, self.parameters = model, list(model.parameters())
        self.optimizer = torch.optim.SGD(self.parameters, lr=0.0)

    def forward(self, size: int | None = None) -> Any:
        import torch

        x, labels = (self.x[:size], self.labels[:size]) if size else (self.x, self.labels)
        with self.context(), torch.set_grad_enabled(not self.case.evaluation):
            return torch.nn.functional.cross_entropy(self.model(x), labels)

    def step(self, size: int | None = None) -> float:
        import torch

        if self.case.evaluation:
            return self.forward(size).item()
        self.optimizer.zero_grad()
        loss = self.forward(size)
        if self.case.penalty:
            loss = loss + torch.autograd.grad(loss, self.x, create_graph=True)[0].square().sum()
        loss.backward(inputs=self.parameters)
        self.optimizer.step()
        return loss.item()

    def steps(self) -> float:
        """One step, or two whose sizes add up to the same each time, so that the turns compare."""
        if not self.case.changing:
            return self.step()
        place = self.random.randrange(len(self.sizes))
        return self.step(self.sizes[place]) + self.step(self.sizes[~place])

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

    torch.compiler.reset()
    is_fixed = not (case.penalty or case.changing or case.compiled)
    names = [name for name in contenders if name != "compiled" or is_fixed]
    trainers = {name: Trainer(case, name) for name in names}
    losses = {}
    for name, trainer in trainers.items():
        torch.manual_seed(0)
        losses[name] = trainer.steps()
    for name in losses.keys() & {"converted", "fused", "recomputed"}:
        if not abs(losses[name] / losses["torch.nn"] - 1) < 1e-2:
            raise SystemExit(f"{case} disagree: {losses}")
    times = turns({name: trainer.steps for name, trainer in trainers.items()}, rounds)
    stock = times["torch.nn"]
    speedups = {
        name: [a / b for a, b in zip(stock, own, strict=True)] for name, own in times.items()
    }
    held = {name: each.held() for name, each in trainers.items() if case.network in LARGE}
    return Outcome(median(stock) / (1 + case.changing), speedups, held)


class Steps:
    params = ([name for name, case in CASES.items() if not case.compiled], CONTENDERS[:3])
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


def print_group(title: str, cases: Sequence[Case], names: Sequence[str], rounds: int) -> None:
    print_heading(title, "torch.nn: ms, MB", *names, *(f"{name} MB" for name in names))
    medians: dict[str, list[float]] = {name: [] for name in names}
    for case in cases:
        seconds, speedups, held = measure(case, ["torch.nn", *names], rounds)
        ratios = dict.fromkeys(names, "")
        for name in speedups.keys() & set(names):
            own = speedups[name]
            ratios[name] = f"{median(own):.2f} ({min(own):.2f}–{max(own):.2f})"
            medians[name].append(median(own))
        shares = [f"{held[name] / held['torch.nn']:.2f}×" if name in held else "" for name in names]
        stock = f"{seconds * 1e3:.2f}" + (f", {held['torch.nn'] / 1e6:.0f}" if held else "")
        print_row(case, stock, *ratios.values(), *shares)
    for label, summary in (("geometric mean", geometric_mean), ("least", min)):
        print_row(label, "", *(f"{summary(own):.2f}" if own else "" for own in medians.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, metavar="CASE", help="instead of groups"
    )
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS[:2])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    groups = {name: GROUPS[name] for name in options.groups}
    if options.cases:
        groups = {"model": [CASES[name] for name in options.cases]}

    print("Speed over torch.nn's step: the median of the turns, and their range. Then held memory.")
    for title, cases in groups.items():
        print_group(title, cases, options.contenders, options.rounds)


if __name__ == "__main__":
    main()
