"""Batches for recalibration, from NumPy's files."""

import math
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


def split(samples: dict[str, Array], size: int, *, exact: bool) -> list[dict[str, Array]]:
    """Cut into batches of `size`. Unless `exact`, even them out, so that the last is not tiny."""
    total = number_in(samples)
    covered = total - total % size if exact else total
    number = math.ceil(covered / size)
    parts = (slice(i * covered // number, (i + 1) * covered // number) for i in range(number))
    return [{name: array[part] for name, array in samples.items()} for part in parts]
