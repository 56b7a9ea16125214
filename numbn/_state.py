"""A layer's state as users store it: its names, its version, and its .npz file."""

import math
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from ._common import atomic_write
from ._engine.arrays import placement

VERSION = 1
ARRAYS = ("gamma", "beta", "running_mean", "running_var")

_OUR_NAME = {
    # PyTorch
    "weight": "gamma",
    "bias": "beta",
    "num_batches_tracked": "batches",
    # Chainer
    "avg_mean": "running_mean",
    "avg_var": "running_var",
    "N": "batches",
}


def pack(arrays: Mapping[str, np.ndarray], batches: int) -> dict[str, np.ndarray]:
    """An .npz file cannot name bfloat16, so that is stored as float32, which holds it exactly."""
    state = {
        name: array.astype(np.float32) if array.dtype.name == "bfloat16" else array
        for name, array in arrays.items()
    }
    return state | {"batches": np.array(batches, np.int64), "version": np.array(VERSION, np.int64)}


def unpack(
    state: Mapping[str, Any], current: Mapping[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], int]:
    """The arrays that replace the `current` ones, and the batch count."""
    if not isinstance(state, Mapping):
        raise TypeError(f"the state must map names to arrays, not be {type(state).__name__}")
    if (version := _whole_number("version", state.get("version", VERSION))) > VERSION:
        raise ValueError(f"the state has version {version}; this numbn reads up to {VERSION}")

    keys: dict[str, str] = {}
    for key in state:
        name = _OUR_NAME.get(key, key)
        if name not in (*current, "batches", "version"):
            raise ValueError(f"the state has {key!r}, but this layer has only {', '.join(current)}")
        if name in keys:
            raise ValueError(f"the state has both {keys[name]!r} and {key!r}")
        keys[name] = key
    if missing := [name for name in current if name not in keys]:
        raise ValueError(f"the state has no {' or '.join(missing)}")

    arrays = {name: _like(old, keys[name], state[keys[name]]) for name, old in current.items()}
    batches = _whole_number(keys["batches"], state[keys["batches"]]) if "batches" in keys else 0
    return arrays, batches


def _like(old: np.ndarray, key: str, value: Any) -> np.ndarray:
    array = placement.to_numpy(repr(key), value)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{key!r} in the state has type {array.dtype}, not a float type")
    if array.shape != old.shape:
        raise ValueError(f"{key!r} in the state has shape {array.shape}, not {old.shape}")
    with np.errstate(over="ignore"):
        new = array.astype(old.dtype)
    if (np.isfinite(array) & ~np.isfinite(new)).any():
        raise ValueError(f"{key!r} in the state has values too large for {old.dtype}")
    return new


def _whole_number(key: str, value: Any) -> int:
    array = placement.to_numpy(repr(key), value)
    number = array.item() if array.size == 1 and array.dtype.kind in "iuf" else math.nan
    if not 0 <= number < 2**63 or number % 1:
        raise ValueError(f"{key!r} in the state must be one whole number, not {value!r}")
    return int(number)


def write(file: str | os.PathLike[str] | IO[bytes], state: Mapping[str, Any]) -> None:
    if not isinstance(file, str | os.PathLike):
        np.savez(file, **state)
        return
    with atomic_write(Path(file)) as draft, draft.open("wb") as stream:
        np.savez(stream, **state)


def read(file: str | os.PathLike[str] | IO[bytes], shape: tuple[int, ...]) -> dict[str, Any]:
    """The arrays in an .npz file, if it is no larger than a state for `shape` can be."""
    most = (len(ARRAYS) + 2) * (16 * math.prod(shape) + (1 << 16))
    try:
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:  # type: ignore[arg-type]
            assert archive.zip
            if sum(entry.file_size for entry in archive.zip.infolist()) > most:
                raise ValueError(f"it holds far more than one layer of shape {shape}")
            return dict(archive)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
        raise ValueError(f"{file} is not an .npz file of this layer's state: {error}") from error
