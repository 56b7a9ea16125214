import json
import re
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from numbn import fold
from numbn._folding.checkpoints import read_folded
from numbn.fold import FoldError

from .models import DATA, plan, save, state

ARRAYS = state(conv=(4, 4, 1, 1), bn=4)
MISTAKES = {
    "pair 2 (a:b): the field 'eps' must be a number": plan("conv:bn", ("a:b", {"eps": "1e-5"})),
    "pair 1 (conv:bn): the field 'eps' is missing": plan("conv:bn", eps=None),
    "the plan: the field 'eps' must be": plan("conv:bn", eps=float("nan")),
    "unknown field 'grups'; did you mean 'groups'?": plan(("conv:bn", {"grups": 2})),
    "the field 'groups' must be a whole number": plan(("conv:bn", {"groups": True})),
    "the field 'kind' must be one of \"conv\"": plan(("conv:bn", {"kind": "dense"})),
    "the field 'padding' must be": plan(("conv:bn", {"padding": -1})),
    "pair 1 (conv:bn): 'xy' is no conv layout: an example of axes": plan(
        ("conv:bn", {"axes": "xy"})
    ),
    "pair 1 (conv:?): the field 'norm' is missing": plan(pairs=[{"layer": "conv"}]),
    "pair 1: expected fields in braces, got 'conv:bn'": plan(pairs=["conv:bn"]),
    "need the same number of *": plan("conv*:bn"),
    "can pass an 'activation'": plan(("conv:bn", {"activation": "relu"})),
    "'flatten' needs the direction": plan(("conv:bn", {"flatten": "channels_last"})),
    "'padding' needs the direction": plan(("conv:bn", {"padding": 0})),
    "the field 'version' is missing": plan("conv:bn", version=None),
    "version 2, which needs a newer numbn": plan("conv:bn", version=2, novelty=1),
    "the field 'eps' is there twice": plan("conv:bn", EPS=1),
    "the field 'version' must be 1, got 1.5": plan("conv:bn", version=1.5),
    'nothing under "pairs"': plan(),
}


@pytest.mark.parametrize(
    "eps", [np.float32(1e-5), np.float16(1e-3), np.longdouble(1e-5), np.int64(0), Fraction(1, 999)]
)
def test_eps_may_be_any_real_number(eps, tmp_path):
    source, output = save(tmp_path / "model.npz", ARRAYS), tmp_path / "folded.npz"
    fold.file(source, output, plan("conv:bn", eps=eps), keep_norms=True)
    arrays, record = read_folded(output)
    expected, report = fold.weights(ARRAYS, plan("conv:bn", eps=float(eps)), keep_norms=True)
    np.testing.assert_equal(arrays, expected)
    assert record == report
    suggested = fold.suggest(state(conv1=(4, 3, 3, 3), bn1=4), eps=eps, trust_names=True)
    assert json.loads(json.dumps(suggested))["pairs"][0]["eps"] == float(eps)


@pytest.mark.parametrize("eps", [np.float32("inf"), np.float32(-1), True, np.True_, 1j, 2**1024])
def test_any_other_eps_is_refused(eps):
    with pytest.raises(FoldError, match="the field 'eps' must be"):
        fold.weights(ARRAYS, plan("conv:bn", eps=eps))


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_by_its_entry_and_field(message):
    with pytest.raises(FoldError, match=re.escape(message)):
        fold.weights(ARRAYS, MISTAKES[message])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 1,\n "pairs": [],}', "not valid JSON.*line 2"),
        ("", "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ("[]", "expected fields in braces"),
        (
            '{"pairs": [{"layer": "c", "eps": 1, "eps": 2}]}',
            "pair of 'c' has the field 'eps' twice",
        ),
    ],
)
def test_a_broken_plan_file_is_named(text, message, tmp_path):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(FoldError, match=f"plan.json: .*{message}"):
        fold.weights(ARRAYS, tmp_path / "plan.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_reads_the_same_however_an_editor_saved_it(encoding, tmp_path):
    text = json.dumps(plan(("conv:bn", {"note": "geprüft"})), indent="\t", ensure_ascii=False)
    (tmp_path / "plan.json").write_text(text, encoding=encoding, newline="\r\n")
    assert (
        fold.weights(ARRAYS, tmp_path / "plan.json")[1] == fold.weights(ARRAYS, plan("conv:bn"))[1]
    )


@pytest.mark.parametrize("names", [" conv:bn\t", "conv* : bn*"])
def test_case_spaces_and_whole_floats_do_not_matter(names):
    clean = {"direction": "next", "kind": "conv", "groups": 1, "padding": [[0, 0], [0, 0]]}
    typed = {"Direction ": "Next", "kind": " conv", "groups": 1.0, "padding": [[0.0, 0], [0, 0]]}
    np.testing.assert_equal(
        fold.weights(ARRAYS, plan((names, typed), version=1.0, framework="PyTorch")),
        fold.weights(ARRAYS, plan(("conv:bn", clean))),
    )


def test_a_name_that_has_spaces_comes_first():
    arrays = ARRAYS | state(**{" conv": (4, 4, 1, 1)})
    assert fold.weights(arrays, plan(" conv:bn"))[1].folded[0].layer == " conv"


def test_a_plan_of_version_1_still_folds():
    pytest.importorskip("h5py")
    report = fold.file(DATA / "keras_model.weights.h5", None, DATA / "keras_plan_v1.json")
    assert [pair.eps for pair in report.folded] == [1e-3, 1e-5, 1e-3, 1e-3]


WORDS = st.sampled_from(["conv", "deconv", "depthwise", "affine", "next", "scale", "same", "o...i"])
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text() | WORDS, st.lists, max_leaves=5
)
FIELDS = "layer norm eps direction kind groups axes padding stride dilation flatten activation"


@given(st.dictionaries(st.sampled_from(FIELDS.split()), VALUES, max_size=2))
def test_any_value_in_a_pair_is_folded_or_refused(fields):
    fields = {"direction": "next", "kind": "conv", "padding": 0} | fields
    try:
        outcome = fold.weights(ARRAYS, plan(("conv:bn", fields)))[1].folded[0].layer
    except FoldError as error:
        outcome = str(error)
    assert outcome == "conv" or outcome.startswith("pair 1")
