"""Tables: small matrices with a column for each channel, such as its sums or its coefficients.

A loop knows from a table's type how many rows it has. So it reads and writes a column as a tuple:
of numbers by `get` and `put`, and of vectors, for LANES columns, by `fetch` and `keep`.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic, models, register_model
from numba.np.arrayobj import populate_array

from ..symbols import Builder, Value, constant, convert
from .memory import CACHE_LINE, Matrix, on_arrays
from .vectors import INT64, LANES, Vector, lanes_of, tuple_of


class Table(types.Array):
    def __init__(self, number: Any, rows: int) -> None:
        self.rows = rows
        super().__init__(number, 2, "A", name=f"Table({number}, {rows})")

    @property
    def key(self) -> Any:
        return self.name

    @property
    def mangling_args(self) -> Any:
        return "Table", (self.dtype, self.rows)


register_model(Table)(models.ArrayModel)


@intrinsic
def new_tables(typing: Any, number: Any, count: Any, rows: Any, columns: Any) -> Any:
    """`np.empty((count, rows, columns), number)` from a cache line. From where Numba's arrays
    start, every other vector would straddle two lines, which makes the loops a third slower."""
    kind = types.Array(number.dtype, 3, "C")

    def generate(context: Any, builder: Builder, _: Any, values: Any) -> Value:
        strides = [INT64(kind.dtype.bitwidth // 8)]
        for size in reversed(values[1:]):
            strides.insert(0, builder.mul(size, strides[0]))
        memory = context.nrt.meminfo_alloc_aligned(builder, strides.pop(0), CACHE_LINE)
        array = context.make_array(kind)(context, builder)
        data = builder.bitcast(context.nrt.meminfo_data(builder, memory), array.data.type)
        populate_array(array, data, values[1:], strides, strides[-1], meminfo=memory)
        return array._getvalue()

    return kind(number, *[types.intp] * 3), generate


def _accessors(lanes: int) -> tuple[Any, Any]:
    """The two intrinsics that read and write one column, or LANES columns."""

    def pointers(builder: Builder, kind: Table, table: Matrix, column: Value) -> list[Value]:
        member = lanes_of(table.stored) if lanes > 1 else table.stored
        places = [table.pointer(INT64(row), column, INT64(lanes)) for row in range(kind.rows)]
        return [builder.bitcast(at, member.as_pointer()) for at in places]

    def read(typing: Any, table: Table, column: Any) -> Any:
        def emit(builder: Builder, *where: Any) -> list[Value]:
            return [builder.load(at, align=4) for at in pointers(builder, table, *where)]

        result = tuple_of(Vector(table.dtype) if lanes > 1 else table.dtype, table.rows)
        return on_arrays(result, [table, types.intp], emit)

    def write(typing: Any, table: Table, column: Any, entry: Any) -> Any:
        def emit(builder: Builder, matrix: Matrix, column: Value, members: list[Value]) -> None:
            for at, member in zip(pointers(builder, table, matrix, column), members, strict=True):
                builder.store(convert(builder, member, matrix.stored), at, align=4)

        return on_arrays(types.none, [table, types.intp, entry], emit)

    return intrinsic(read), intrinsic(write)


get, put = _accessors(1)
fetch, keep = _accessors(LANES)


def _filled(number: float) -> Any:
    def entry(typing: Any, table: Table) -> Any:
        def emit(_: Builder, matrix: Matrix) -> list[Value]:
            return [constant(lanes_of(matrix.stored), number)] * table.rows

        return on_arrays(tuple_of(Vector(table.dtype), table.rows), [table], emit)

    return intrinsic(entry)


zeros = _filled(0.0)
negative_zeros = _filled(-0.0)  # adding to −0 changes no value, so LLVM leaves that addition out
