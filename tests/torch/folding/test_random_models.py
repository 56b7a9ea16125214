"""Seeded random models, folded by every route and compared with themselves on other inputs.

Each model's methods are generated as source code. They branch on shapes and on an argument, mix
types, and meet large means.
"""

import copy
import linecache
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


# Each gives the last value `y` a new value of the same shape. `z` is an earlier one, `{a}` a layer
# and `{b}` a layer or a norm.
STEPS = {
    "sum": "y = {a}(y) + {b}(z)",
    "difference": "y = torch.sub({a}(y), {b}(z), alpha=2)",
    "sum in place": "y = {a}(y)\ny += {b}(z)",
    "broadcast": "y = {a}(y) + {b}(z).mean((2, 3), True)",
    "concat": "y = self.halve(self.wide(torch.cat([{a}(y), {b}(z)], 1)))",
    "residual": "y = y + z",
    "change": "z[:, :2].tanh_()",
    "relu": "y = y.relu()",
    "numbers": "y = y * 2 - 1",
    "transpose": "y = y.transpose(2, 3).contiguous().transpose(2, 3)",
    "linear": "y = self.fc(y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)",
    "channel pool": "y = functional.avg_pool3d(y, (3, 1, 1), 1, (1, 0, 0))",
    "weight": "y = y + {a}.weight.sum()",
    "shuffle": "y = y.reshape(-1, 4, 1, y.size(2) * y.size(3)).reshape(y.shape)",
    "odd size": "if y.shape[-1] % 2:\n    y = {b}(y)",
    "even size": "if y.shape[-1] % 2 == 0:\n    y = {b}(y)\nelse:\n    y = y.tanh()",
    "pad": "if y.size(2) % 2:\n    y = functional.pad(y, (1, 0))[..., :-1]",
    "argument": "y = {b}(y) if flag else y",
    "default": "if flag is not None:\n    y = y + {b}(z)",
    "early return": "if flag and y.size(0) > 2:\n    return [y]",
    "collect": "if flag:\n    extras.append(y)",
    "state": "self.last = y",
    "loop": "for _ in range(y.size(0) - 1):\n    y = {b}(y)",
    "some": "for step in [{a}, {b}][: y.size(0) - 1]:\n    y = step(y)",
    "pick": "y = ({a}, {b})[y.size(0) % 2](y)",
    "closure": "y = (lambda step: step(y))({b})",
    "attempt": "try:\n    y = {b}(y)\n    assert y.size(0) == 2\nexcept Exception:\n    y = -y",
    "setting": "if self.is_classifier:\n    y = {b}(y)",
    "narrow": "y = self.narrow(y.float()).double()",
}
HEAD = "y = self.head(functional.adaptive_avg_pool2d(y, 2).flatten(1))"


def method(name, steps, result):
    lines = ["extras, y, older, oldest = [], x, x, x"]
    for step, back in steps:
        lines += [
            f"z, oldest, older = {('y', 'older', 'oldest')[back]}, older, y",
            *step.split("\n"),
        ]
    lines.append(f"return [{result}, *extras]")
    return f"def {name}(self, x, flag=None):\n" + "".join(f"    {line}\n" for line in lines)


class RandomModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        self.parts, self.last = nn.ModuleList(), None
        made = {random_layer: [], random_norm: [], random_pool: []}

        def part(make):
            if not made[make] or rng.random() > 0.15:  # otherwise it is shared
                made[make].append(len(self.parts))
                self.parts.append(make(rng))
                return f"self.parts[{made[make][-1]}]"
            return f"self.parts[{rng.choice(made[make])}]"

        steps = []
        for _ in range(rng.randint(3, 9)):
            if rng.random() < 0.7:
                make = rng.choice([random_layer] * 3 + [random_norm] * 3 + [random_pool])
                step = f"y = {part(make)}({rng.choice('y' * 9 + 'z')})"
            else:
                step = rng.choice(list(STEPS.values()))
                a = part(random_layer) if "{a}" in step else None
                b = part(rng.choice([random_layer, random_norm])) if "{b}" in step else None
                step = step.format(a=a, b=b)
            steps.append((step, rng.randint(0, 2)))
        self.is_classifier = rng.random() < 0.3
        result = rng.choice(["y", "y", "y", "y, older", "y, oldest"])
        self.source = method("forward", steps + [(HEAD, 0)] * self.is_classifier, result)
        start, stop = sorted(rng.choices(range(len(steps) + 1), k=2))
        second = steps[rng.choice([0, start]) : stop] if rng.random() < 0.5 else []
        self.source += method("features", second, "y, self.last" if rng.random() < 0.2 else "y")

        if "self.wide" in self.source:
            self.wide, self.halve = nn.BatchNorm2d(2 * WIDTH), nn.Conv2d(2 * WIDTH, WIDTH, 1)
        if "self.fc" in self.source:
            self.fc = nn.Linear(WIDTH, WIDTH)
        if self.is_classifier:
            self.head = nn.Linear(4 * WIDTH, 2)
        first, *others = [self.parts[index] for index in made[random_layer]] or [None]
        for layer in others if rng.random() < 0.1 else ():
            if layer.weight.shape == first.weight.shape:
                layer.weight = first.weight
        randomize(self, rng)
        self.is_mixed = "self.narrow" in self.source
        if self.is_mixed:  # a float32 layer, and a norm that is float32 or widens the type
            norm = rng.choice([nn.BatchNorm2d, Frozen])(WIDTH)
            self.narrow = randomize(nn.Sequential(random_layer(rng), norm), rng).float()
            norm.to(torch.float64 if isinstance(norm, Frozen) else torch.float32)

        name = f"<random model {seed}>"
        linecache.cache[name] = len(self.source), None, self.source.splitlines(True), name
        methods = {}
        exec(
            compile(self.source, name, "exec"), {"torch": torch, "functional": functional}, methods
        )
        self.__class__ = type("RandomModel", (RandomModel,), methods)


def check_same(found, expected, model, what):
    assert len(found) == len(expected), what
    for a, b in zip(found, expected, strict=True):
        limit = (1e-4 if model.is_mixed else 1e-9) * (1 if b is None else 1 + float(b.abs().max()))
        assert_close(a, b, rtol=0, atol=limit, msg=f"{what}\n{model.source}")


def by_other_routes(model, seed, folder):
    """Return the model as `fold` gives it, if it can be traced, and as a plan does."""
    x, results, counts = noise(*EXAMPLE), {}, Counter()
    try:
        results["traced"], report = numbn.torch.fold(model, x)
        counts["traced"] = len(report.folded)
    except numbn.fold.FoldError as refusal:
        assert "cannot be traced" in str(refusal)  # noqa: PT017

    other = copy.deepcopy(model)  # whose norms neither shift nor have a negative scale
    for norm in norms_of(other).values():
        for name, tensor in norm.state_dict().items():
            tensor.fill_(name in ("weight", "running_var"))
    plan = numbn.torch.plan(other, x)
    counts["planned"] = len(plan["pairs"])
    if plan["pairs"]:
        # A file that keeps its norms cannot move a scale of zero alone.
        has_zeros = any(
            (n.weight == 0).any() for n in norms_of(model).values() if n.weight is not None
        )
        options = {"keep_norms": seed % 2 == 0 and not has_zeros, "force": True}
        torch.save(model.state_dict(), folder / "model.pt")
        numbn.fold.file(folder / "model.pt", folder / "folded.pt", plan, **options)
        results["planned"] = numbn.torch.load_folded(other, folder / "folded.pt")
    return results, counts


def fold_and_compare(seed, folder=None):
    """Return how many norms each route folded. Without a `folder`, only fold in place."""
    model = RandomModel(seed)
    results, counts = by_other_routes(model, seed, folder) if folder else ({}, Counter())
    in_place = results["in place"] = copy.deepcopy(model)
    counts["in place"] = len(numbn.torch.fold_in_place(in_place, noise(*EXAMPLE)).folded)
    if counts["in place"]:
        try:
            stock = copy.deepcopy(model)
            stock.load_state_dict(in_place.state_dict(), strict=False)
            results["saved"], counts["saved"] = stock, counts["in place"]
        except RuntimeError as refusal:
            assert "size mismatch" in str(refusal)  # noqa: PT017
    elif not folder:
        return counts

    for shape in (EXAMPLE, OTHER):
        x = noise(*shape, seed=1)
        for name, flag in (("forward", None), ("features", None), ("forward", 1), ("features", 1)):
            expected = getattr(model, name)(x.clone(), flag)
            for route, result in results.items():
                what = f"seed {seed}, {route}, {name}({shape}, {flag})"
                if route != "traced":
                    check_same(getattr(result, name)(x.clone(), flag), expected, model, what)
                elif (name, flag) == ("forward", None):
                    check_same(result(x.clone()), expected, model, what)
    return counts


def fold_raw_readings(seed):
    """A norm of readings with a large mean comes before a layer of a half type."""
    rng = random.Random(seed)
    mean, dtype = rng.choice([0, 1, 5, 37, 300]), rng.choice([torch.float16, torch.bfloat16])
    model = randomize(nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 8)), rng)
    model[0].running_mean.fill_(mean)
    x = (mean + noise(64, 16, seed=seed)).to(dtype)
    truth = copy.deepcopy(model.to(dtype)).double()(x.double())
    report = numbn.torch.fold_in_place(model, x)
    assert (model(x) - truth).abs().max() < 4 * torch.finfo(dtype).eps * truth.abs().max(), seed
    return Counter(readings=len(report.folded))


@pytest.mark.parametrize("count", [120, pytest.param(20_000, marks=pytest.mark.huge)])
@torch.no_grad()
def test_no_fold_is_wrong(count, tmp_path, record_property):
    """Every model is folded in place. The first 20, and one in 21 after them, take every route."""
    seeds = range(count)
    counts = Counter()
    for seed in seeds:
        counts += fold_and_compare(seed, tmp_path if seed < 20 or seed % 21 == 0 else None)
        if seed % 10 == 0:
            counts += fold_raw_readings(seed)
    record_property("folded", dict(counts))
    assert counts.keys() == {"in place", "saved", "traced", "planned", "readings"}
    assert counts["saved"] > len(seeds) / 4
