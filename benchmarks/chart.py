"""The comparison as a picture: a bar for each cell's speedup over its fastest peer."""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any


def draw(cells: Sequence[Any], dtype: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "numbn"})
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    figure.suptitle(
        f"numbn's speed over the fastest peer for each shape, {dtype}; each panel to its own scale"
    )
    operations = dict.fromkeys(cell.operation for cell in cells)
    (panels,) = figure.subplots(1, len(operations), sharey=True, squeeze=False)
    for axes, operation in zip(panels, operations, strict=True):
        speedups = {cell.shape: cell.speedup for cell in cells if cell.operation == operation}
        bars = axes.barh(list(speedups), list(speedups.values()), color="#2a7ab0")
        axes.bar_label(bars, fmt="%.1f", padding=2)
        axes.axvline(1, color="#c0392b", linewidth=1)
        axes.set_title(f"{operation}: {geometric_mean(speedups.values()):.1f}×")
        axes.set(xticks=[1], xticklabels=["peer"], ylim=(len(speedups) - 0.4, -0.6))
        axes.margins(x=0.2)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
