"""The kernels that the CUDA back end compiles, found from the schedule of each operation."""

import itertools
from typing import NamedTuple

import numpy as np

from numbn._common import float_types
from numbn._engine.cuda import copying, tiling
from numbn._engine.cuda.launcher import widest_pack
from numbn._engine.cuda.schedule import Schedule
from numbn._engine.cuda.signatures import STORAGE
from numbn._engine.maths import ACTIVATIONS, Fusion, fused, fusion, operations, synchronized
from numbn._engine.passes import FIXED, TRAINING
from numbn._engine.work import Operand, Work

# The channels and the side of each of its norms' inputs.
RESNET_50 = [(64, 112), (64, 56), (256, 56), (128, 56), (128, 28), (512, 28), (256, 28), (256, 14)]
RESNET_50 += [(1024, 14), (512, 14), (512, 7), (2048, 7)]

HALVES = [synchronized.second_half(whole) for whole in TRAINING]
HALVES += [synchronized.first_half(whole) for whole in TRAINING[1:]]
PLAIN = [row for row in vars(operations).values() if isinstance(row, operations.Operation)] + HALVES


def fused_rows(activations=(None, *ACTIVATIONS), residuals=(False, True), masks=(False, True)):
    fusions = itertools.starmap(Fusion, itertools.product(activations, residuals, masks))
    rows = [fused(row, added) for added in fusions for row in (*TRAINING, *FIXED)]
    return rows + [
        fusion.adding(each.backward, Fusion(has_mask=mask))
        for each in (TRAINING, FIXED)
        for mask in masks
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
    return Work(operation, *shape, operands, operation.all_settings)


def widths(element):
    """The lanes in a pack, from 16 bytes' worth down to one."""
    widest = tiling.PACK * 8 // STORAGE[element].bitwidth
    return [widest >> halvings for halvings in range(widest.bit_length())]


class Case(NamedTuple):
    """An operation on arrays that are aligned to `width` elements."""

    operation: operations.Operation
    element: str
    width: int

    def __str__(self):
        row = self.operation
        added = [row.activation, "residual" * ("residual" in row.inputs), "mask" * row.is_masked]
        return "-".join([row.name, *filter(None, added), f"{self.element}x{self.width}"])

    @property
    def misalignment(self):
        return self.width * STORAGE[self.element].bitwidth // 8

    def works(self):
        """Planar, and interleaved. Each takes several blocks, the last of them in part."""
        return [work_of(self.operation, self.element, s) for s in [(5, 7, 4104), (1001, 72, 1)]]

    def sources(self):
        plans = [Schedule(w, min(self.misalignment, widest_pack(w))) for w in self.works()]
        return [launch.source for schedule in plans for launch in schedule.launches]


def cases(rows, elements=STORAGE, among=slice(1)):
    """`among` chooses from the widths. By default it is the widest."""
    return [Case(row, e, width) for e in elements for width in widths(e)[among] for row in rows]


def sources(of):
    return list(dict.fromkeys(source for case in of for source in case.sources()))


def training(activation, has_residual, has_mask):
    return fused_rows([activation], [has_residual], [has_mask])[:3]


# Every row, every type, every kind of access, and the fusions that take the most registers.
COMMON = [
    *cases(PLAIN, ["float32"]),
    *cases(TRAINING, ["bfloat16"]),
    *cases([operations.BACKWARD], ["float16", "float64"]),
    *cases([operations.BACKWARD], ["bfloat16"], slice(2, None)),
    *cases(training("relu", True, False)[:2], ["float32"]),
    *cases(training("gelu", True, True), ["bfloat16"]),
]
_MORE = [
    *cases(PLAIN),
    *cases(TRAINING, among=slice(1, None)),
    *cases(fused_rows([None, "gelu"], [True], [True])),
    *cases([row for each in ACTIVATIONS for row in training(each, True, False)], ["bfloat16"]),
]
RARE = [case for case in dict.fromkeys(_MORE) if case not in COMMON]
COPIES = [*(copying.source(size, 4) for size in (1, 2, 4, 8)), copying.source(8, 4, True)]
