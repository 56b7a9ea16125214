"""A formula of `maths`, as a value that `@njit` code can be passed and can call.

It takes and gives tuples of vectors. A call of it becomes its arithmetic, in place, so Numba has
only the loops to compile.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.typing import signature
from numba.extending import intrinsic, lower_builtin, models, register_model

from .. import symbols
from ..maths import Names, Routine, absent_value
from ..symbols import FLOAT64, Builder, Symbol, Value, call, constant, convert
from .vectors import LANES, Vector, lanes_of, splat, tuple_of


class Formula(types.Callable, types.Dummy):
    """The Numba type of a routine that computes in `number`.

    Args:
        passed: The names of the members of each tuple that it is called with.
        terms: A routine that goes on in float64, from what the first one gives.
    """

    def __init__(
        self, routine: Routine, passed: tuple[Names, ...], number: Any, terms: Routine | None = None
    ) -> None:
        self.routine, self.passed, self.number, self.terms = routine, passed, number, terms
        super().__init__(f"Formula({routine.name}, {passed}, {number}, {terms and terms.name})")

    @property
    def mangling_args(self) -> Any:
        return self.routine.name, ()

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        member = Vector(types.float64 if self.terms else self.number)
        result = tuple_of(member, len((self.terms or self.routine).gives))
        return signature(result, *arguments, recvr=self)

    def get_call_signatures(self) -> Any:
        return (), True

    def get_impl_key(self, signature: Any) -> Any:
        return Formula


register_model(Formula)(models.OpaqueModel)


@lower_builtin(Formula, Formula, types.VarArg(types.Any))
def _call(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
    formula = signature.args[0]
    number = context.get_value_type(formula.number)

    def as_vector(value: Value) -> Value:
        value = convert(builder, value, number)
        return splat(builder, value) if value.type == number else value

    groups = []
    for passed, taken, group in zip(formula.passed, formula.routine.takes, values[1:], strict=True):
        named = dict(zip(passed, cgutils.unpack_tuple(builder, group), strict=True))
        groups.append([as_vector(named[name]) for name in taken])
    found = symbols.evaluate(builder, formula.routine, groups, lanes_of(number))
    if formula.terms:
        found = symbols.evaluate(
            builder, formula.terms, [_widen(builder, found)], lanes_of(FLOAT64)
        )
    return context.make_tuple(builder, signature.return_type, found)


def _widen(builder: Builder, vectors: list[Value]) -> list[Value]:
    """The vectors in float64. The first of them is about to have a pivot subtracted.

    That one is multiplied by a 1 that LLVM cannot see through, so that the subtraction becomes a
    fused multiply-add with the same result. On AMD, conversions and additions share two of the
    four pipes, and this gives the other two their half of the work.
    """
    first, *others = (convert(builder, each, FLOAT64) for each in vectors)
    if len(others) > 2 and LANES == 8:  # the sums of three inputs leave no register for the 1
        return [first, *others]
    ones = splat(builder, call(builder, "llvm.arithmetic.fence.f64", FLOAT64, FLOAT64(1)))
    return [(Symbol(builder, first) * Symbol(builder, ones)).value, *others]


@intrinsic
def absent_values(typing: Any, formula: Formula) -> Any:
    """What each of a formula's per-channel arguments stands for if the caller passed None."""
    vectors = [constant(lanes_of(FLOAT64), absent_value(name)) for name in formula.passed[1]]
    result = tuple_of(Vector(types.float64), len(vectors))
    return result(formula), lambda context, builder, *_: context.make_tuple(
        builder, result, vectors
    )
