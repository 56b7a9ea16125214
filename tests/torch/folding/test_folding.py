"""Folding live models. Each result is compared with the original, on other inputs and sizes."""

import copy
import pickle
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.nn.utils import parametrizations, prune  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import numbn.torch  # noqa: E402
from numbn.fold import FoldError  # noqa: E402
from numbn.torch import fold  # noqa: E402

from ...folding.checkpoints.models import randomized  # noqa: E402
from .. import architectures  # noqa: E402
from .models import (  # noqa: E402
    IMAGES,
    Frozen,
    Net,
    NormAct,
    ResNet18,
    conv,
    noise,
    norm,
    norms_of,
    snapshot,
    trained_resnet_18,
)


def checked(model, shape=IMAGES, *, prepare=randomized):
    """Fold, and check that the model is as it was and that every copy of the result equals it."""
    model = prepare(model)
    before, x = snapshot(model), noise(*shape)
    folded, report = fold(model, x)
    assert snapshot(model) == before
    assert torch.equal(x, noise(*shape))
    for batch in (shape[0], 3):
        x = noise(batch, *shape[1:], seed=1)
        for result in (copy.deepcopy(folded), folded) if batch == shape[0] else [folded]:
            assert_close(result(x.clone()), copy.deepcopy(model)(x.clone()), rtol=1e-9, atol=1e-9)
            if result is folded and any(module.training for module in model.modules()):
                return folded, report  # its statistics have moved on
    return folded, report


def folds(model, shape=IMAGES):
    folded, report = checked(model, shape)
    assert report.folded
    assert not report.kept
    assert not norms_of(folded)
    x = noise(*shape)
    assert_close(pickle.loads(pickle.dumps(folded))(x.clone()), folded(x))
    return folded, report


def keeps(model, reason, shape=IMAGES, **options):
    _, report = checked(model, shape, **options)
    assert not report.folded
    assert reason in report.kept[0].reason


def filled(model, **values):
    """Set the tensors so named, with __ for a dot, in a model whose norms have an eps near 0."""
    for module in model.modules():
        module.eps = 1e-12
    for name, value in values.items():
        model.state_dict()[name.replace("__", ".")].copy_(torch.tensor(value))
    return model.eval()


class TestResNet:
    def test_all_20_norms_go_and_the_layers_keep_their_names(self):
        model = ResNet18(width=2)
        folded, report = folds(model, (2, 3, 32, 32))
        assert len(report.folded) == 20
        assert str(report.folded[1]) == "folded 'layer1.0.bn1' into 'layer1.0.conv1'"
        layers = [n for n, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)]
        names = {name for name, _ in folded.named_parameters()}
        assert names == {f"{n}.{p}" for n in layers for p in ("weight", "bias")}
        assert not any(module.training for module in folded.modules())
        assert b"numbn" not in pickle.dumps(folded)

    @pytest.mark.network
    def test_trained_weights_keep_their_logits(self):
        model, _ = trained_resnet_18()
        folded, report = fold(model, torch.zeros(1, 3, 64, 64))
        assert (len(report.folded), report.kept) == (20, ())
        x = noise(4, 3, 224, 224).float()
        assert_close(folded(x), model(x), rtol=0, atol=1e-4)


class TestHardCases:
    def result(self, model, x):
        x = torch.tensor(x, dtype=torch.float32).reshape(1, -1, 1, 1)
        folded, report = fold(model, x)
        return pytest.approx(folded(x).flatten().tolist()), len(report.folded)

    def pair(self, first, second):
        return Net(lambda m, x: m.b(m.a(x)), a=first, b=second)

    def test_a_grouped_deconv(self):
        model = self.pair(nn.ConvTranspose2d(2, 4, 1, groups=2, bias=False), norm())
        filled(model, a__weight=1, b__weight=[1, 2, 3, 4])
        assert self.result(model, [1, 1]) == ([1, 2, 3, 4], 1)

    def test_a_square_deconv(self):
        model = self.pair(nn.ConvTranspose2d(2, 2, 1, bias=False), nn.BatchNorm2d(2))
        assert self.result(filled(model, a__weight=1, b__weight=[1, 2]), [1, 0]) == ([1, 2], 1)

    def test_a_norm_before_a_conv(self):
        model = self.pair(nn.BatchNorm2d(1), nn.Conv2d(1, 1, 1, bias=False))
        assert self.result(filled(model, a__weight=2, a__bias=3, b__weight=1), [0]) == ([3], 1)

    def test_a_gamma_of_zero(self):
        model = self.pair(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1))
        assert self.result(filled(model, b__weight=0, b__bias=1), [5]) == ([1], 1)

    def test_a_negative_gamma_before_a_relu(self):
        parts = {"bn": nn.BatchNorm2d(1), "c": nn.Conv2d(1, 1, 1, bias=False)}
        model = filled(Net(lambda m, x: m.c(m.bn(x).relu()), **parts), bn__weight=-1, c__weight=1)
        assert self.result(model, [1]) == ([0], 0)

    @pytest.mark.parametrize(
        "function", [lambda m, x: m.bn(m.c(x)) + m.c(x), lambda m, x: m.bn(y := m.c(x)) + y]
    )
    def test_a_layer_that_is_also_used_without_the_norm(self, function):
        model = Net(function, c=nn.Conv2d(1, 1, 1, bias=False), bn=nn.BatchNorm2d(1))
        assert self.result(filled(model, c__weight=1, bn__weight=2), [1]) == ([3], 0)

    @pytest.mark.parametrize("tie", ["module", "weight"])
    def test_one_weight_under_two_norms(self, tie):
        c, d = (nn.Conv2d(1, 1, 1, bias=False) for _ in range(2))
        d.weight = c.weight
        parts = {"c": c, "d": c if tie == "module" else d}
        parts |= {"p": nn.BatchNorm2d(1), "q": nn.BatchNorm2d(1)}
        model = Net(lambda m, x: torch.cat([m.p(m.c(x)), m.q(m.d(x))]), **parts)
        assert self.result(filled(model, c__weight=1, p__weight=2, q__weight=3), [1]) == ([2, 3], 0)

    def test_a_subclass_keeps_its_activation(self):
        model = self.pair(nn.Conv2d(1, 1, 1, bias=False), NormAct(1))
        assert self.result(filled(model, a__weight=1), [-1]) == ([0], 1)

    def test_a_product_over_the_width(self):
        parts = {"c": conv(), "bn": norm(), "v": nn.Parameter(torch.ones(4))}
        keeps(Net(lambda m, x: m.bn(m.c(x) * m.v), **parts), "mul 'mul' is no layer")

    def test_a_float16_weight_that_would_overflow(self):
        model = filled(self.pair(conv(), norm()), a__weight=300, b__weight=300).half()
        _, report = fold(model, torch.zeros(IMAGES).half())
        assert "not finite in float16" in report.kept[0].reason


class TestPatterns:
    @pytest.mark.parametrize("rank", [1, 2, 3])
    @pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
    @pytest.mark.parametrize("groups", [1, 2, 4])
    def test_a_norm_folds_into_any_convolution_before_it(self, rank, kind, groups):
        layer = getattr(nn, f"{kind}{rank}d")(4, 8, 3, 2, 1, groups=groups, bias=groups == 2)
        folds(nn.Sequential(layer, getattr(nn, f"BatchNorm{rank}d")(8)), (2, 4) + (4,) * rank)

    @pytest.mark.parametrize(
        "layer",
        [
            conv(kernel_size=3, stride=2, groups=2),
            conv(padding="same"),
            conv(kernel_size=3, padding="valid"),
            conv(kernel_size=3, padding=1, padding_mode="reflect"),
            conv(kernel_size=3, padding=(2, 1), padding_mode="replicate"),
            conv(kernel_size=3, padding="same", padding_mode="circular"),
            nn.ConvTranspose2d(4, 4, 2, padding=1),
            nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(64, 3)),
        ],
    )
    def test_a_norm_folds_into_a_next_layer_that_sees_no_zeros(self, layer):
        folds(nn.Sequential(norm(), layer))

    @pytest.mark.parametrize(
        "layer",
        [
            conv(kernel_size=3, padding=(0, 1)),
            conv(kernel_size=3, padding="same"),
            nn.ConvTranspose2d(4, 4, 2, stride=2, padding=1),
            nn.ConvTranspose2d(4, 4, 2, padding=2, dilation=2, output_padding=1),
            Net(
                lambda m, x: functional.conv2d(x, m.c.weight, m.c.bias, padding=x.size(1) // 4),
                c=conv(),
            ),
        ],
    )
    def test_it_stays_before_one_that_does(self, layer):
        _, report = checked(nn.Sequential(norm(), layer))
        assert "the shift cannot move" in report.kept[0].reason
        assert "partial" not in report.kept[0].reason
        assert "scale_into_next" not in report.kept[0].reason

    def test_a_deconv_keeps_its_output_size(self):
        deconv = nn.ConvTranspose2d(4, 4, 3, 2)
        folds(Net(lambda m, x: m.bn(m.d(x, output_size=[10, 10])), d=deconv, bn=norm()))
        folds(Net(lambda m, x: m.bn(input=m.d(x, [10, 10])), d=deconv, bn=norm()))

    def test_a_linear_layer_takes_a_norm_only_on_its_own_axis(self):
        layers = {"fc": nn.Linear(4, 4), "bn": nn.BatchNorm1d(4)}
        folds(nn.Sequential(*layers.values()), (4, 4))
        keeps(nn.Sequential(*layers.values()), "another axis", (4, 4, 4))
        folds(Net(lambda m, x: m.bn(m.fc(x).transpose(1, 2)).view(-1), **layers), (4, 4, 4))
        folds(Net(lambda m, x: m.fc(m.bn(x).permute(0, -1, 1)), **layers), (4, 4, 4))

    def test_a_conv_of_one_unbatched_image_has_its_channels_first(self):
        model = Net(lambda m, x: m.bn(m.c(x[0])), c=conv(), bn=nn.BatchNorm1d(4))
        keeps(model, "another axis")

    @pytest.mark.parametrize("axis", [0, 1, -1])
    def test_a_norm_folds_through_a_concat(self, axis):
        parts = {"a": conv(), "b": conv(), "bn": nn.BatchNorm2d(8 if axis == 1 else 4)}
        _, report = folds(Net(lambda m, x: m.bn(torch.cat((m.a(x), m.b(x)), dim=axis)), **parts))
        assert report.folded[0].into == ("a", "b")

    def test_reading_a_shape_is_no_use(self):
        def forward(m, x):
            y = m.bn(x[:, :, ::2])
            return m.fc(y.view(y.size(0), y.shape[1] * 8))

        folds(Net(forward, bn=norm(), fc=nn.Linear(32, 2)))

    def test_nor_is_taking_a_shape_from_it(self):
        def forward(m, x):
            y = m.fc(x)
            return m.bn(y.flatten(0, 1)).view_as(y)

        folds(Net(forward, fc=nn.Linear(4, 4), bn=nn.BatchNorm1d(4)), (4, 4, 4))

    def test_a_layer_that_is_a_function_of_a_module_s_arrays_takes_a_norm(self):
        def forward(m, x):
            y = functional.conv2d(x, m.c.weight, m.c.bias, 1, 1)
            return m.bn(functional.dropout(y, training=m.training))

        folds(Net(forward, c=conv(bias=False), bn=norm()))

    def test_a_frozen_norm_folds_under_its_name(self):
        _, report = folds(nn.Sequential(conv(), Frozen(4)))
        assert str(report.folded[0]) == "folded '1' into '0'"

    @pytest.mark.parametrize("first", [norm(), NormAct(4), Frozen(4)])
    def test_norms_in_a_row_merge_where_nothing_is_between(self, first):
        _, report = checked(nn.Sequential(first, norm(), norm(affine=False)))
        assert len(report.kept) == 1 + isinstance(first, NormAct)

    @pytest.mark.parametrize("owner", [nn, numbn.torch])
    @pytest.mark.parametrize("name", ["BatchNorm2d", "SyncBatchNorm"])
    def test_numbn_s_norms_fold_like_pytorch_s(self, owner, name):
        kind = getattr(owner, name)
        folds(nn.Sequential(conv(), kind(4)))
        keeps(nn.Sequential(kind(4)), "graph input")

    def test_a_subclass_of_numbn_s_norm_keeps_its_activation(self):
        class Rectified(numbn.torch.BatchNorm2d):
            def forward(self, x):
                return super().forward(x).relu()

        folded, _ = checked(nn.Sequential(conv(), Rectified(4)))
        assert folded(noise(*IMAGES)).min() == 0

    @settings(max_examples=40)
    @given(st.lists(st.tuples(st.integers(0, 10), st.integers(0, 2)), min_size=2, max_size=8))
    def test_random_programs_compute_the_same(self, program):
        def forward(m, x):
            values = [x] * 3
            for step, back in program:
                y, other = values[-1], values[-1 - back]
                steps = [
                    lambda y, _: m.c(y),
                    lambda y, _: m.d(y),
                    lambda y, _: m.p(y),
                    lambda y, _: m.q(y),
                    lambda _, other: m.p(other),
                    lambda y, other: (other.relu_(), y)[1],
                    lambda y, other: y + other,
                    lambda y, _: y.transpose(1, 3),
                    lambda y, _: y * 2 - 1,
                    lambda y, _: m.fc(y),
                    lambda y, _: m.same(y),
                ]
                values.append(steps[step](y, other))
            return values[-1]

        parts = {"c": conv(), "d": conv(kernel_size=3, padding=1), "p": norm(), "q": norm()}
        checked(Net(forward, **parts, fc=nn.Linear(4, 4), same=nn.Identity()))


class TestGuards:
    def test_a_norm_in_training_mode_stays(self):
        model = nn.Sequential(conv(), norm())
        keeps(model, "model.eval()", prepare=lambda model: randomized(model).train())

    def test_dropout_in_training_mode_is_in_the_way(self):
        model = nn.Sequential(conv(), nn.Dropout(), norm().eval())
        state = torch.get_rng_state()
        assert "training mode" in fold(model, torch.ones(IMAGES))[1].kept[0].reason
        assert torch.equal(torch.get_rng_state(), state)

    def test_a_change_in_place_before_the_norm_is_in_the_way(self):
        def forward(m, x):
            y = m.c(x)
            y[:, :2].relu_()
            return m.bn(y)

        keeps(Net(forward, c=conv(), bn=norm()), "more than once")

    def test_a_norm_stays_if_its_input_changes_before_the_next_layer_runs(self):
        def forward(m, x):
            y, view = m.bn(x).flatten(1), x[:, 0]
            view += 1
            return m.fc(y), x

        keeps(Net(forward, fc=nn.Linear(64, 2), bn=norm()), "in place")

    def test_augmented_assignment_changes_tensors_but_not_numbers(self):
        def forward(m, x):
            y = alias = m.bn(m.c(x))
            n = size = x.size(1)
            n += 1
            y *= n
            return alias * size

        folds(Net(forward, c=conv(), bn=norm()))

    def test_statistics_that_another_call_updates_are_not_constant(self):
        def forward(m, x):
            y = functional.batch_norm(x, m.bn.running_mean, m.bn.running_var, training=True)
            return m.bn(m.c(y))

        _, report = fold(randomized(Net(forward, c=conv(), bn=norm())), noise(*IMAGES))
        assert "its running_mean is also read" in report.kept[0].reason

    @pytest.mark.parametrize("owner", ["0.0", "0.1"])
    def test_hooks_still_see_what_they_saw(self, owner):
        model = nn.Sequential(nn.Sequential(conv(), norm()))
        model.get_submodule(owner).register_forward_hook(lambda module, args, y: y.square())
        keeps(model, "has hooks")

    def test_hooks_on_the_model_itself_are_refused(self):
        model = nn.Sequential(conv(), norm())
        model.register_forward_pre_hook(lambda module, args: None)
        with pytest.raises(FoldError, match="has hooks, so fold before adding them"):
            fold(model, torch.ones(IMAGES))

    def test_a_parametrized_layer_is_left_alone(self):
        keeps(nn.Sequential(parametrizations.weight_norm(conv()), norm()), "parametrized")

    def test_a_pruned_layer_takes_its_norm(self):
        model = randomized(nn.Sequential(conv(), norm()))
        prune.l1_unstructured(model[0], "weight", 0.5)
        folded, report = fold(model, x := noise(*IMAGES))
        assert report.folded
        assert_close(folded(x), model(x))

    def test_a_layer_that_standardizes_its_weight_is_left_alone(self):
        class Standardized(nn.Conv2d):
            def _conv_forward(self, x, weight, bias):
                return super()._conv_forward(x, weight / weight.std(), bias)

        keeps(
            nn.Sequential(Standardized(4, 4, 1), norm()),
            "weight and bias of one module as they are",
        )

    def test_a_change_of_type_is_in_the_way(self):
        model = randomized(nn.Sequential(Frozen(4), conv()))
        folded, report = fold(model, x := torch.ones(IMAGES, dtype=torch.uint8))
        assert "changes the type" in report.kept[0].reason
        assert_close(folded(x), model(x))


@dataclass
class Record:
    y: object


class Results(dict):
    pass


Pair = namedtuple("Pair", "first second")


class TestOutputTypes:
    def test_containers_keep_their_types_in_every_copy(self):
        def forward(m, x):
            y = m.bn(m.c(x))
            return Results(a=OrderedDict(y=y), b=Record([y]), c=Pair(y, None))

        model, x = randomized(Net(forward, c=conv(), bn=norm())), noise(*IMAGES)
        folded, _ = fold(model, x)
        for result in (folded, copy.deepcopy(folded), pickle.loads(pickle.dumps(folded))):
            found = result(x)
            assert list(map(type, [found, *found.values()])) == [Results, OrderedDict, Record, Pair]
            assert type(found["b"].y) is list
            assert_close(found["b"].y, model(x)["b"].y)

    def test_a_model_of_transformers_has_its_logits(self):
        library = architectures.transformers()
        config = library.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
        model, x = randomized(library.ResNetForImageClassification(config)), noise(2, 3, 16, 16)
        folded, report = fold(model, x)
        assert report.folded
        for result in (folded, pickle.loads(pickle.dumps(folded))):
            assert type(result(x)) is type(model(x))
            assert_close(result(x).logits, model(x).logits)


class TestTypes:
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
    @pytest.mark.parametrize("norm_is_wider", [False, True])
    def test_weights_keep_their_type_order_and_frozenness(self, dtype, norm_is_wider):
        model = randomized(nn.Sequential(conv(kernel_size=3, bias=False), norm()))
        model.to(dtype, memory_format=torch.channels_last).requires_grad_(False)
        model[1].to(torch.float32 if norm_is_wider else dtype)
        x = noise(*IMAGES).to(dtype)
        folded, _ = fold(model, x)
        weight, bias = folded.parameters()
        assert (weight.dtype, bias.dtype, weight.stride()) == (dtype, dtype, (36, 1, 12, 4))
        assert not any(p.requires_grad for p in (weight, bias))
        expected = model.double()(x.double())
        assert (folded(x) - expected).abs().max() < 4 * torch.finfo(
            dtype
        ).eps * expected.abs().max()

    def test_it_works_in_inference_mode_and_on_inputs_with_a_history(self):
        model = randomized(nn.Sequential(conv(), norm(), nn.ReLU(inplace=True)))
        assert fold(model, noise(*IMAGES).requires_grad_() * 2)[1].folded
        with torch.inference_mode():
            assert fold(copy.deepcopy(model), noise(*IMAGES))[1].folded

    @pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    def test_the_copy_stays_on_its_device(self):
        model, x = randomized(nn.Sequential(conv(), norm())).cuda(), noise(*IMAGES).cuda()
        assert_close(fold(model, x)[0](x), model(x))


class TestTracing:
    def branching(self):
        return Net(lambda m, x: m.bn(m.c(x)) if x.sum() > 0 else x, c=conv(), bn=norm()).eval()

    def test_a_model_that_cannot_be_traced_is_told_why_where_and_what_to_do(self):
        message = r"cannot be traced.*line \d+ of .*test_folding.py.*control flow.*load_folded"
        with pytest.raises(FoldError, match=message):
            fold(self.branching(), torch.ones(IMAGES))

    def test_a_submodule_that_cannot_be_traced_is_called_as_it_is(self):
        _, report = checked(nn.Sequential(conv(), norm(), self.branching()))
        assert [entry.norm for entry in report.folded] == ["1", "2.bn"]

    @pytest.mark.filterwarnings("ignore::DeprecationWarning")
    def test_compiled_code_is_not_entered(self):
        script = torch.jit.script(randomized(nn.Sequential(conv(), norm())))
        keeps(nn.Sequential(script), "fold before compiling")
        with pytest.raises(FoldError, match="fold before compiling"):
            fold(script, noise(*IMAGES))

    def test_a_layer_that_such_a_submodule_shares_is_not_changed_for_it(self):
        parts = {"inner": self.branching(), "bn": norm()}
        _, report = checked(Net(lambda m, x: m.bn(m.inner.c(x)) + m.inner(x.abs()), **parts))
        assert not report.folded

    @pytest.mark.parametrize(
        ("function", "reason"),
        [
            (lambda m, x: x + 1 if isinstance(x, torch.Tensor) else x, "something else"),
            (lambda m, x: x + torch.randn(4), "something else"),
            (lambda m, x: torch.zeros(IMAGES).add_(x), "changes in place"),
        ],
    )
    def test_a_trace_that_differs_from_the_model_is_refused(self, function, reason):
        with pytest.raises(FoldError, match=f"cannot be traced.*{reason}"):
            fold(Net(function), torch.ones(IMAGES))

    def test_a_value_that_a_hook_has_left_behind_is_not_frozen_in(self):
        seen, x = {}, torch.ones(IMAGES)
        model = Net(lambda m, x: m.c(x) + seen["y"], c=conv())
        model.c.register_forward_hook(lambda module, args, y: seen.update(y=y))
        model(x)
        with pytest.raises(FoldError, match="something else"):
            fold(model, x)

    @pytest.mark.parametrize("is_buffer", [False, True])
    def test_state_that_forward_assigns_is_not_frozen_in(self, is_buffer):
        def forward(m, x):
            m.state = m.bn(m.c(x)) + m.state
            return m.state

        state = nn.Buffer(torch.zeros(IMAGES)) if is_buffer else torch.zeros(IMAGES)
        with pytest.raises(FoldError, match="attributes that forward assigns"):
            fold(Net(forward, c=conv(), bn=norm(), state=state).eval(), torch.ones(IMAGES))

    def test_state_that_changes_in_place_is_carried_on(self):
        def forward(m, x):
            return m.state.add_(m.bn(m.c(x))) * 1

        model = randomized(Net(forward, c=conv(), bn=norm(), state=nn.Buffer(noise(*IMAGES))))
        folded, report = fold(model, noise(*IMAGES))
        assert report.folded
        for seed in range(3):
            assert_close(folded(noise(*IMAGES, seed=seed)), model(noise(*IMAGES, seed=seed)))

    def test_the_copy_refuses_inputs_of_another_rank(self):
        layers = {"fc": nn.Linear(4, 4), "bn": nn.BatchNorm1d(4)}
        for function, pack, name in [
            (lambda m, x: m.bn(m.fc(x)), lambda x: x, "x"),
            (lambda m, x: m.bn(m.fc(x["rows"][0])), lambda x: {"rows": [x]}, r"x\['rows'\]\[0\]"),
        ]:
            folded, report = fold(randomized(Net(function, **layers)), pack(noise(4, 4)))
            assert report.folded
            for each in (folded, pickle.loads(pickle.dumps(folded))):
                with pytest.raises(AssertionError, match=f"folded for {name} with 2 dimensions"):
                    each(pack(noise(4, 4, 4)))

    def test_the_copy_takes_the_arguments_of_the_example(self):
        class Optional(nn.Sequential):
            def forward(self, batch, mask=None, flip=False):
                y = super().forward(batch["image"])
                return {"y": -y if flip else y if mask is None else y * mask}

        model, batch = randomized(Optional(conv(), norm())), {"image": noise(*IMAGES)}
        for arguments in [(batch,), (batch, noise(4)), (batch, None, True)]:
            folded, _ = fold(model, *arguments)
            assert_close(folded(*arguments), model(*arguments))
        with pytest.raises(AssertionError, match="folded for flip=True only"):
            folded(batch, None, False)

    @pytest.mark.parametrize(
        ("model", "inputs", "error", "message"),
        [
            ({}, [], TypeError, "must be a torch.nn.Module"),
            (conv(), [], TypeError, "example inputs do not fit"),
            (conv(), [torch.ones(3)], FoldError, "fails on the example inputs"),
            (nn.LazyLinear(2), [torch.ones(3)], FoldError, "run the model once"),
            (Net(None, meta=conv()), [torch.ones(3)], FoldError, "needs the name 'meta'"),
            (conv(device="meta"), [torch.ones(3)], FoldError, "meta device"),
        ],
    )
    def test_bad_arguments_are_named(self, model, inputs, error, message):
        with pytest.raises(error, match=message):
            fold(model, *inputs)
