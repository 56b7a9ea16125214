"""`Moments.merge` as an operation, for device arrays that have no arithmetic of their own."""

from ..maths import Operation, Reals, Rounding, Solution, formula, formulas


@formula
def _solve(sums: Reals, given: Reals, counts: Reals, rounded: Rounding) -> Solution:
    left = formulas.moment_sums(counts[0], given[0], given[1], given[2])
    right = formulas.moment_sums(counts[1], given[3], given[4], given[5])
    return formulas.statistics(formulas.merge_moments(left, right)), ()


# x only lends its shape, and the two counts go where the settings usually do.
_GIVEN = "mean", "_residual", "var", "other.mean", "other._residual", "other.var"
MERGE = Operation("merge", ("x",), _GIVEN, None, _solve, None, results=3, precise=True)
