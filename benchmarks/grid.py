"""The shapes, operations and data that every speed figure is measured on."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

OPERATIONS = ("inference", "forward", "backward", "second order")
DTYPES = {
    "float32": np.float32,
    "float64": np.float64,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
}
MOST_ERROR = {"float32": 2e-6, "float64": 1e-12, "float16": 2**-10, "bfloat16": 2**-7}
EPS, DECAY = 1e-5, 0.9


class Shape(NamedTuple):
    sizes: tuple[int, ...]
    axis: int = 1  # of the channels

    def __str__(self) -> str:
        return "x".join(map(str, self.sizes)) + (" last" if self.axis != 1 else "")


def _named(*shapes: Shape) -> dict[str, Shape]:
    return {str(shape): shape for shape in shapes}


GRID = _named(
    Shape((32, 64, 56, 56)),
    Shape((32, 256, 14, 14)),
    Shape((32, 512, 7, 7)),
    Shape((8, 3, 224, 224)),
    Shape((64, 128, 4)),
    Shape((4, 1, 64, 64, 64)),
    Shape((32, 56, 56, 64), axis=3),
    Shape((32, 14, 14, 256), axis=3),
    Shape((8, 224, 224, 3), axis=3),
    Shape((4096, 1024)),
    Shape((256, 512)),
    Shape((65536, 8)),
    Shape((32, 64)),
    Shape((64, 64, 112, 112)),
)

# A check that the kernels suit kinds of shape, not the sizes above.
OFF_GRID = _named(
    Shape((17, 37, 23, 29)),
    Shape((13, 19, 21, 67), axis=3),
    Shape((1_000_003, 1)),
    Shape((16, 100_000)),
    Shape((2, 256, 28, 28)),
    Shape((2, 2048, 3, 3)),
    Shape((128, 256, 3, 3)),
    Shape((512, 64, 20)),
    Shape((100_000, 10)),
)


class Batch(NamedTuple):
    """The arguments of all four operations. Per-channel arrays are at least float32."""

    x: np.ndarray
    gy: np.ndarray
    ggx: np.ndarray
    gamma: np.ndarray
    beta: np.ndarray
    mean: np.ndarray
    var: np.ndarray
    gggamma: np.ndarray
    ggbeta: np.ndarray
    axis: int

    @classmethod
    def random(cls, shape: Shape, dtype: str = "float32") -> "Batch":
        rng = np.random.default_rng(0)
        full = [
            rng.standard_normal(shape.sizes, np.float32).astype(DTYPES[dtype], copy=False)
            for _ in range(3)
        ]
        kind = np.float64 if dtype == "float64" else np.float32
        rows = [rng.uniform(0.5, 1.5, shape.sizes[shape.axis]).astype(kind) for _ in range(6)]
        return cls(*full, *rows, shape.axis)
