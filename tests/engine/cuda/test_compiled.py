"""The kernels compile for sm_90, into the instructions that they were written to get."""

import functools
import re

import pytest

from ...devices import GPUS, SIMULATING

if SIMULATING or GPUS:
    pytest.skip("stands in for the driver", allow_module_level=True)

from cuda.core import Linker, LinkerOptions, ObjectCode

from numbn._engine.cuda import hardware
from numbn._engine.cuda.signatures import STORAGE
from numbn._engine.maths import operations

from . import variants, without_driver

FULL_WIDTH = [
    source
    for element in STORAGE
    for source in variants.streaming(element, variants.widths(element)[0])
]
NARROWER = [
    source
    for element in STORAGE
    for width in variants.widths(element)[1:]
    for source in variants.streaming(element, width, [operations.BACKWARD])
]
# Those that need the most registers. Other tests run every activation in the simulator.
FUSED = [
    source
    for element, activation in [("bfloat16", "gelu"), ("float32", "relu")]
    for source in variants.sources(
        element, 8, variants.fused_rows([activation], [True], [True])[:3]
    )
]
DEFAULT = FULL_WIDTH + NARROWER + FUSED + variants.others()
ALL_FUSED = [
    source
    for element in STORAGE
    for source in variants.sources(element, 8, variants.fused_rows(residuals=[True]))
]
THE_REST = [source for source in variants.everything() + ALL_FUSED if source not in DEFAULT]


def over(sources):
    return pytest.mark.parametrize("source", sources, ids=lambda source: source.name)


@pytest.fixture(autouse=True)
def _no_driver(monkeypatch):
    without_driver.pretend(monkeypatch)


@functools.cache
def ptx(source):
    return without_driver.ptx_of(hardware.compiled(source))


def loops(source):
    """The text from each label to the last branch back to it."""
    text = ptx(source)
    for label in re.finditer(r"^(\$L__\w+):", text, re.MULTILINE):
        if (end := text.rfind(f"{label[1]};")) > label.end():
            yield text[label.end() : end]


def streaming_loop(source):
    (loop,) = [loop for loop in loops(source) if "ld.global.v" in loop]
    return loop


@over(DEFAULT + [pytest.param(source, marks=pytest.mark.huge) for source in THE_REST])
def test_everything_stays_in_registers(source):
    options = LinkerOptions(arch="sm_90a", ptxas_options="-v", no_cache=True)
    linker = Linker(ObjectCode.from_ptx(ptx(source).encode()), options=options)
    linker.link("cubin")
    pattern = r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
    assert set(re.findall(pattern, linker.get_info_log())) == {("0", "0", "0")}
    assert not re.search(r"\.local|\bcall\b", ptx(source))


@over(FULL_WIDTH)
def test_aligned_data_moves_16_bytes_at_a_time(source):
    accesses = re.findall(r"\b(ld|st)(\.(?!param)\S+)", streaming_loop(source))
    kinds = {"ld"} if source.name.startswith("reduce") else {"ld", "st"}
    wide = ".global.v2.b64" if "float64" in source.name else ".global.v4.b32"
    assert set(accesses) == {(kind, wide) for kind in kinds}


@over(FULL_WIDTH)
def test_only_float64_data_is_streamed_in_float64(source):
    assert (".f64" in streaming_loop(source)) == ("float64" in source.name)


@over(FULL_WIDTH)
def test_the_streaming_loop_does_not_divide(source):
    assert not re.search(r"\b(div|rem)\.", streaming_loop(source))


@over(FULL_WIDTH + variants.others())
def test_nothing_depends_on_the_order_that_blocks_run_in(source):
    assert not re.search(r"\b(atom|red)\.", ptx(source))
