"""The kernels compile, into the instructions that they were written to get."""

import functools
import re

import pytest
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba.cuda.cudadrv import nvrtc

from numbn._engine.cuda import hardware

from .. import variants

pytestmark = pytest.mark.driver

SM_90 = 9, 0, "a"
OTHER_TARGETS = [(7, 5, ""), (8, 0, ""), (*max(nvrtc.get_supported_ccs()), "a")]

COMMON = variants.sources(variants.COMMON) + variants.COPIES
RARE = [source for source in variants.sources(variants.RARE) if source not in COMMON]
_FUSED = variants.training("relu", True, False)
_ROWS = [*variants.PLAIN, *_FUSED]
_LIGHT = [row for row in _ROWS if "ggx" not in row.inputs and row is not _FUSED[1]]
_WIDEST = variants.cases(_LIGHT) + variants.cases(_ROWS, ["float32", "float64"])
FULL_WIDTH = [each for each in variants.sources(_WIDEST) if not each.name.startswith("solve")]
# Between them, these have every intrinsic.
SAMPLE = variants.sources(variants.cases(variants.training("gelu", True, True)[1:2], ["bfloat16"]))


def over(sources, by_default=COMMON):
    marked = [pytest.param(s, marks=() if s in by_default else pytest.mark.huge) for s in sources]
    return pytest.mark.parametrize("source", marked, ids=lambda source: source.name)


@functools.cache
def ptx(source, target=SM_90):
    with hardware.using(0):
        return hardware.compiled(source).library.get_asm_str(target)


def assert_stays_in_registers(source, target):
    options = LinkerOptions(arch="sm_{}{}{}".format(*target), ptxas_options="-v", no_cache=True)
    linker = Linker(ObjectCode.from_ptx(ptx(source, target).encode()), options=options)
    linker.link("cubin")
    pattern = r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
    assert set(re.findall(pattern, linker.get_info_log())) == {("0", "0", "0")}
    assert not re.search(r"\.local|\bcall\b", ptx(source, target))


def loops(source):
    """The text from each label to the last branch back to it."""
    text = ptx(source)
    for label in re.finditer(r"^(\$L__\w+):", text, re.MULTILINE):
        if (end := text.rfind(f"{label[1]};")) > label.end():
            yield text[label.end() : end]


def streaming_loop(source):
    (loop,) = [loop for loop in loops(source) if "ld.global.v" in loop]
    return loop


@over(COMMON + RARE)
def test_everything_stays_in_registers(source):
    assert_stays_in_registers(source, SM_90)


@over(COMMON, by_default=SAMPLE)
@pytest.mark.parametrize("target", OTHER_TARGETS, ids=lambda target: "sm_{}{}".format(*target))
def test_and_so_it_does_on_older_and_newer_cards(source, target):
    assert_stays_in_registers(source, target)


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


@over(COMMON + RARE)
def test_nothing_depends_on_the_order_that_blocks_run_in(source):
    assert not re.search(r"\b(atom|red)\.", ptx(source))


@over(COMMON + RARE)
def test_a_load_that_first_zeroes_its_results_keeps_its_address(source):
    for results, address in re.findall(r"@wanted ld\S+ (.+), \[(%\w+)\]", ptx(source)):
        assert address not in re.findall(r"%\w+", results)


def can_end_without(instruction, text):
    """Is there a path through the kernel that meets no such instruction?"""
    lines = [line.strip() for line in text.splitlines()]
    pending, seen = [0], set()
    while pending:
        if (at := pending.pop()) in seen or re.match(instruction, lines[at]):
            continue
        seen.add(at)
        if re.search(r"\b(ret|exit);", lines[at]):
            return True
        branch = re.match(r"(@\S+\s+)?bra(?:\.uni)?\s+(\S+);", lines[at])
        pending += [lines.index(f"{branch[2]}:")] if branch else []
        pending += [at + 1] if not branch or branch[1] else []
    return False


@over(COMMON + RARE)
def test_no_thread_leaves_before_the_one_barrier(source):
    barrier = r"bar(?:rier)?\.sync"
    merges = "shfl.sync" in ptx(source)
    assert len(re.findall(barrier, ptx(source))) == merges
    assert can_end_without(barrier, ptx(source)) != merges
