"""Batches for recalibration, from NumPy's files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from ...algebra import Array, FoldError
from .runtime import required_inputs


def fixed_batch_size(model: onnx.ModelProto) -> int | None:
    sizes = (
        dim.dim_value for i in required_inputs(model) for dim in i.type.tensor_type.shape.dim[:1]
    )
    return next((size for size in sizes if size > 0), None)


def load(path: Path, model: onnx.ModelProto) -> dict[str, Array]:
    """Return an array for each of the model's inputs, with the samples along the first axis."""
    names = [info.name for info in required_inputs(model)]
    try:
        stored = np.load(path, mmap_mode="r")
        if isinstance(stored, np.ndarray):
            found = dict.fromkeys(names[:1], stored)
        else:
            with stored:
                found = {name: np.asarray(stored[name]) for name in names if name in stored}
    except (FileNotFoundError, IsADirectoryError, PermissionError, MemoryError):
        raise
    except Exception:  # for damaged bytes, zipfile, zlib and NumPy share no other base
        raise FoldError(f"{str(path)!r} is no .npy or .npz file of numbers") from None
    if not found or len(found) != len(names):
        raise FoldError(f"{str(path)!r} must hold an array named for each input: {names}")
    if len({array.shape[:1] for array in found.values()}) > 1 or not found[names[0]].ndim:
        raise FoldError(f"the arrays in {str(path)!r} must have one row for each sample")
    return found


def number_in(samples: dict[str, Array]) -> int:
    return len(next(iter(samples.values())))


def split(samples: dict[str, Array], size: int) -> Iterator[dict[str, Array]]:
    for start in range(0, number_in(samples), size):
        yield {name: array[start : start + size] for name, array in samples.items()}


def cut_to_size(
    batch: dict[str, Array], size: int | None
) -> Iterator[tuple[dict[str, Array], bool]]:
    """Yield batches of a model's fixed `size`, and whether each is made of copies of one sample."""
    lengths = {array.shape[:1] for array in batch.values()}
    if size is None or len(lengths) > 1 or () in lengths:  # the latter two have no batch axis
        yield batch, False
        return
    for part in split(batch, size):
        if number_in(part) == size:
            yield part, False
        else:
            for sample in split(part, 1):
                yield {name: array.repeat(size, axis=0) for name, array in sample.items()}, True
