"""The two containers of a whole model: a zip archive, and one HDF5 file."""

import json
import shutil
import tempfile
import weakref
import zipfile
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path

import h5py

from ...algebra import FoldError
from ...rules import MALFORMED
from ...untrusted import check_declared_size, check_regular, reading
from . import hdf5, limits
from .storage import ByName, ByPosition, Storage
from .topology import Model, parse

_CONFIG, _WEIGHTS, _ASSETS = "config.json", "model.weights.h5", "assets/"
_CONFIG_ATTRIBUTE = "model_config"


@dataclass(eq=False)
class Saved:
    """A model, and its file, which stays open for as long as this object lives."""

    model: Model
    storage: Storage
    archive: zipfile.ZipFile | None = None


def holds_model(path: Path) -> bool:
    """Tell an HDF5 file with a whole model from one with weights alone."""
    with _reading(path), h5py.File(path, "r") as file:
        return _CONFIG_ATTRIBUTE in file.attrs


def load(path: Path) -> tuple[Saved, list[Path]]:
    """Return the model, and its data files, of which these formats have none."""
    with _reading(path), ExitStack() as stack:
        # Up to version 2.11, Keras wrote HDF5 under either suffix.
        is_archive = path.suffix.lower() == ".keras" and not h5py.is_hdf5(path)
        saved = _load_archive(path, stack) if is_archive else _load_hdf5(path, stack)
        weakref.finalize(saved, stack.pop_all().close)
    return saved, []


def save(saved: Saved, path: Path, *, external: bool) -> list[Path]:
    config = json.dumps(saved.model.owner.entry).encode()
    tree = saved.storage.tree()
    if saved.archive is None:
        tree.attributes[_CONFIG_ATTRIBUTE] = config
        tree.attributes.pop("training_config", None)
        path.write_bytes(hdf5.image(tree))
        return []

    assert isinstance(saved.storage, ByPosition)
    moves = saved.storage.moves()
    with zipfile.ZipFile(path, "w") as archive:
        for name in dict.fromkeys(saved.archive.namelist()):
            if name in (_CONFIG, _WEIGHTS):
                data = config if name == _CONFIG else hdf5.image(tree)
            else:
                with _reading(Path(str(saved.archive.filename))):
                    data = saved.archive.read(name)
            archive.writestr(zipfile.ZipInfo(_moved(name, moves)), data)
    return []


def _reading(path: Path) -> AbstractContextManager[None]:
    check_regular(path)
    return reading(path, "no Keras model")


def _load_archive(path: Path, stack: ExitStack) -> Saved:
    archive = stack.enter_context(zipfile.ZipFile(path))
    size = path.stat().st_size
    check_declared_size(sum(member.file_size for member in archive.infolist()), size)
    for name in (_CONFIG, _WEIGHTS):
        if name not in archive.namelist():
            raise FoldError(f"the archive has no {name}")
    _check_config_size(archive.getinfo(_CONFIG).file_size)
    model = _parse(archive.read(_CONFIG))

    # HDF5 reads here and there, which a member of an archive does not allow at any speed.
    unpacked = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    with archive.open(_WEIGHTS) as member:
        shutil.copyfileobj(member, unpacked)
    root = hdf5.read(stack.enter_context(h5py.File(unpacked, "r")), size)
    return Saved(model, ByPosition(model, root), archive)


def _load_hdf5(path: Path, stack: ExitStack) -> Saved:
    root = hdf5.read(stack.enter_context(h5py.File(path, "r")), path.stat().st_size)
    if _CONFIG_ATTRIBUTE not in root.attributes:
        raise FoldError("it holds weights but no model, so name it .h5 and use `numbn plan`")
    if hdf5.text(root.attributes.get("keras_version", "")).startswith(("0.", "1.")):
        raise FoldError("it is from Keras 1: load it with Keras 2, and save it again")
    config = root.attributes.pop(_CONFIG_ATTRIBUTE)
    _check_config_size(len(config))
    model = _parse(config)
    return Saved(model, ByName(model, root))


def _check_config_size(size: int) -> None:
    if size > limits.CONFIG_BYTES:
        raise FoldError(f"its config is larger than the limit of {limits.CONFIG_BYTES >> 20} MiB")


def _parse(config: str | bytes) -> Model:
    try:
        return parse(config)
    except FoldError:
        raise
    except MALFORMED as error:
        raise FoldError(f"its config is not that of a Keras model ({error!r:.160})") from error


def _moved(name: str, moves: dict[str, str]) -> str:
    """Return the name of a member, which changes if it is the asset of a layer that has moved."""
    if name.startswith(_ASSETS):
        parts = name.removeprefix(_ASSETS).split("/", limits.DEPTH)
        for end in range(len(parts), 0, -1):
            if new := moves.get("/".join(parts[:end])):
                return _ASSETS + "/".join([new, *parts[end:]])
    return name
