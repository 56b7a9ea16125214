"""Loops over tuples whose members differ in type, which Numba cannot write as `for`."""

from collections.abc import Iterable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic


@intrinsic
def each(typing: Any, function: Any, members: Any, others: Any) -> Any:
    """`function(member, *others)` for each member of a tuple, and None for one that is None."""
    calls = [
        None
        if member == types.none
        else typing.resolve_function_type(function, (member, *others), {})
        for member in members
    ]
    result = types.BaseTuple.from_types([c.return_type if c else types.none for c in calls])

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        found, rest = (
            cgutils.unpack_tuple(builder, values[1]),
            cgutils.unpack_tuple(builder, values[2]),
        )
        for at, call in enumerate(calls):
            if call:
                given = zip((found[at], *rest), (members[at], *others), call.args, strict=True)
                arguments = [context.cast(builder, *one) for one in given]
                found[at] = context.get_function(function, call)(builder, arguments)
        return context.make_tuple(builder, result, found)

    return result(function, members, others), generate


def picker(names: Iterable[Any], wanted: Iterable[Any]) -> Any:
    """An intrinsic that picks the `wanted` members from a tuple whose members have these `names`.

    A name that is there twice means the later member, and one that is missing gives None.
    """
    places = list(map({name: at for at, name in enumerate(names)}.get, wanted))

    @intrinsic
    def pick(typing: Any, members: Any) -> Any:
        result = types.BaseTuple.from_types(
            [types.none if at is None else members[at] for at in places]
        )

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            nothing = context.get_dummy_value()
            found = [
                nothing if at is None else builder.extract_value(values[0], at) for at in places
            ]
            return impl_ret_borrowed(
                context, builder, result, context.make_tuple(builder, result, found)
            )

        return result(members), generate

    return pick


@intrinsic
def borrowed(typing: Any, members: Any) -> Any:
    """The tuple with arrays that do not own their memory. The caller must keep the owners alive.

    Counting references to them is then free. It would take a third of a small call.
    """

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        found = cgutils.unpack_tuple(builder, values[0])
        for at, kind in enumerate(members):
            if isinstance(kind, types.Array):
                array = context.make_array(kind)(context, builder, found[at])
                array.meminfo = array.meminfo.type(None)
                found[at] = array._getvalue()
            else:
                context.nrt.incref(builder, kind, found[at])
        return context.make_tuple(builder, members, found)

    return members(members), generate


@intrinsic
def zipped(typing: Any, left: Any, right: Any) -> Any:
    """A tuple of pairs, from a pair of tuples."""
    pairs = [types.BaseTuple.from_types(pair) for pair in zip(left, right, strict=True)]
    result = types.BaseTuple.from_types(pairs)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        members = zip(*(cgutils.unpack_tuple(builder, value) for value in values), strict=True)
        found = [context.make_tuple(builder, *pair) for pair in zip(pairs, members, strict=True)]
        return impl_ret_borrowed(
            context, builder, result, context.make_tuple(builder, result, found)
        )

    return result(left, right), generate
