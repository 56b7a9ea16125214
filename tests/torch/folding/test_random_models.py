"""Seeded random models, folded by every route and compared with themselves on other sizes."""

import copy
import random
from collections import Counter

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import numbn.fold  # noqa: E402
import numbn.torch  # noqa: E402

from .models import Frozen, NormAct, noise, norms_of  # noqa: E402

WIDTH = 4
EXAMPLE, OTHER = (2, WIDTH, 4, 4), (3, WIDTH, 5, 7)  # a wrong axis fits the example


def random_layer(rng):
    options = {"bias": rng.random() < 0.5, "groups": rng.choice([1, 2, WIDTH])}
    mode = rng.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
    kind, kernel, more = rng.choice(
        [
            (nn.Conv2d, 1, {}),
            (nn.Conv2d, 3, {"padding": 1, "padding_mode": mode}),
            (nn.ConvTranspose2d, 1, {}),
            (nn.ConvTranspose2d, 3, {"padding": 1}),
        ]
    )
    return kind(WIDTH, WIDTH, kernel, **options | more)


def random_norm(rng):
    kind = rng.choice([nn.BatchNorm2d] * 4 + [NormAct, Frozen, None])
    return kind(WIDTH) if kind else nn.BatchNorm2d(WIDTH, eps=0.1, affine=False)


def random_pool(rng):
    return rng.choice(
        [
            nn.AvgPool2d(3, 1, 1, count_include_pad=rng.random() < 0.5),
            nn.AvgPool2d(1, divisor_override=2),
            nn.MaxPool2d(3, 1, 1),
            nn.Sequential(nn.ReflectionPad2d(1), nn.AvgPool2d(3, 1)),
            nn.Sequential(nn.ReplicationPad2d(1), nn.MaxPool2d(3, 1)),
            nn.Sequential(nn.ConstantPad2d(1, rng.choice([0, 1.5])), nn.AvgPool2d(3, 1)),
            nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.AvgPool2d(2)),
            nn.Sequential(nn.Upsample(scale_factor=2), nn.Dropout2d(), nn.MaxPool2d(2)),
        ]
    )


def randomize(model, rng):
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    for key, tensor in model.double().eval().state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.2 if key.endswith("var") else -1, 1, generator=generator)
    for norm in norms_of(model).values():
        if norm.weight is not None:
            if rng.random() < 0.5:
                norm.weight.data.abs_()
            if rng.random() < 0.2:
                norm.weight.data[0] = 0
            if rng.random() < 0.2:  # no shift
                norm.bias.data.zero_(), norm.running_mean.zero_()
    return model


# Each takes the model, the step's modules, the last value and an earlier one, and keeps the shape.
STEPS = {
    "module": lambda m, parts, y, other: parts[0](y),
    "earlier": lambda m, parts, y, other: parts[0](other),
    "sum": lambda m, parts, y, other: parts[0](y) + parts[1](other),
    "difference": lambda m, parts, y, other: torch.sub(parts[0](y), parts[1](other), alpha=2),
    "sum in place": lambda m, parts, y, other: parts[0](y).add_(parts[1](other)),
    "broadcast": lambda m, parts, y, other: parts[0](y) + parts[1](other).mean((2, 3), True),
    "concat": lambda m, parts, y, other: m.halve(
        m.wide(torch.cat([parts[0](y), parts[1](other)], 1))
    ),
    "residual": lambda m, parts, y, other: y + other,
    "change": lambda m, parts, y, other: (other[:, :2].tanh_(), y)[1],
    "relu": lambda m, parts, y, other: y.relu(),
    "numbers": lambda m, parts, y, other: y * 2 - 1,
    "transpose": lambda m, parts, y, other: y.transpose(2, 3).contiguous().transpose(2, 3),
    "linear": lambda m, parts, y, other: m.fc(y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
    "channel pool": lambda m, parts, y, other: functional.avg_pool3d(y, (3, 1, 1), 1, (1, 0, 0)),
    "weight": lambda m, parts, y, other: y + parts[0].weight.sum(),
}


class RandomModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        self.parts, self.program = nn.ModuleList(), []
        self.wide, self.halve = nn.BatchNorm2d(2 * WIDTH), nn.Conv2d(2 * WIDTH, WIDTH, 1)
        self.fc, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(4 * WIDTH, 2)
        made = {random_layer: [], random_norm: [], random_pool: []}

        def part(make):
            if not made[make] or rng.random() > 0.15:  # otherwise it is shared
                made[make].append(len(self.parts))
                self.parts.append(make(rng))
                return made[make][-1]
            return rng.choice(made[make])

        for _ in range(rng.randint(3, 9)):
            if rng.random() < 0.7:
                make = rng.choice([random_layer] * 2 + [random_norm] * 3 + [random_pool])
                step, parts = rng.choice(["module"] * 9 + ["earlier"]), [part(make)]
            else:
                step = rng.choice(list(STEPS))
                parts = [part(random_layer), part(rng.choice([random_layer, random_norm]))]
            self.program.append((step, parts, rng.randint(0, 2)))

        first, *others = [self.parts[index] for index in made[random_layer]] or [None]
        self.is_tied = rng.random() < 0.1
        for layer in others if self.is_tied else ():
            if layer.weight.shape == first.weight.shape:
                layer.weight = first.weight
        self.also_returns, self.is_classifier = rng.choice([1, 1, 1, 2, 3]), rng.random() < 0.3
        randomize(self, rng)

    def forward(self, x):
        values = [x] * 3
        for step, parts, back in self.program:
            modules = [self.parts[index] for index in parts]
            values.append(STEPS[step](self, modules, values[-1], values[-1 - back]))
        if self.is_classifier:
            values[-1] = self.head(functional.adaptive_avg_pool2d(values[-1], 2).flatten(1))
        return values[-1], values[-self.also_returns]


def fold_by_every_route(seed, folder):
    """Return how many norms each route folded."""
    model, x = RandomModel(seed), noise(*EXAMPLE)
    in_place = copy.deepcopy(model)
    counts = Counter(in_place=len(numbn.torch.fold_in_place(in_place, x).folded))
    traced, report = numbn.torch.fold(model, x)
    counts["traced"] = len(report.folded)
    results = {"in place": in_place, "traced": traced}

    other = copy.deepcopy(model)  # whose norms neither shift nor have a negative scale
    for norm in norms_of(other).values():
        for name, tensor in norm.state_dict().items():
            tensor.fill_(name in ("weight", "running_var"))
    plan = numbn.torch.plan(other, x)
    counts["planned"] = len(plan["pairs"])
    if plan["pairs"]:
        torch.save(model.state_dict(), folder / "model.pt")
        numbn.fold.file(folder / "model.pt", folder / "folded.pt", plan, force=True)
        results["planned"] = numbn.torch.load_folded(other, folder / "folded.pt")

    for shape in (EXAMPLE, OTHER):
        expected = model(noise(*shape, seed=1))
        for route, result in results.items():
            found = result(noise(*shape, seed=1))
            assert_close(found, expected, rtol=1e-9, atol=1e-9, msg=f"seed {seed}, {route}")
    return counts


SWEEP = [
    pytest.param(range(start, start + 1000), marks=pytest.mark.huge, id=str(start))
    for start in range(1000, 21000, 1000)
]


@pytest.mark.parametrize("seeds", [pytest.param(range(120), id="0"), *SWEEP])
@torch.no_grad()
def test_no_fold_is_wrong(seeds, tmp_path, record_property):
    counts = sum((fold_by_every_route(seed, tmp_path) for seed in seeds), Counter())
    record_property("folded", dict(counts))
    assert len(counts) == 3
    assert min(counts.values()) > len(seeds) / 4
