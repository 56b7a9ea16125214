"""Every kernel that the CUDA back end can compile."""

from numbn._engine.cuda import apply, moments, reduce, solve, tiling
from numbn._engine.cuda.rearrange import source as rearrange_source
from numbn._engine.cuda.signatures import STORAGE, Variant
from numbn._engine.maths import operations, synchronized

OPERATIONS = list(
    dict.fromkeys(
        value
        for module in (operations, synchronized, moments)
        for value in vars(module).values()
        if isinstance(value, operations.Operation)
    )
)


def widths(element):
    """The lanes in a pack, from 16 bytes' worth down to one."""
    widest = tiling.PACK * 8 // STORAGE[element].bitwidth
    return [widest >> halvings for halvings in range(widest.bit_length())]


def streaming(element, width, among=OPERATIONS):
    found = [
        module.source(step, Variant(len(operation.inputs), element, is_planar, width))
        for operation in among
        for module, step in [(reduce, operation.reduction), (apply, operation.map)]
        for is_planar in (True, False)
        if step
    ]
    return list(dict.fromkeys(found))


def others():
    solving = [solve.source(row, kind) for row in OPERATIONS for kind in ("float32", "float64")]
    return solving + [rearrange_source(itemsize, 4) for itemsize in (2, 4, 8)]


def everything():
    packs = [(element, width) for element in STORAGE for width in widths(element)]
    return [source for pack in packs for source in streaming(*pack)] + others()
