"""Folding never changes what a graph computes, and folding again changes nothing."""

import math

import numpy as np
import pytest

from numbn import graph

from .onnx_models import Net, checked_fold, helper, onnx, random_inputs, run


class RandomNet(Net):
    """Grows by random steps. Lengths are few and small, so that axes are easy to confuse."""

    def __init__(self, seed):
        super().__init__(seed=seed)
        self.shapes = {self.input(2, 2, 3, 3): (2, 2, 3, 3)}
        self.weights = {}

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def grow(self):
        names = list(self.shapes)
        x = names[-1] if self.rng.random() < 0.85 else self.choose(*names)
        steps = [self.layer, self.any_norm, self.arithmetic] * 2
        steps += [self.clamp, self.concat, self.rearrange, self.residual, self.branches]
        step = self.choose(*steps, self.pool, self.pad, self.resize)
        y, shape = step(x, self.shapes[x])
        if math.prod(shape) <= 2000:
            self.shapes[y] = shape

    def weight(self, *shape):
        if shape not in self.weights or self.rng.random() < 0.5:
            self.weights[shape] = self.constant(self.rng.standard_normal(shape) / 2)
        return self.weights[shape]

    def factors(self, *shape):
        signs = self.choose([1], [1], [1, -1], [1, -1, 0])
        return self.rng.uniform(0.5, 1.5, shape) * self.rng.choice(signs, shape)

    def layer(self, x, shape):
        width = self.choose(1, 2, 3, 4)
        if len(shape) == 2 and self.choose(True, False):
            a, b = self.choose(0, 1), self.choose(0, 1)
            rows, inner = shape[::-1] if a else shape
            weight = self.weight(*((width, inner) if b else (inner, width)))
            bias = self.weight(*self.choose((), (width,), (rows, 1), (rows, width)))
            return self.op("Gemm", x, weight, bias, transA=a, transB=b, alpha=0.5), (rows, width)
        if len(shape) != 4 or self.rng.random() < 0.15:
            return self.op("MatMul", x, self.weight(shape[-1], width)), (*shape[:-1], width)

        batch, channels, *sizes = shape
        group, pad = self.choose(1, channels), self.choose(0, 0, 1)
        kernel = self.choose(1, min(2, *sizes))
        bias = self.choose([], [self.weight(group * width)])
        if self.rng.random() < 0.7:
            op, weight = "Conv", self.weight(group * width, channels // group, kernel, kernel)
            sizes = [size + 2 * pad - kernel + 1 for size in sizes]
        else:
            op, weight = "ConvTranspose", self.weight(channels, width, kernel, kernel)
            pad = min(pad, kernel - 1)
            sizes = [size - 2 * pad + kernel - 1 for size in sizes]
        y = self.op(op, x, weight, *bias, group=group, pads=[pad] * 4)
        return y, (batch, group * width, *sizes)

    def any_norm(self, x, shape):
        n = shape[1]
        parameters = self.factors(n), self.weight(n), self.weight(n), self.rng.uniform(0.5, 2, n)
        return self.op("BatchNormalization", x, *parameters), shape

    def arithmetic(self, x, shape):
        sizes = [1] * len(shape)
        for axis in self.choose([], [1], [1], [-1], [0], [-2], [1, -1]):
            sizes[axis] = shape[axis] if shape[axis] > 1 else self.choose(1, 2)
        while sizes and sizes[0] == 1 and self.choose(True, False):
            del sizes[0]
        op = self.choose("Add", "Sub", "Mul", "Div")
        constant = self.rng.uniform(1, 2, sizes) if op == "Div" else self.factors(*sizes)
        operands = (x, constant) if op == "Div" else self.choose((x, constant), (constant, x))
        return self.op(op, *operands), np.broadcast_shapes(shape, tuple(sizes))

    def clamp(self, x, shape):
        limits = self.choose(None, (0, 1), (0, 6), (-1, 1))
        return self.op("Clip", x, *limits) if limits else self.op("Relu", x), shape

    def concat(self, x, shape):
        axis = self.choose(1, 1, *range(len(shape)))
        candidates = [self.layer(name, self.shapes[name]) for name in list(self.shapes)[-3:]]
        parts = [(x, shape)] + [
            (name, other)
            for name, other in [*candidates, self.choose(*self.shapes.items())]
            if len(other) == len(shape) and np.delete(np.equal(other, shape), axis).all()
        ]
        size = sum(other[axis] for _, other in parts)
        y = self.op("Concat", *(name for name, _ in parts), axis=axis)
        return y, (*shape[:axis], size, *shape[axis + 1 :])

    def rearrange(self, x, shape):
        order = self.rng.permutation(len(shape)).tolist()
        shuffled = tuple(shape[axis] for axis in order)
        match self.choose("Identity", "Transpose", "Flatten", "Reshape"):
            case "Identity":
                return self.op("Identity", x), shape
            case "Transpose":
                return self.op("Transpose", x, perm=order), shuffled
            case "Flatten":
                return self.op("Flatten", x), (shape[0], math.prod(shape[1:]))
        target = self.choose(shuffled, (*shape, 1, 1)[:4], (math.prod(shape[:-1]), shape[-1]))
        return self.reshape(x, *target), target

    def residual(self, x, shape):
        others = [name for name, other in self.shapes.items() if other == shape]
        return self.op("Add", x, self.choose(*others)), shape

    def branches(self, x, shape):
        """A sum of layers, some with norms of their own, and maybe of a term that broadcasts."""
        op, terms = self.choose("Add", "Sub", "Sum", "Mean"), []
        for _ in range(2 if op in ("Add", "Sub") else self.choose(1, 2, 3)):
            width = self.choose(shape[1], shape[1], shape[1], 1) if terms else shape[1]
            if len(shape) == 2:
                y = self.op("Gemm", x, self.weight(shape[1], width))
            else:
                y = self.op("Conv", x, self.weight(width, shape[1], *[1] * (len(shape) - 2)))
            if self.rng.random() < 0.3:
                y, _ = self.any_norm(y, (shape[0], width))
            if width != shape[1] and op == "Mean":  # which onnxruntime does not broadcast
                continue
            terms.append(self.choose(*[y] * 8, x, *terms))
        return self.op(op, *terms), shape

    def pool(self, x, shape):
        if len(shape) != 4 or self.rng.random() < 0.3:
            axis = self.choose(-1, -1, *range(len(shape)))
            keep = self.choose(0, 1) if len(shape) > 2 else 1
            op, reduced = self.choose("ReduceMean", "ReduceMax"), np.zeros(shape)
            y = self.op(op, x, axes=[axis], keepdims=keep)
            return y, reduced.sum(axis, keepdims=bool(keep)).shape
        if min(shape[2:]) < 2 or self.rng.random() < 0.2:
            return self.op(self.choose("GlobalAveragePool", "GlobalMaxPool"), x), (*shape[:2], 1, 1)
        pad, op = self.choose(0, 1), self.choose("AveragePool", "MaxPool")
        counts = {"count_include_pad": self.choose(0, 1)} if op == "AveragePool" else {}
        y = self.op(op, x, kernel_shape=[2, 2], pads=[pad] * 4, **counts)
        return y, (*shape[:2], *(size + 2 * pad - 1 for size in shape[2:]))

    def pad(self, x, shape):
        axis = self.choose(-1, -1, *range(len(shape)))
        pads = np.zeros((2, len(shape)), np.int64)
        pads[:, axis] = self.choose((1, 1), (0, 1), (1, -1), (-1, 0)) if shape[axis] > 2 else 1
        mode = self.choose("constant", "edge", "reflect" if shape[axis] > 1 else "edge")
        value = self.choose([], [0], [2]) if mode == "constant" else []
        y = self.op("Pad", x, self.constant(pads.ravel(), np.int64), *value, mode=mode)
        return y, tuple((shape + pads.sum(0)).tolist())

    def resize(self, x, shape):
        mode = self.choose("nearest", "linear") if len(shape) == 4 else "nearest"
        scales = np.ones(len(shape))
        axis = self.choose(-1, -2) if mode == "linear" else self.choose(-1, *range(len(shape)))
        scales[axis] = self.choose(1.25, 1.5, 2)
        sizes = (shape * scales).astype(int)
        target = self.choose([scales], ["", self.constant(sizes, np.int64)])
        return self.op("Resize", x, "", *target, mode=mode), tuple(sizes.tolist())

    def finished(self):
        """Return the model, less the steps that led nowhere."""
        names = list(self.shapes)[1:]
        outputs = [name for name in names if name == names[-1] or self.rng.random() < 0.08]
        needed, live = set(outputs), []
        for node in reversed(self.nodes):
            if node.output[0] in needed:
                needed.update(node.input)
                live.append(node)
        self.nodes = live[::-1]
        model = self.model(*outputs)
        for move in self.choose([], [], [self.into_a_branch], [self.into_a_function] * 3):
            start = self.rng.integers(len(model.graph.node))
            part = slice(start, start + self.rng.integers(1, 6))
            nodes = [
                onnx.NodeProto.FromString(n.SerializeToString()) for n in model.graph.node[part]
            ]
            later = {name for node in model.graph.node[part.stop :] for name in node.input}
            results = [name for n in nodes for name in n.output if name in {*later, *outputs}]
            del model.graph.node[part], model.graph.value_info[:]
            model.graph.node.insert(start, move(model, nodes, results))
        return model

    def into_a_function(self, model, nodes, results):
        made = {"", *(name for node in nodes for name in node.output)}
        taken = sorted({name for node in nodes for name in node.input} - made)
        if not model.functions:
            model.opset_import.add(domain="my", version=1)
        name = f"f{len(model.functions)}"
        model.functions.append(
            helper.make_function("my", name, taken, results, nodes, model.opset_import)
        )
        return helper.make_node(name, taken, results, domain="my")

    def into_a_branch(self, model, nodes, results):
        for node in nodes:
            for names in (node.input, node.output):
                names[:] = [f"{name}_inside" if name in results else name for name in names]
        infos = [self.info(f"{name}_inside", None) for name in results]
        branch = helper.make_graph(nodes, "branch", [], infos)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), "flag"))
        return helper.make_node("If", ["flag"], results, then_branch=branch, else_branch=branch)


def random_model(seed, steps):
    net = RandomNet(seed)
    while len(net.shapes) <= steps:
        net.grow()
    return net.finished()


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(20_000), marks=pytest.mark.huge)])
def test_folding_keeps_the_outputs_and_reaches_a_fixed_point(seeds):
    reports = []
    for seed in seeds:
        print(seed)
        reports.append(checked_fold(random_model(seed, 2 + seed % 15), partial=seed % 2 == 1)[1])
    assert sum(len(report.folded) for report in reports) > len(seeds) / 3
    assert sum(len(report.kept) for report in reports) > len(seeds) / 3
    assert any(entry.partial for report in reports for entry in report.folded)


@pytest.mark.parametrize("partial", [False, True])
def test_every_value_that_keeps_its_name_keeps_its_contents(partial):
    def values(model, inputs):
        model = onnx.ModelProto.FromString(model.SerializeToString())
        names = [name for node in model.graph.node for name in node.output]
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        return dict(zip(names, run(model, inputs), strict=True))

    renamed = 0
    for seed in range(60):
        inputs = random_inputs(model := random_model(seed, 10))
        before, after = (values(m, inputs) for m in (model, graph.fold(model, partial=partial)[0]))
        renamed += sum(name.endswith("_folded") for name in after)
        for name in before.keys() & after.keys():
            tolerance = 1e-5 * max(np.abs(before[name]).max(), 1)
            np.testing.assert_allclose(after[name], before[name], 0, tolerance, err_msg=name)
    assert renamed >= 10
