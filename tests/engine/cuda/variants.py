"""The kernels that the CUDA back end compiles, found by asking it to launch each operation."""

import itertools
from types import SimpleNamespace
from unittest import mock

import numpy as np

from numbn._common import float_types
from numbn._engine.cuda import Launcher, driver, tiling
from numbn._engine.cuda.rearrange import source as rearrange_source
from numbn._engine.cuda.signatures import STORAGE
from numbn._engine.maths import ACTIVATIONS, Fusion, fused, fusion, operations, synchronized
from numbn._engine.passes import FIXED, TRAINING
from numbn._engine.work import Operand, Work

HALVES = [synchronized.second_half(whole) for whole in TRAINING]
HALVES += [synchronized.first_half(whole) for whole in TRAINING[1:]]
PLAIN = [row for row in vars(operations).values() if isinstance(row, operations.Operation)] + HALVES


def fused_rows(activations=(None, *ACTIVATIONS), residuals=(False, True), masks=(False, True)):
    fusions = itertools.starmap(Fusion, itertools.product(activations, residuals, masks))
    rows = [fused(row, added) for added in fusions for row in (*TRAINING, *FIXED)]
    return rows + [
        fusion.adding(each.backward, mask) for each in (TRAINING, FIXED) for mask in masks
    ]


def work_of(operation, element, shape):
    """With every array present, each in a slot of its own."""
    full_size = *operation.inputs, *operation.outputs
    names = *full_size, *operation.given, *operation.updated, *operation.results
    dtypes = {
        name: float_types.named(element if name in full_size else "float32") for name in names
    }
    dtypes |= {"mask": np.dtype(bool)} if operation.is_masked else {}
    operands = {name: Operand(slot, dtype) for slot, (name, dtype) in enumerate(dtypes.items())}
    return Work(operation, *shape, operands, (*operation.settings, *operation.limits))


def widths(element):
    """The lanes in a pack, from 16 bytes' worth down to one."""
    widest = tiling.PACK * 8 // STORAGE[element].bitwidth
    return [widest >> halvings for halvings in range(widest.bit_length())]


def sources(element, width, among):
    """Those of both layouts, for arrays that are aligned to `width` elements."""
    found, address = [], 2**20 + width * STORAGE[element].bitwidth // 8
    place = SimpleNamespace(index=0, address=int, stream=int, workspace=lambda _: int)
    with (
        mock.patch.object(
            driver, "prepare", lambda source, *_: found.append(source) or mock.Mock()
        ),
        mock.patch.object(driver, "using", mock.MagicMock()),
    ):
        for operation, shape in itertools.product(among, [(4, 8, 4096), (4096, 64, 1)]):
            work = work_of(operation, element, shape)
            Launcher(work, place)([address] * len(work.operands), [1.0] * 6)
    return list(dict.fromkeys(found))


def streaming(element, width, among=PLAIN):
    return [each for each in sources(element, width, among) if not each.name.startswith("solve")]


def others():
    found = [each for element in ("float32", "float64") for each in sources(element, 1, PLAIN)]
    found = [each for each in found if each.name.startswith("solve")]
    return [
        *found,
        *(rearrange_source(size, 4) for size in (2, 4, 8)),
        rearrange_source(8, 4, True),
    ]


def everything():
    """Of the plain operations."""
    packs = [(element, width) for element in STORAGE for width in widths(element)]
    return [source for pack in packs for source in streaming(*pack)] + others()
