"""Calling the kernel from a user's `@njit` code.

The kernel and the steps are linked into the caller, which can therefore be cached.
"""

from typing import Any

import numba
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from ..maths import Names, Operation
from ..symbols import Builder, Value
from . import threads
from .launch import ALONE, compiled_kernel
from .steps import Variant, steps_of
from .threads import GRAIN, Machine
from .tiles import is_planar
from .vectors import INT64

_WORDS = types.UniTuple(types.intp, len(Machine._fields))


@numba.njit
def _machine(traffic: int) -> Machine:
    """Choose the threads. Only Python knows whether they are safe, and a large call asks it."""
    if traffic < 2 * GRAIN:
        return ALONE
    with numba.objmode(found=_WORDS):
        found = threads.for_compiled_code(traffic)
    return Machine(*found)


def launcher(operation: Operation, element: Any, per_channel: Any, absent: Names) -> Any:
    """An intrinsic `(shape, inputs, outputs, given, written, settings, mask)` that runs the kernel.

    The arrays are tuples of dense arrays of any rank, or of None.
    """
    traffic = operation.traffic

    def decide(shape: tuple[int, int, int]) -> tuple[bool, Machine]:
        outer, channels, inner = shape
        return is_planar(outer, inner), _machine(outer * channels * inner * traffic)

    def generate(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        kernel = compiled_kernel()
        steps_type, operands_type, shape_type, machine_type = kernel.signature.args
        decision = types.Tuple((types.boolean, machine_type))(signature.args[0])
        planar, machine = cgutils.unpack_tuple(
            builder, context.compile_internal(builder, decide, decision, values[:1])
        )

        def linked(step: Any) -> Value:
            """A step's address, or a number of rows."""
            if step is None or isinstance(step, int):
                return INT64(step or 0)
            context.add_linking_libs([step.library])
            return builder.ptrtoint(context.declare_function(builder.module, step.fndesc), INT64)

        both = (
            steps_of(Variant(operation, element, per_channel, absent, p)) for p in (True, False)
        )
        steps = [builder.select(planar, *map(linked, two)) for two in zip(*both, strict=True)]

        def borrowed(kind: Any, given: Any, value: Value, shape: list[Value]) -> Value:
            array = context.make_array(kind)(context, builder)
            if given != types.none:
                own = context.make_array(given)(context, builder, value)
                strides = [builder.mul(shape[-1], own.itemsize), own.itemsize][-len(shape) :]
                data = builder.bitcast(own.data, array.data.type)
                populate_array(array, data, shape, strides, own.itemsize, meminfo=None)
            return array._getvalue()

        def several(kind: Any, given: Any, value: Value, shape: list[Value] | None) -> Value:
            member, members = kind[0].dtype, cgutils.unpack_tuple(builder, value)
            first = cgutils.alloca_once(builder, context.get_value_type(member), max(len(given), 1))
            for at, one in enumerate(members):
                one = borrowed(member, given[at], one, shape) if shape else one
                builder.store(one, builder.gep(first, [INT64(at)]))
            return context.make_tuple(builder, kind, [first, INT64(len(given))])

        outer, channels, inner = cgutils.unpack_tuple(builder, values[0])
        matrix = [outer, builder.mul(channels, inner)]
        shapes = matrix, matrix, [channels], [channels], None
        operands = list(map(several, operands_type, signature.args[1:], values[1:], shapes))
        operands.append(borrowed(operands_type[-1], signature.args[-1], values[-1], [outer, inner]))
        arguments = (
            context.make_tuple(builder, steps_type, steps),
            context.make_tuple(builder, operands_type, operands),
            context.make_tuple(builder, shape_type, [outer, channels, inner, INT64(1), outer]),
            machine,
        )
        context.add_linking_libs([kernel.library])
        with builder.if_then(builder.icmp_signed(">", channels, INT64(0))):
            context.call_internal(builder, kernel.fndesc, kernel.signature, arguments)
        return context.get_dummy_value()

    @intrinsic
    def launch(
        typing: Any,
        shape: Any,
        inputs: Any,
        outputs: Any,
        given: Any,
        written: Any,
        settings: Any,
        mask: Any,
    ) -> Any:
        floats = types.BaseTuple.from_types([types.float64] * len(settings))
        return types.none(shape, inputs, outputs, given, written, floats, mask), generate

    return launch
