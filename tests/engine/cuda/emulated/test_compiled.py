"""The kernels compile, into the instructions that they were written to get."""

import functools
import re

import pytest
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba.cuda.cudadrv import nvrtc

from numbn._engine.cuda import driver
from numbn._engine.passes import TRAINING

from .. import variants

SM_90 = 9, 0, "a"
OTHER_TARGETS = [(7, 5, ""), (8, 0, ""), (*max(nvrtc.get_supported_ccs()), "a")]

# The kernels of a ResNet-50 in either layout. Its 14×14 and 7×7 images take narrower packs.
RESNET = variants.sources(
    variants.Case(row, element, width)
    for row in TRAINING[:2]
    for element, widths in {"float32": (4, 1), "bfloat16": (8, 4, 1)}.items()
    for width in widths
)
RESNET = [each for each in RESNET if not each.name.endswith("x1_interleaved")]
# Between them, these have every intrinsic.
SAMPLE = variants.sources(variants.cases(variants.training("gelu", True, True)[1:2], ["float32"]))
ALL = [*dict.fromkeys(RESNET + SAMPLE + variants.sources(variants.COMMON + variants.RARE))]
ALL += variants.COPIES
# The backward reductions for channels last, which do not quite fit their bound before sm_86.
SPILLING = [s for s in ALL if s.is_light and re.search(r"_2_\w+x4_interleaved$", s.name)]

_WIDEST = variants.cases([*variants.PLAIN, *variants.training("relu", True, False)], ["float32"])
_WIDEST += variants.cases(TRAINING[:2])
FULL_WIDTH = [each for each in variants.sources(_WIDEST) if not each.name.startswith("solve")]


def over(sources, by_default=RESNET + SAMPLE):
    marked = [pytest.param(s, marks=() if s in by_default else pytest.mark.huge) for s in sources]
    return pytest.mark.parametrize("source", marked, ids=lambda source: source.name)


@functools.cache
def ptx(source, target=SM_90):
    with driver.using(0):
        return driver.compiled(source).library.get_asm_str(target)


def assembled(source, target):
    """The registers that a kernel takes, and the bytes of its stack frame, stores and loads."""
    options = LinkerOptions(arch="sm_{}{}{}".format(*target), ptxas_options="-v", no_cache=True)
    linker = Linker(ObjectCode.from_ptx(ptx(source, target).encode()), options=options)
    linker.link("cubin")
    pattern = r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
    (spills,) = set(re.findall(pattern, linker.get_info_log()))
    assert not re.search(r"\.local|\bcall\b", ptx(source, target))
    return int(re.search(r"Used (\d+) registers", linker.get_info_log())[1]), tuple(
        map(int, spills)
    )


def registers_without_spills(source, target):
    registers, spills = assembled(source, target)
    assert spills == (0, 0, 0)
    return registers


def loops(source):
    """The text from each label to the last branch back to it."""
    text = ptx(source)
    for label in re.finditer(r"^(\$L__\w+):", text, re.MULTILINE):
        if (end := text.rfind(f"{label[1]};")) > label.end():
            yield text[label.end() : end]


def streaming_loop(source):
    return min((loop for loop in loops(source) if "@wanted ld.global.v" in loop), key=len)


@over(RESNET)
@pytest.mark.parametrize("target", [(8, 9, ""), SM_90], ids=["sm_89", "sm_90"])
def test_forward_and_backward_leave_room_for_three_blocks(source, target):
    assert registers_without_spills(source, target) <= 80


@over(ALL, by_default=SAMPLE)
@pytest.mark.parametrize("target", [SM_90, *OTHER_TARGETS], ids=lambda to: "sm_{}{}".format(*to))
def test_everything_stays_in_registers(source, target, request):
    if target < (8, 6) and source in SPILLING:
        reason = "it spills up to 24 bytes outside its loop: see docs/cuda.md"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    assert registers_without_spills(source, target) <= 255


@over(SPILLING, by_default=())
@pytest.mark.parametrize("target", OTHER_TARGETS[:2], ids=["sm_75", "sm_80"])
def test_older_cards_spill_no_more_than_is_documented(source, target):
    registers, (_, stored, _) = assembled(source, target)
    assert registers <= 80
    assert stored <= 24


@over(FULL_WIDTH)
def test_aligned_data_moves_16_bytes_or_4_channels_at_a_time(source):
    accesses = re.findall(r"\b(ld|st)(\.(?!param)\S+)", streaming_loop(source))
    kinds = {"ld"} if source.name.startswith("reduce") else {"ld", "st"}
    wide = ".global.v2.b64" if "float64" in source.name else ".global.v4.b32"
    wide = ".global.v2.b32" if source.name.endswith("16x4_interleaved") else wide
    assert set(accesses) == {(kind, wide) for kind in kinds}


@over(FULL_WIDTH)
def test_only_float64_data_is_streamed_in_float64(source):
    assert (".f64" in streaming_loop(source)) == ("float64" in source.name)


@over(FULL_WIDTH)
def test_the_streaming_loop_does_not_divide(source):
    assert not re.search(r"\b(div|rem)\.", streaming_loop(source))


@over(ALL)
def test_no_sum_depends_on_the_order_that_blocks_run_in(source):
    assert set(re.findall(r"\s((?:atom|red)\.\S+)", ptx(source))) <= {"atom.global.add.u32"}


@over(ALL)
def test_a_load_that_first_zeroes_its_results_keeps_its_address(source):
    for results, address in re.findall(r"@wanted ld\S+ (.+), \[(%\w+)\]", ptx(source)):
        assert address not in re.findall(r"%\w+", results)
