"""Folding a model itself. Each result is compared with the original, on other inputs and sizes."""

import copy
import cProfile
import functools
import pickle
import pstats

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.nn.utils import parametrizations, prune  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import numbn.graph  # noqa: E402
import numbn.torch  # noqa: E402
from numbn.fold import FoldError  # noqa: E402
from numbn.torch import fold_in_place  # noqa: E402

from ...folding.checkpoints.models import randomized  # noqa: E402
from .. import architectures  # noqa: E402
from .models import (  # noqa: E402
    IMAGES,
    Frozen,
    Net,
    NormAct,
    ResNet18,
    RunningNorms,
    conv,
    noise,
    norm,
    norms_of,
    snapshot,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")


def checked(model, shape=IMAGES, other=None, prepare=randomized):
    original, x = copy.deepcopy(prepare(model)), noise(*shape)
    report = fold_in_place(model, x)
    assert torch.equal(x, noise(*shape))
    assert norms_of(model).keys() == norms_of(original).keys() - {e.norm for e in report.folded}
    for size in (shape, other or (3, *shape[1:])):
        x = noise(*size, seed=1)
        assert_close(model(x.clone()), original(x.clone()), rtol=1e-9, atol=1e-9)
    return report


def folds(model, shape=IMAGES, other=None):
    report = checked(model, shape, other)
    assert report.folded
    assert not report.kept
    with RunningNorms() as running:
        model(noise(*shape))
    assert not running.count
    return report


def keeps(model, reason, **options):
    report = checked(model, **options)
    assert not report.folded
    assert reason in report.kept[0].reason


def pair(function, **more):
    return Net(function, **{"c": conv(bias=False), "bn": norm()} | more)


class TestTheModel:
    def test_it_keeps_its_class_and_its_modules(self):
        model = ResNet18(width=2)
        modules = list(model.modules())
        report = folds(model, (1, 3, 32, 32), (2, 3, 48, 40))
        assert isinstance(report, numbn.graph.Report)
        assert str(report).splitlines()[0] == "folded 'bn1' into 'conv1'"
        assert list(model.modules()) == modules
        assert type(model.bn1) is nn.Identity
        assert not any("bn" in key or "downsample.1" in key for key, _ in model.named_parameters())
        assert not any(module.training for module in model.modules())
        assert b"numbn" not in pickle.dumps(model)
        assert not fold_in_place(model, noise(1, 3, 32, 32)).folded

    @pytest.mark.parametrize("kind", ["plain", "own", "frozen", "timm", "numbn"])
    def test_it_can_be_copied_pickled_scripted_compiled_and_exported(self, kind):
        kinds = {"plain": nn.BatchNorm2d, "own": NormAct, "frozen": Frozen}
        kinds["numbn"] = numbn.torch.BatchNorm2d
        layer = kinds.get(kind) or architectures.timm().layers.BatchNormAct2d
        model, x = nn.Sequential(conv(bias=False), layer(4)), noise(*IMAGES)
        folds(model)
        for result in (
            copy.deepcopy(model),
            pickle.loads(pickle.dumps(model)),
            torch.jit.script(model),
            torch.compile(model, backend="eager", fullgraph=True),
            torch.export.export(model, (x,)).module(),
        ):
            assert_close(result(x), model(x))

    def test_branches_and_keywords_are_followed(self):
        class Branching(nn.Sequential):
            def forward(self, *, model, args):
                return super().forward(model) if model.abs().sum() > 0 and args else model

        model, x = randomized(Branching(conv(), norm())), noise(*IMAGES)
        expected = model(model=x, args=True)
        report = fold_in_place(model, model=x, args=False)
        assert str(report.kept[0]) == "kept '1': the example did not reach it"
        assert fold_in_place(model, model=x, args=True).folded
        assert_close(model(model=x, args=True), expected)

    def test_a_list_that_also_holds_the_norm_loses_it_too(self):
        bn = norm()
        folds(pair(lambda m, x: m.steps[0](m.c(x)), bn=bn, steps=[bn]))

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
    def test_weights_keep_their_type_order_and_frozenness(self, dtype):
        model = randomized(nn.Sequential(conv(kernel_size=3, bias=False), norm()))
        model.to(dtype, memory_format=torch.channels_last).requires_grad_(False)
        fold_in_place(model, noise(*IMAGES).to(dtype))
        weight, bias = model.parameters()
        assert (weight.dtype, bias.dtype, weight.stride()) == (dtype, dtype, (36, 1, 12, 4))
        assert not any(p.requires_grad for p in (weight, bias))

    def test_inference_mode_may_be_on_outside_or_inside(self):
        folds(pair(torch.inference_mode()(lambda m, x: m.bn(m.c(x)))))
        with torch.inference_mode():
            folds(nn.Sequential(conv(), norm()))

    def test_a_view_still_finds_the_strides_that_the_norm_gave(self):
        parts = {"fc": nn.Linear(4, 4), "bn": nn.BatchNorm1d(4)}
        folds(Net(lambda m, x: m.bn(m.fc(x).transpose(1, 2)).relu().view(-1), **parts), (4, 4, 4))

    @pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    def test_it_stays_on_its_device(self):
        model = randomized(nn.Sequential(conv(bias=False), Frozen(4))).cuda()
        expected = model(x := noise(*IMAGES).cuda())
        assert fold_in_place(model, x).folded
        assert_close(model(x), expected)


class Residual(nn.BatchNorm2d):
    def forward(self, x, residual=None):
        y = super().forward(x)
        if residual is not None:
            y += residual
        return y.relu()


class TestWhatElseANormDoes:
    def test_timm_s_activation_keeps_its_name_and_parameters(self):
        layer = architectures.timm().layers.BatchNormAct2d(4, act_layer="prelu")
        folds(model := nn.Sequential(conv(), layer))
        assert list(dict(model.named_parameters())) == ["0.weight", "0.bias", "1.act.weight"]

    def test_a_synchronized_norm_with_an_activation_folds(self):
        timm = architectures.timm()
        folds(
            timm.layers.convert_sync_batchnorm(nn.Sequential(conv(), timm.layers.BatchNormAct2d(4)))
        )

    def test_an_optional_residual_stays_as_the_example_used_it(self):
        folds(pair(lambda m, x: m.bn(m.c(x), residual=x), bn=Residual(4)))
        folds(model := pair(lambda m, x: m.bn(m.c(x), None), bn=Residual(4)))
        with pytest.raises(AssertionError, match="folded for residual=None only"):
            model.bn(noise(*IMAGES), noise(*IMAGES))
        keeps(pair(lambda m, x: m.bn(m.c(x)) + m.bn(m.c(x), x), bn=Residual(4)), "calls differ")

    def test_a_norm_that_transposes_around_itself_folds(self):
        class LastAxis(nn.BatchNorm1d):
            def forward(self, x):
                return super().forward(x.transpose(1, 2)).transpose(1, 2)

        folds(nn.Sequential(nn.Linear(4, 4), LastAxis(4)), (4, 4, 4), (2, 7, 4))

    @pytest.mark.parametrize(
        ("forward", "reason"),
        [
            (lambda m, x: Frozen.forward(m, x) if x.sum() else x, "cannot be traced"),
            (lambda m, x: Frozen.forward(m, x) * m.weight[:, None, None], "as a batch norm does"),
            (lambda m, x: Frozen.forward(m, x.transpose(1, 2)), "another axis"),
            (lambda m, x: (x - m.running_mean) * m.running_var.rsqrt(), "as a batch norm does"),
            (lambda m, x: (Frozen.forward(m, x), m.bias.size(0)), "more than normalizing"),
            (lambda m, x: vars(m).update(y=Frozen.forward(m, x)) or m.y, "keeps values"),
        ],
    )
    def test_one_that_is_more_than_a_norm_and_a_rest_stays(self, forward, reason):
        kind = type("Odd", (Frozen,), {"forward": forward})
        keeps(nn.Sequential(conv(), kind(4)), reason)

    def test_a_norm_that_computes_its_gamma_stays(self):
        class Doubled(nn.BatchNorm2d):
            weight = property(lambda self: self.__getattr__("weight") * 2)

        bn = norm()
        bn.__class__ = Doubled
        keeps(nn.Sequential(conv(), bn), "computed by a property")

    def test_a_frozen_norm_that_broadcasts_its_input_stays(self):
        keeps(nn.Sequential(nn.Conv2d(4, 1, 1), Frozen(4)), "no plain batch norm")

    def test_a_converted_model_folds(self):
        folds(numbn.torch.convert(nn.Sequential(conv(), norm(), conv(), NormAct(4))))


class TestSharing:
    def test_a_pair_that_is_called_twice_folds_once(self):
        report = folds(pair(lambda m, x: m.bn(m.c(m.bn(m.c(x)).relu()))))
        assert list(map(str, report.folded)) == ["folded 'bn' into 'c'"]

    def test_a_norm_before_one_of_the_calls_does_not_spoil_that(self):
        report = checked(pair(lambda m, x: m.bn(m.c(m.bn(m.c(m.first(x))).relu())), first=norm()))
        assert list(map(str, report.folded)) == ["folded 'bn' into 'c'"]
        assert str(report.kept[0]) == "kept 'first': only some calls of 'c' would take it"

    def test_one_norm_folds_into_two_layers(self):
        report = folds(pair(lambda m, x: m.bn(m.c(x)) * m.bn(m.d(x)), d=conv()))
        assert report.folded[0].into == ("c", "d")

    @pytest.mark.parametrize(
        "function",
        [
            lambda m, x: m.bn(m.c(x)) * m.c(x),
            lambda m, x: m.bn(m.c(x)) * m.bn(x),
            lambda m, x: m.bn(m.c(x)) * m.other(m.c(x)),
            lambda m, x: m.bn(m.c(x)) * functional.conv2d(x, m.c.weight, m.c.bias),
        ],
    )
    def test_calls_that_disagree_stay(self, function):
        keeps(pair(function, other=norm()), "called 2 times")

    def test_a_tied_weight_stays(self):
        model = pair(lambda m, x: m.bn(m.c(x)), d=conv())
        model.d.weight = model.c.weight
        keeps(model, "its weight is tied to 'd.weight'")

    @pytest.mark.parametrize("name", ["c.weight", "bn.weight", "bn.running_var"])
    def test_a_tensor_that_something_else_reads_stays(self, name):
        owner, _, own = name.partition(".")
        keeps(pair(lambda m, x: m.bn(m.c(x)) + getattr(getattr(m, owner), own).sum()), "also read")

    def test_a_layer_that_a_closure_calls_stays(self):
        c = conv()
        keeps(pair(lambda m, x: m.bn(m.c(x)) * c(x), c=c), "do not fold alike")

    def test_a_weight_that_forward_finds_elsewhere_stays(self):
        c = conv()
        model = pair(lambda m, x: m.bn(functional.conv2d(x, *m.arrays)), c=c)
        model.arrays = [c.weight, c.bias]
        keeps(model, "as they are")


class TestGuards:
    @pytest.mark.parametrize(
        "keep", [lambda m, y: setattr(m, "y", y), lambda m, y: m.seen.append(y)]
    )
    def test_a_value_that_the_model_keeps_stays(self, keep):
        def forward(m, x):
            keep(m, y := m.c(x))
            return m.bn(y)

        keeps(pair(forward, seen=[]), "more than once")

    def test_a_value_in_an_output_of_any_class_stays(self):
        model = randomized(pair(lambda m, x: slice(y := m.c(x), m.bn(y))))
        assert "more than once" in fold_in_place(model, noise(*IMAGES)).kept[0].reason

    def test_a_cache_that_the_first_run_fills_is_no_difference(self):
        ramp = functools.cache(torch.arange)
        model = randomized(pair(lambda m, x: m.bn(m.c(x)) + ramp(4).sin()))
        assert fold_in_place(model, noise(*IMAGES)).folded

    @pytest.mark.parametrize(
        "read",
        [
            lambda y: y.detach().numpy().sum(),
            lambda y: y.data,
            lambda y: y.tolist()[0][0][0][0],
            lambda y: torch.jit.CompilationUnit("def f(y):\n  return y * 2\n").f(y),
            lambda y: torch.ops.aten.tanh(y),
        ],
    )
    def test_a_second_reader_is_seen_however_it_reads(self, read):
        keeps(pair(lambda m, x: m.bn(y := m.c(x)) * read(y)), "more than once")

    @pytest.mark.parametrize("name", ["c", "bn"])
    def test_a_hook_on_the_layer_or_the_norm_keeps_them(self, name):
        model = pair(lambda m, x: m.bn(m.c(x)))
        getattr(model, name).register_forward_hook(lambda *_: None)
        keeps(model, "has hooks")

    def test_a_hook_around_them_counts_for_what_it_does(self):
        model = nn.Sequential(nn.Sequential(conv(), norm()))
        model[0].register_forward_hook(lambda module, args, y: y.square())
        folds(model)
        model = nn.Sequential(nn.Sequential(conv()), norm())
        model[0].register_forward_hook(lambda module, args, y: vars(module).update(y=y))
        keeps(model, "has hooks")

    def test_a_layer_that_transforms_its_weight_stays(self):
        class Standardized(nn.Conv2d):
            def _conv_forward(self, x, weight, bias):
                return super()._conv_forward(x, weight / weight.std(), bias)

        keeps(nn.Sequential(Standardized(4, 4, 1), norm()), "as they are")
        keeps(nn.Sequential(parametrizations.weight_norm(conv()), norm()), "parametrized")

    @pytest.mark.parametrize("order", [1, -1])
    def test_a_pruned_layer_folds_and_its_zeros_stay(self, order):
        layer, x = conv(bias=False), noise(*IMAGES)
        model = randomized(nn.Sequential(*[layer, norm()][::order]))
        prune.l1_unstructured(layer, "weight", 0.5)
        layer.weight_orig.data.mul_(2)  # as a step of training does, after the last call
        expected, zeros = model(x), layer.weight == 0
        assert fold_in_place(model, x).folded
        assert torch.equal(layer.weight == 0, zeros)
        assert_close(model(x), expected)
        prune.remove(layer, "weight")
        assert zeros.sum() == 8
        assert torch.equal(layer.weight == 0, zeros)
        assert_close(model(x), expected)

    @pytest.mark.parametrize(("index", "reason"), [(0, "bias is pruned"), (1, "prune.remove")])
    def test_a_pruned_bias_or_norm_is_named(self, index, reason):
        model = randomized(nn.Sequential(conv(), norm()))
        prune.l1_unstructured(model[index], "bias", 0.5)
        assert reason in fold_in_place(model, noise(*IMAGES)).kept[0].reason

    def test_an_exported_program_is_told_to_fold_first(self):
        x = noise(*IMAGES)
        program = torch.export.export(randomized(nn.Sequential(conv(), norm())), (x,))
        assert "fold before exporting" in fold_in_place(program.module(), x).kept[0].reason
        with pytest.raises(FoldError, match="fold before exporting"):
            fold_in_place(program, x)

    def test_a_layer_that_would_ignore_a_bias_stays_and_the_others_fold(self):
        class Unbiased(nn.Conv2d):
            def forward(self, x):
                return functional.conv2d(x, self.weight)

        layers = Unbiased(4, 4, 1, bias=False), norm(), nn.ReLU(), conv(), norm()
        report = checked(nn.Sequential(*layers))
        assert [entry.norm for entry in report.folded] == ["4"]
        assert "as they are" in report.kept[0].reason

    @pytest.mark.parametrize(
        "function",
        [
            lambda m, x: m.c(functional.pad(m.bn(x), [x.size(3) % 2, 0])),
            lambda m, x: functional.conv2d(m.bn(x), m.c.weight, m.c.bias, padding=x.size(3) % 2),
            lambda m, x: m.c(functional.avg_pool2d(m.bn(x), 2, padding=x.size(3) % 2)),
        ],
    )
    def test_a_padding_that_is_zero_for_the_example_alone_counts(self, function):
        keeps(pair(function), "the shift cannot move", other=(2, 4, 5, 5))

    def test_arithmetic_in_a_forward_is_in_the_way(self):
        keeps(pair(lambda m, x: m.bn(m.c(x) * 2)), "mul 'mul' is no layer")

    def test_a_norm_that_is_a_function_stays(self):
        def forward(m, x):
            return functional.batch_norm(m.c(x), m.bn.running_mean, m.bn.running_var)

        keeps(pair(forward), "cannot be changed")

    def test_a_model_in_training_mode_is_left_as_it_was(self):
        model = randomized(nn.Sequential(conv(), norm(), nn.Dropout())).train()
        before, state = snapshot(model), torch.get_rng_state()
        assert "model.eval()" in fold_in_place(model, noise(*IMAGES)).kept[0].reason
        assert snapshot(model) == before
        assert torch.equal(torch.get_rng_state(), state)

    def test_a_norm_without_running_statistics_stays(self):
        keeps(nn.Sequential(conv(), norm(track_running_stats=False)), "no running statistics")

    @pytest.mark.parametrize("compiled", [torch.jit.script, torch.compile])
    def test_compiled_code_is_not_changed(self, compiled):
        inner = compiled(randomized(nn.Sequential(conv(), norm())))
        report = fold_in_place(nn.Sequential(inner), noise(*IMAGES))
        assert not report.folded
        assert "inside '0', which is compiled" in report.kept[0].reason
        with pytest.raises(FoldError, match="fold before compiling"):
            fold_in_place(inner, noise(*IMAGES))

    @pytest.mark.parametrize(
        ("function", "reason"),
        [
            (lambda m, x: m.bn._check_input_dim(x) or m.bn(m.c(x)), "its _check_input_dim"),
            (lambda m, x: m.bn(m.c(x)) * isinstance(m.bn, nn.BatchNorm2d), "its __class__"),
            (lambda m, x: m.bn(m.c(x)) + m.bn.eps, "its eps"),
            (lambda m, x: m.bn(m.c(-x if m.c.bias is None else x)), "its bias is also read"),
        ],
    )
    def test_code_that_would_notice_the_fold_keeps_the_norm(self, function, reason):
        keeps(pair(function), reason)

    def test_after_an_error_the_model_is_as_it_was(self):
        model = randomized(pair(lambda m, x: m.bn(m.c(x[0, 0]))))
        before = snapshot(model)
        with pytest.raises(FoldError, match="fails on the example inputs"):
            fold_in_place(model, noise(*IMAGES))
        assert snapshot(model) == before

    @pytest.mark.parametrize("function", [fold_in_place, numbn.torch.plan])
    def test_bad_arguments_are_named(self, function):
        with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
            function({})
        with pytest.raises(TypeError, match="example inputs do not fit"):
            function(conv(), y=1)
        with pytest.raises(FoldError, match="meta device"):
            function(conv(device="meta"), torch.ones(3))


@pytest.mark.parametrize("route", ["copy", "in place"])
class TestSumsPoolsAndPads:
    def report(self, route, model, prepare=randomized):
        if route == "in place":
            return checked(model, other=(3, 4, 6, 8), prepare=prepare)
        folded, report = numbn.torch.fold(prepare(model), noise(*IMAGES))
        assert_close(folded(noise(3, 4, 6, 8)), model(noise(3, 4, 6, 8)), rtol=1e-9, atol=1e-9)
        return report

    @pytest.mark.parametrize(
        "join",
        [
            lambda a, b: a + b,
            lambda a, b: a - b,
            lambda a, b: torch.add(a, b, alpha=3),
            lambda a, b: a.__iadd__(b),
        ],
    )
    def test_a_norm_folds_into_a_sum_of_layers(self, route, join):
        report = self.report(route, pair(lambda m, x: m.bn(join(m.c(x), m.d(x))), d=conv()))
        assert report.folded[0].into == ("c", "d")

    @pytest.mark.parametrize(
        ("between", "reason"),
        [
            (nn.AvgPool2d(3, 2, ceil_mode=True), None),
            (nn.AvgPool2d(3, 1, 1, count_include_pad=False), None),
            (nn.AdaptiveAvgPool2d(3), None),
            (nn.Upsample(scale_factor=1.5, mode="bilinear"), None),
            (nn.Upsample(scale_factor=1.5, mode="bicubic"), None),
            (nn.UpsamplingNearest2d(scale_factor=2), None),
            (nn.ReflectionPad2d(1), None),
            (Net(lambda m, x: functional.pad(x, (1, 0, 0, 2), "replicate")), None),
            (Net(lambda m, x: functional.avg_pool2d(x, x.size(2))), None),
            (Net(lambda m, x: x.mean(-1, keepdim=True)), None),
            (nn.AvgPool2d(3, 1, 1), "the shift cannot move"),
            (nn.AvgPool2d(2, divisor_override=3), "the shift cannot move"),
            (nn.ZeroPad2d(1), "the shift cannot move"),
            (Net(lambda m, x: x.sum(-1, True)), "the shift cannot move"),
            (nn.ConstantPad2d(1, 2.0), "constant other than zero"),
            (nn.MaxPool2d(2), "negative"),
            (nn.AdaptiveMaxPool2d(2), "negative"),
            (Net(lambda m, x: x.amax(-1, True)), "negative"),
            (nn.AvgPool3d((3, 1, 1), 1, (1, 0, 0), count_include_pad=False), "channels"),
        ],
    )
    @pytest.mark.parametrize("order", [1, -1])
    def test_a_norm_passes_an_average_in_either_direction(self, route, between, reason, order):
        def with_both_signs(model):
            norms_of(randomized(model)).popitem()[1].weight.data[:2] = torch.tensor([-1, 1])
            return model

        model = nn.Sequential(*[conv(), between, norm()][::order])
        report = self.report(route, model, with_both_signs)
        assert reason in report.kept[0].reason if reason else report.folded

    def test_a_positive_scale_passes_a_maximum(self, route):
        def positive(model):
            randomized(model)[2].weight.data.abs_()
            return model

        assert self.report(
            route, nn.Sequential(conv(), nn.MaxPool2d(3, 2, 1), norm()), positive
        ).folded

    def test_a_norm_passes_a_global_pool_into_a_classifier(self, route):
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
        assert self.report(route, nn.Sequential(norm(), *head)).folded
        assert self.report(route, pair(lambda m, x: m.c(m.bn(x).mean((2, 3))), c=head[2])).folded


@pytest.mark.parametrize("function", [fold_in_place, numbn.torch.plan])
def test_ten_times_the_layers_make_at_most_twelve_times_the_calls(function):
    def calls(blocks):
        shared, layers = conv(), []
        for _ in range(blocks):
            layers += [conv(), norm(), nn.ReLU(inplace=True), shared, norm(), nn.ReLU()]
        model, profile = nn.Sequential(*layers).double().eval(), cProfile.Profile()
        for index, module in enumerate(norms_of(model).values()):
            module.bias.data.fill_(index)
        profile.runcall(function, model, noise(*IMAGES))
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(40) <= 12 * calls(4)
