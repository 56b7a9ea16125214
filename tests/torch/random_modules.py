"""A seeded writer of small modules whose `forward` is ordinary Python.

Nothing is written that changes, unnoticed by autograd, a tensor that it has saved: neither through
`.data` or NumPy, nor by training a norm between a call in evaluation and its backward pass. The
gradient of `torch.nn`'s model is then that of no function, and cannot be a reference.
"""

import random

HEADER = """
import torch
from torch import nn
from torch.nn import functional as F


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3 / 9

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].square() / 3


class NormAct(nn.BatchNorm1d):
    def __init__(self, act, **options):
        super().__init__(4, **options)
        self.drop, self.act = nn.Identity(), act

    def forward(self, x):
        x = super().forward(x)
        x = self.drop(x)
        return self.act(x)
"""
MODULES = ["nn.ReLU()", "nn.ReLU(True)", "nn.ReLU6()", "nn.LeakyReLU(0.2, True)", "nn.SiLU()"]
MODULES += ["nn.GELU()", "nn.GELU('tanh')", "nn.Hardswish()", "nn.Tanh()", "nn.Identity()"]
OPTIONS = ["", "", "", "affine=False", "momentum=None", "track_running_stats=False", "eps=0.1"]
ACTIVATIONS = ["self.act0({})", "self.act1({})", "F.relu({})", "F.relu({}, inplace=True)"]
ACTIVATIONS += ["{}.relu()", "{}.relu_()", "F.silu({})", "F.leaky_relu({}, -0.5)", "torch.tanh({})"]
NORMS = ["self.bn0({})", "self.bn1({})", "self.bns[1]({})", "self.bn0(self.conv({}))"]

# In these, `t` is the variable that is written, and `u` and `v` may be any, `t` included. `N` and
# `M` are calls of a norm on them, and `A` is an activation of what is in its brackets.
SITES = [
    "{t} = A[{N}]",
    "{t} = A[A[{N}]]",
    "{t} = {N}; {t} = A[{t}]",
    "{t} = {N}; {t} = self.drop({t}); {t} = A[{t}]",
    "{w} = {N}; {t} = A[{w}]",
    "{t} = {N}; {v} = A[{t}]",
    "{t} = {N}\nif self.act1 is not None: {t} = self.act1({t})",
    "{t} = self.seq({u})",
    "{t} = self.own({u})",
    "{t} = self.helper({u})",
    "for norm in self.bns: {t} = A[norm({t})]",
    "{t} = sum(A[norm({u})] for norm in self.bns)",
    "{t} = A[{N} + {v}]",
    "{t} = {N}; {t} += {M}; {t} = A[{t}]",
    "{t} = A[{w} := {N}] * {w}",
    "{w} = {N}; self.kept = {w}; {t} = A[{w}] + self.kept",
    "{w} = {N}; read = lambda: {w}; {t} = A[{w}]; {t} = {t} + read()",
    "{t} = {N}; {t}.mul_(2); {t} = A[{t}]",
    "{t} = {N}; {t}[0].neg_(); {t} = A[{t}]",
    "{t} = {N}; {t}.data.clamp_(-1, 1); {t} = self.conv(A[{t}])",
    "{t} = {N}; {t}.detach().numpy()[1] *= -1; {t} = self.conv({t})",
    "{t} = F.silu({N}); {t}.data.mul_(3).round_(); {t} = self.conv({t})",
    "{t} = A[{N}]; {t}.data = {t}.data.flip(0); {t} = self.conv({t})",
    "{t} = {N}; self.memory.data = {t}.detach().clone(); {t} = A[{t}] + self.memory",
    "{t} = {N}; {t} = A[{t}] * (2 if type({t}) is torch.Tensor else 1)",
    "{t} = {N}\nif {t}.requires_grad: {t}.register_hook(torch.neg)\n{t} = A[{t}]",
    "{t} = Cube.apply(A[{N}])",
    "with torch.no_grad(): {w} = A[{N}]\n{t} = {v} + {w}",
    "try: {t} = {N}; {t} = A[{t}]; self.missing\nexcept AttributeError: {t} = {t}.cos()",
]
OTHERS = [
    "{t} = self.conv({u})",
    "{t} = {u} * {v}.cos()",
    "{t} = {u}.flip(0) + {v}",
    "{t} = {u}.mT.contiguous().mT",
    "{t} = {u}.reshape(-1).view_as({v}) * {v}.sin()",
    "{t} = torch.cat([{u}[:, 2:] * {v}[:, :2], {v}[:, :2].square()], 1)",
    "{t} = {u}.detach() * {v}.sin()",
    "{t} = {u}; {t}.add_(1)",
    "{t} = A[{u}]",
    "self.act0, self.act1 = self.act1 or nn.SiLU(), self.act0; self.flag = not self.flag",
    "self.bn1.eval()",
]
CONDITIONS = ["self.flag", "self.training", "{u}.sum() > 0.1", "torch.is_grad_enabled()"]
# What is done to the model after `convert`.
CHANGES = [
    "self.bn0.register_forward_hook(lambda m, x, y: y * 2)",
    "self.bn1.register_forward_pre_hook(lambda m, x: x[0].cos())",
    "self.act0.register_forward_pre_hook(lambda m, x: x[0] - 1)",
    "self.drop.register_forward_hook(lambda m, x, y: -y)",
    "self.seq[1].register_forward_hook(lambda m, x, y: y + 1)",
    "self.seq.insert(2, nn.Tanh())",
    "self.own.act = nn.ReLU6()",
    "self.act0 = nn.Softplus()",
    "self.act1.forward = torch.sin",
    "self.bn1 = self.bn0",
    "self.bn0.eval().requires_grad_(False)",
    "self.bns.eval().requires_grad_(False)",
    "self.seq.eval()",
    "self.flag = True",
]


def statement(rng, number):
    t, u, v = rng.choices("abc", k=3)
    names = {"t": t, "u": u, "v": v, "w": f"w{number}"}
    names |= {"N": rng.choice(NORMS).format(u), "M": rng.choice(NORMS).format(v)}
    text = rng.choice(SITES if rng.random() < 0.7 else OTHERS).format(**names)
    while (start := text.rfind("A[")) >= 0:
        end = next(
            at + 1
            for at in range(start + 2, len(text))
            if text.count("[", start, at + 1) == text.count("]", start, at + 1)
        )
        activated = rng.choice(ACTIVATIONS).format(f"({text[start + 2 : end - 1]})")
        text = text[:start] + activated + text[end:]
    lines = text.split("\n")
    if rng.random() < 0.2:
        condition = rng.choice(CONDITIONS).format(**names)
        return [f"if {condition}:", *(f"    {line}" for line in lines)]
    return lines


def source_of(seed):
    """Return a file that defines `Model`, whose method `change` is to be called after `convert`."""
    rng = random.Random(seed)

    def norm():
        return f"nn.BatchNorm1d(4, {rng.choice(OPTIONS)})"

    def act():
        return rng.choice(MODULES)

    methods = {
        "__init__(self)": [
            "super().__init__()",
            "self.conv, self.flag = nn.Conv1d(4, 4, 1), False",
            f"self.bn0, self.bn1 = {norm()}, {norm()}",
            f"self.bns = nn.ModuleList([{norm()}, {norm()}])",
            f"self.act0, self.act1 = {act()}, {act()}",
            f"self.drop = nn.Dropout({rng.choice([0, 0.3])})",
            f"self.seq = nn.Sequential(self.conv, {rng.choice([norm(), 'self.bn0'])}, {act()})",
            f"self.own = NormAct({act()}, {rng.choice(OPTIONS)})",
            "self.register_buffer('memory', torch.zeros(5, 4, 3))",
        ],
        "change(self)": ["pass", *rng.sample(CHANGES, rng.choice([0, 0, 1, 2]))],
        "helper(self, x)": ["x = self.bn1(x)", f"return {rng.choice(ACTIVATIONS).format('x')}"],
        "forward(self, x)": [
            "a, b, c = self.conv(x), x.sin(), 2 * x",
            *(line for number in range(rng.randint(2, 5)) for line in statement(rng, number)),
            "return a * b.cos() + c",
        ],
    }
    lines = [HEADER, "class Model(nn.Module):"]
    for signature, body in methods.items():
        lines += [f"    def {signature}:", *(f"        {line}" for line in body)]
    return "\n".join(lines) + "\n"
