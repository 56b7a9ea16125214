"""Threads change no bits, and no way of calling brings the process down."""

import importlib.metadata

import pytest

from ...processes import run_python

PRELUDE = """
        import hashlib, multiprocessing, numba, numpy as np
        from concurrent.futures import ThreadPoolExecutor
        from tests.devices import Cpu
        from tests.engine.support import random_case, run_all

        def digest(case):
            results = run_all(Cpu(), case).values()
            return hashlib.sha256(b"".join(result.tobytes() for result in results)).digest()

        rng = np.random.default_rng(0)
"""


def test_every_thread_count_gives_the_same_bits():
    code = """
        shapes = [(32, 50, 197), (5, 3, 40_001), (3001, 700), (90_001, 3), (40, 9000), (900, 70, 5)]
        for case in [random_case(rng, shape, dtype=t) for shape in shapes for t in ("f4", "f8")]:
            digests = set()
            for threads in (1, 2, 3, 7):
                numba.set_num_threads(threads)
                digests.add(digest(case))
            assert len(digests) == 1, case["x"].shape
    """
    run_python(PRELUDE + code, NUMBA_NUM_THREADS="7")


def environment_for(layer):
    environment = {"NUMBA_THREADING_LAYER": layer, "NUMBA_NUM_THREADS": "2"}
    if layer == "tbb":  # pip puts the library where the loader does not look
        tbb = next(importlib.metadata.distributions(name="tbb"), None)
        if tbb is None:
            pytest.skip("TBB is not installed")
        library = next(file for file in tbb.files if "libtbb." in file.name)
        environment["LD_LIBRARY_PATH"] = str(library.locate().resolve().parent)
    return environment


@pytest.mark.parametrize("layer", ["omp", "workqueue", "tbb"])
def test_python_threads_and_forked_children(layer):
    code = """
        case = random_case(rng, (16, 20, 4000))
        with ThreadPoolExecutor(8) as threads:  # these also race to compile, and to start the pool
            (expected,) = set(threads.map(digest, [case] * 24))
        assert digest(case) == expected
        print(numba.threading_layer())
        with multiprocessing.get_context("fork").Pool(2) as children:
            assert children.map_async(digest, [case] * 2).get(120) == [expected] * 2
    """
    assert run_python(PRELUDE + code, **environment_for(layer)).strip() == layer


def test_a_child_that_first_imports_numbn_after_the_fork():
    code = """
        import multiprocessing, numba, numpy as np

        def work():
            import numbn
            assert not numbn.batch_norm(np.ones((32, 8, 4000), "f4")).any()

        numba.njit(lambda x: x + 1, parallel=True)(np.ones(100))
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
        assert child.exitcode == 0
    """
    run_python(code, **environment_for("omp"))


def test_nothing_is_started_or_imported_before_it_is_needed():
    run_python("""
        import sys, numbn, numpy as np, pytest
        assert "numba" not in sys.modules
        numbn.BatchNorm(3)(np.ones((8, 3), "f4"))
        assert not {"numba.cuda", "torch", "ml_dtypes"} & set(sys.modules)
        with pytest.raises(ValueError, match="not initialized"):
            sys.modules["numba"].threading_layer()
    """)
