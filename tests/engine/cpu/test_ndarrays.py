"""A remembered plan is found by what compiled code reads from the arrays, so that must be all."""

import functools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from numbn._engine.cpu import ndarrays
from numbn._engine.cpu.ndarrays import fingerprint

from ...devices import Cpu
from ..support import BFLOAT16, assert_all_right, random_case


@st.composite
def arrays(draw):
    shape = draw(st.lists(st.integers(1, 2), max_size=2))
    dtype = draw(st.sampled_from(["f4", ">f4", "i4", "f2", BFLOAT16]))
    array = np.ones(shape, dtype, order=draw(st.sampled_from("CF")))
    array = array[::-1] if shape and draw(st.booleans()) else array
    array.flags.writeable = draw(st.booleans())
    return array


def facts(values):
    return [a if a is None else (a.shape, a.strides, a.dtype, a.flags.writeable) for a in values]


@given(st.lists(st.tuples(st.none() | arrays(), st.none() | arrays()), min_size=2, max_size=30))
def test_fingerprints_are_equal_only_where_all_that_is_checked_is(tails):
    calls = [(np.ones(2), *tail) for tail in tails]
    for first in calls:
        for second in calls:
            same = fingerprint(first, 1) == fingerprint(second, 1)
            assert same == (facts(first) == facts(second))


def test_an_unpickled_array_is_the_same_though_its_dtype_is_another_object():
    x = np.ones(3, "f4")
    assert fingerprint((x, None), 1) == fingerprint((pickle.loads(pickle.dumps(x)), None), 1) != b""


@given(*[st.builds(slice, *[st.integers(0, 9)] * 2, st.sampled_from([1, 2, -1, -3]))] * 2)
def test_an_output_that_shares_memory_has_no_fingerprint(read, written):
    memory = np.ones(10)
    x, out = memory[read], memory[written]
    if np.shares_memory(x, out):
        assert not fingerprint((x, out), 1)
    assert fingerprint((x, out), 0)


def test_arrays_that_only_touch_have_one():
    assert fingerprint(tuple(np.ones((2, 3), "f2")), 1)


def test_an_output_that_is_the_input_differs_from_one_that_is_not():
    x, y = np.ones(3), np.ones(3)
    calls = (x, y, x), (x, y, y), (x, y, y.copy())
    assert len({fingerprint(call, 1) for call in calls} - {b""}) == 3


def test_other_values_and_too_many_axes_have_none():
    x = np.ones(3)
    for other in [[1.0], 1.0, np.float32(1), np.ma.ones(3)]:
        assert not fingerprint((x, other), 0)
        assert not fingerprint((other, x), 0)
    assert not fingerprint((np.ones([1] * 64),) * 3, 0)


def test_the_offsets_hold_here():
    assert ndarrays.are_readable()


@pytest.mark.parametrize(
    "offset",
    [
        "DATA",
        "ITEMS",
        "_RANK",
        "_SHAPE",
        "_STRIDES",
        "_DTYPE",
        "_FLAGS",
        "_TYPE_CODES",
        "_ITEMSIZE",
    ],
)
def test_where_an_offset_is_wrong_python_asks_the_arrays(monkeypatch, rng, offset):
    monkeypatch.setattr(ndarrays, offset, getattr(ndarrays, offset) + 8)
    monkeypatch.setattr(
        ndarrays, "are_readable", functools.cache(ndarrays.are_readable.__wrapped__)
    )
    monkeypatch.setattr("numbn._engine.plan._plans", {})
    assert not fingerprint((np.ones(3),), 0)
    assert_all_right(Cpu(), random_case(rng, (300, 300)))
