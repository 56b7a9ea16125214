"""Numba's types for what the functions return. Each becomes its Python class on the way out."""

import functools
from collections.abc import Mapping
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed, lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import NativeValue, box, intrinsic, models, register_model, typeof_impl, unbox

from .._engine.maths import PLAIN, Fusion
from .._results import Moments, Stats

STATS = "mean var inv_std channel_axis eps remainder scale shift slope mask ratio offset"
MOMENTS = "count mean var _residual"


class _Fields:
    """A struct of named members. The `fusion` of a Stats is part of its type."""

    def describe(self, cls: type, members: Mapping[str, Any], fusion: Fusion) -> None:
        self.cls, self.members, self.fusion = cls, dict(members), fusion
        self.name = f"{cls.__name__}({self.members}, {fusion})"

    @property
    def key(self) -> Any:
        return self.name

    @property
    def mangling_args(self) -> Any:
        return self.cls.__name__, (*self.members.values(), *map(str, self.fusion))

    @property
    def as_tuple(self) -> Any:
        return types.BaseTuple.from_types(list(self.members.values()))


class Record(_Fields, types.Type):
    """The type of a Stats or a Moments."""

    def __init__(self, cls: type, members: Mapping[str, Any], fusion: Fusion) -> None:
        self.describe(cls, members, fusion)


class Unpacking(_Fields, types.NamedTuple):
    """The type of some gradients: a named tuple, with more members that unpacking leaves out."""

    def __init__(self, cls: Any, members: Mapping[str, Any], fusion: Fusion) -> None:
        super().__init__([members[name] for name in cls._fields], cls)
        self.describe(cls, members, fusion)


@register_model(Record)
@register_model(Unpacking)
class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: _Fields) -> None:
        super().__init__(manager, kind, list(kind.members.items()))


@infer_getattr
class _RecordAttributes(AttributeTemplate):
    key: Any = Record

    def generic_resolve(self, kind: _Fields, name: str) -> Any:
        return kind.members.get(name)


@infer_getattr
class _UnpackingAttributes(_RecordAttributes):
    key = Unpacking


@lower_getattr_generic(Record)
@lower_getattr_generic(Unpacking)
def _(context: Any, builder: Any, kind: _Fields, value: Any, name: str) -> Any:
    member = builder.extract_value(value, list(kind.members).index(name))
    return impl_ret_borrowed(context, builder, kind.members[name], member)


def _repacked(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """From a tuple to a struct of the same members, or back."""
    return context.make_tuple(builder, kind, cgutils.unpack_tuple(builder, value))


@functools.cache
def maker(cls: type, names: str, fusion: Fusion = PLAIN) -> Any:
    """An intrinsic that makes a `cls` from a tuple of the members with these names."""

    @intrinsic
    def make(typing: Any, members: Any) -> Any:
        named = dict(zip(names.split(), map(types.unliteral, members), strict=True))
        kind = (Unpacking if issubclass(cls, tuple) else Record)(cls, named, fusion)

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return impl_ret_borrowed(
                context, builder, kind, _repacked(context, builder, values[0], kind)
            )

        return kind(kind.as_tuple), generate

    return make


def _to_python(cls: Any, names: tuple[str, ...], fusion: Fusion, members: tuple[Any, ...]) -> Any:
    named = dict(zip(names, members, strict=True))
    if cls is Stats:
        named["r"] = named.pop("inv_std")
        return Stats(named, named.pop("channel_axis"), named.pop("eps"), named.pop("slope"), fusion)
    if cls is Moments:
        return Moments(**named)
    gradients = cls(*map(named.pop, cls._fields))
    vars(gradients).update(named)
    return gradients


def _from_python(given: Stats | Moments) -> tuple[Any, ...]:
    if isinstance(given, Moments):
        return tuple(getattr(given, name) for name in MOMENTS.split())
    return tuple(getattr(given, name, given._kept.get(name)) for name in STATS.split())


def _call_python(c: Any, function: Any, argument: Any) -> Any:
    callable = c.pyapi.unserialize(c.pyapi.serialize_object(function))
    found = c.pyapi.call_function_objargs(callable, [argument])
    c.pyapi.decref(callable)
    return found


@box(Record)
@box(Unpacking)
def _(kind: _Fields, value: Any, c: Any) -> Any:
    members = c.box(kind.as_tuple, _repacked(c.context, c.builder, value, kind.as_tuple))
    found = _call_python(
        c, functools.partial(_to_python, kind.cls, (*kind.members,), kind.fusion), members
    )
    c.pyapi.decref(members)
    return found


@unbox(Record)
def _(kind: Record, given: Any, c: Any) -> NativeValue:
    members = _call_python(c, _from_python, given)
    native = c.unbox(kind.as_tuple, members)
    c.pyapi.decref(members)
    return NativeValue(
        _repacked(c.context, c.builder, native.value, kind), native.is_error, native.cleanup
    )


@typeof_impl.register(Stats)
@typeof_impl.register(Moments)
def _(given: Stats | Moments, c: Any) -> Any:
    members = [typeof_impl(member, c) for member in _from_python(given)]
    names, fusion = (STATS, given._fusion) if isinstance(given, Stats) else (MOMENTS, PLAIN)
    return (
        None
        if None in members
        else Record(type(given), dict(zip(names.split(), members, strict=True)), fusion)
    )
