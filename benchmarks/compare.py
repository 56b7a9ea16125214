"""Print numbn's speed and error beside its peers' and the floor: python -m benchmarks.compare"""

import argparse
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from . import fused
from .contenders import PEERS, is_installed, ours
from .floor import floor
from .grid import DTYPES, EPS, GRID, MOST_ERROR, OFF_GRID, OPERATIONS, Batch, Shape
from .tables import Cell, error_of, microseconds, print_heading, print_row
from .timing import race

LARGE = 1_000_000  # bytes of input from which the floor is memory, not the cost of a call


def _expected(batch: Batch, operation: str) -> np.ndarray:
    from tests.reference import Reference

    given = (batch.mean, batch.var) if operation == "inference" else ()
    reference = Reference(batch.x, batch.gamma, (batch.axis,), EPS, *given)
    if operation == "backward":
        return reference.backward(batch.gy)[0]
    if operation == "second order":
        return reference.double_backward(batch.gy, batch.ggx, batch.gggamma, batch.ggbeta)[0]
    return reference.forward(batch.beta)


def measure(
    shape: Shape, dtype: str, peers: Sequence[str], operations: Sequence[str]
) -> Iterator[Cell]:
    batch = Batch.random(shape, dtype)
    contenders = {"numbn": ours(batch)} | {name: PEERS[name](batch) for name in peers}
    for operation in operations:
        calls = {name: own[operation] for name, own in contenders.items() if operation in own}
        expected = _expected(batch, operation)
        errors = {name: error_of(call()[0], expected, batch.axis) for name, call in calls.items()}
        if not errors["numbn"] <= MOST_ERROR[dtype]:
            raise SystemExit(f"{operation} on {shape} is off by {errors['numbn']:.1e}")
        del expected
        seconds = race(calls | {"floor": floor(batch)[operation]})
        yield Cell(str(shape), operation, batch.x.nbytes, seconds, errors)


def print_summary(cells: Sequence[Cell], names: Sequence[str]) -> None:
    print_heading("worst cell", "operation", "its ratio", "speedup", "÷ floor", *names)
    for operation in dict.fromkeys(cell.operation for cell in cells):
        own = [cell for cell in cells if cell.operation == operation]
        worst = min(own, key=lambda cell: cell.speedup)
        large = [cell.over_floor for cell in own if cell.nbytes >= LARGE]
        errors = [[cell.errors[name] for cell in own if name in cell.errors] for name in names]
        print_row(
            worst.shape,
            operation,
            f"{worst.speedup:.2f}",
            f"{geometric_mean(cell.speedup for cell in own):.2f}" if len(names) > 1 else "",
            f"{geometric_mean(large):.2f}" if large else "",
            *(f"{max(each):.0e}" if each else "" for each in errors),
        )
    print(
        "\nspeedup: over each cell's fastest peer, by geometric mean. ÷ floor: likewise, for inputs"
        "\nof 1 MB and more. Under each name: its largest error, relative to the largest value."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="default: all that are installed")
    parser.add_argument("--shapes", nargs="+", choices=GRID | OFF_GRID, metavar="SHAPE")
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--off-grid", action="store_true", help="odd shapes, in place of the grid")
    parser.add_argument("--chart", type=Path, help="also draw the speedups, as .svg or .png")
    parser.add_argument("--fused", action="store_true", help="a norm with its activation")
    parser.add_argument(
        "--activations", nargs="+", choices=fused.ACTIVATIONS, default=fused.ACTIVATIONS
    )
    parser.add_argument("--residual", action="store_true", help="with --fused, a sum between them")
    options = parser.parse_args()
    peers = options.peers
    if peers is None:
        peers = list(filter(is_installed, PEERS))
    if options.chart and not peers:
        parser.error("--chart needs a peer: install PyTorch, JAX or oneDNN")
    if options.chart and not importlib.util.find_spec("matplotlib"):  # said before the long race
        parser.error("--chart needs matplotlib: install the bench extra")

    names, cells = ["numbn", *peers], []
    print(f"Median microseconds per call, {options.dtype}")
    shapes = options.shapes or (OFF_GRID if options.off_grid else GRID)
    if options.fused:
        fused.print_tables([(GRID | OFF_GRID)[shape] for shape in shapes], options, peers)
        return
    print_heading("shape", "operation", *names, "floor", "speedup", "÷ floor")
    for shape in shapes:
        for cell in measure((GRID | OFF_GRID)[shape], options.dtype, peers, options.operations):
            cells.append(cell)
            times = [microseconds(cell.seconds.get(name)) for name in [*names, "floor"]]
            print_row(
                shape, cell.operation, *times, f"{cell.speedup:.2f}", f"{cell.over_floor:.2f}"
            )
    print_summary(cells, names)
    if options.chart:
        from .chart import draw

        draw(cells, options.dtype, options.chart)


if __name__ == "__main__":
    main()
