"""How the kernel, which is compiled once, calls steps that are compiled for each operation.

Numba passes an array in the same way whatever its elements are. So the kernel holds all arrays as
bytes, and calls a step by its address. The step was compiled for the real types, and sees those.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import signature
from numba.extending import NativeValue, lower_builtin, models, register_model, unbox
from numba.np.arrayobj import populate_array

from ..symbols import Builder, Value, call
from .vectors import INT64


class Several(NamedTuple):
    """Some arrays or numbers, one after another in memory, as the kernel holds them."""

    members: Any  # a pointer
    count: int  # type: ignore[assignment]


class Group(types.Type):
    """The Numba type with which a step receives the first members of a `Several`."""

    def __init__(self, members: Sequence[Any]) -> None:
        self.members = tuple(members)
        super().__init__(f"Group{self.members}")

    @property
    def mangling_args(self) -> Any:
        return "Group", self.members


@register_model(Group)
class _GroupModel(models.StructModel):
    def __init__(self, manager: Any, group: Group) -> None:
        super().__init__(manager, group, [(f"_{n}", each) for n, each in enumerate(group.members)])

    def get_argument_type(self) -> Any:
        return self.get_value_type().as_pointer(), INT64

    def from_argument(self, builder: Builder, value: Any) -> Value:
        return builder.load(value[0])


class Absent(types.Array):
    """The type of an array that a step does not read: the caller passed None, or it is unused."""

    def __init__(self, ndim: int) -> None:
        super().__init__(types.uint8, ndim, "A", name=f"Absent({ndim})")

    @property
    def mangling_args(self) -> Any:
        return "Absent", (self.ndim,)


register_model(Absent)(models.ArrayModel)


class Step(types.Callable):
    """The Numba type of a step's address. A call of it leaves out the step's first argument, its
    formula, which has a type and no value."""

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        return signature(types.none, *map(types.unliteral, arguments), recvr=self)

    def get_call_signatures(self) -> Any:
        return (), True

    def get_impl_key(self, signature: Any) -> Any:
        return Step


STEP = Step("Step")
register_model(Step)(lambda manager, step: models.PrimitiveModel(manager, step, INT64))


@lower_builtin(Step, Step, types.VarArg(types.Any))
def _call(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
    convention, nothing = context.call_conv, context.get_dummy_value()
    kinds = types.none, *signature.args[1:]
    step = builder.inttoptr(
        values[0], ir.PointerType(convention.get_function_type(types.none, kinds))
    )
    status, _ = convention.call_function(builder, step, types.none, kinds, [nothing, *values[1:]])
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return nothing


# What the kernel takes from Python


class Borrowed(types.Array):
    """An array of any element type, as the kernel holds it.

    Python passes one of NumPy's, or None for an empty one, or a tuple of its address, itemsize and
    shape, and for a matrix the bytes from row to row. So a tensor needs no NumPy view, which would
    forbid resizing it.
    """

    def __init__(self, ndim: int) -> None:
        super().__init__(types.uint8, ndim, "C", name=f"Borrowed({ndim})")


class SeveralOf(types.NamedTuple):
    """Python passes a tuple of any length."""

    def __init__(self, member: Any) -> None:
        super().__init__((types.CPointer(member), types.intp), Several)


register_model(Borrowed)(models.ArrayModel)
register_model(SeveralOf)(models.TupleModel)


@unbox(Borrowed)
def _(kind: Borrowed, given: Any, c: Any) -> NativeValue:
    builder, array = c.builder, c.context.make_array(kind)(c.context, c.builder)
    python = c.context.subtarget(enable_nrt=False).get_python_api(builder)  # takes no reference
    with builder.if_then(builder.icmp_unsigned("!=", given, python.borrow_none())):
        is_tuple = builder.icmp_unsigned(
            "==", python.get_type(given), python.get_c_object("PyTuple_Type")
        )
        with builder.if_else(is_tuple) as (described, of_numpy):
            with described:
                members = [python.tuple_getitem(given, at) for at in range(2 * kind.ndim + 1)]
                address, itemsize, *numbers = map(python.long_as_longlong, members)
                shape, strides = numbers[: kind.ndim], [*numbers[kind.ndim :], itemsize]
                data = builder.inttoptr(address, array.data.type)
                populate_array(array, data, shape, strides, itemsize, meminfo=None)
            with of_numpy:
                python.numba_array_adaptor(
                    given, builder.bitcast(array._getpointer(), python.voidptr)
                )
    return NativeValue(array._getvalue())


@unbox(SeveralOf)
def _(kind: SeveralOf, given: Any, c: Any) -> NativeValue:
    builder, member, count = c.builder, kind[0].dtype, c.pyapi.tuple_size(given)
    members = builder.alloca(c.context.get_value_type(member), size=count)
    with cgutils.for_range(builder, count) as loop:
        item = call(builder, "PyTuple_GetItem", given.type, given, loop.index)
        builder.store(c.unbox(member, item).value, builder.gep(members, [loop.index]))
    return NativeValue(
        c.context.make_tuple(builder, kind, [members, count]), is_error=c.pyapi.c_api_error()
    )


@unbox(Step)
def _(kind: Step, given: Any, c: Any) -> NativeValue:
    return NativeValue(c.pyapi.long_as_longlong(given))
