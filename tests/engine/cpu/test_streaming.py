"""The work is fitted to the caches, and large outputs go past them. That changes no bits."""

import numpy as np
import pytest

import numbn
from numbn._engine.cpu import caches, threads

from ...devices import Cpu
from ...reference import Reference
from ..support import FLOATS, assert_close, random_case, run_all

PLANAR = [(5, 7, 49), (3, 4, 8), (2, 3, 9), (1, 2, 5003), (9, 300, 201), (3, 2, 70_001)]
INTERLEAVED = [(37, 64), (1001, 3), (50, 67), (40, 6, 4), (150_001, 5), (300, 2056)]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shapes", [PLANAR, INTERLEAVED], ids=["planar", "interleaved"])
def test_the_same_bits_as_through_the_cache(monkeypatch, rng, shapes, dtype):
    cases = [random_case(rng, shape, dtype=dtype) for shape in shapes]
    expected = [run_all(Cpu(), case) for case in cases]
    monkeypatch.setattr(threads, "GRAIN", 1)  # so that no call is too small to ask the caches
    monkeypatch.setattr(caches, "for_a_call", lambda threads: 0)
    monkeypatch.setattr("numbn._engine.arrays.numpy._ALIGNED_FROM", 0)
    for case, usual in zip(cases, expected, strict=True):
        for name, streamed in run_all(Cpu(), case).items():
            assert streamed.tobytes() == usual[name].tobytes(), (name, streamed.shape)


@pytest.mark.parametrize("shape", [(32, 300, 49), (8, 24, 3136), (16, 20_000), (64, 900, 4)])
def test_the_size_of_the_cache_changes_no_bits(monkeypatch, rng, shape):
    case, found = random_case(rng, shape), []
    for nbytes in (50_000, 250_000, 1 << 30):
        monkeypatch.setattr(caches, "for_a_group", lambda nbytes=nbytes: nbytes)
        found.append({name: each.tobytes() for name, each in run_all(Cpu(), case).items()})
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("shape", [(16, 77, 3025), (30_000, 128)])
def test_a_large_output_may_start_anywhere_or_be_the_input(rng, shape):
    x = rng.standard_normal(shape, np.float32)
    expected = numbn.batch_norm(x)
    assert_close(expected, Reference(x, None, (1,), 1e-5).forward())
    memory = np.zeros(x.size + 64, np.float32)
    aligned = -memory.ctypes.data % 64 // 4 + 16
    for start in (aligned, aligned + 1, aligned + 4):
        memory[:] = 0
        out = numbn.batch_norm(x, out=memory[start : start + x.size].reshape(shape))
        np.testing.assert_array_equal(out, expected)
        assert not memory[:start].any()
        assert not memory[start + x.size :].any()
    np.testing.assert_array_equal(numbn.batch_norm(x, out=x), expected)
