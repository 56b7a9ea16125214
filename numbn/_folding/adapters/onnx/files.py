"""ONNX models on disk, with or without external data."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from ...algebra import FoldError
from . import protos

# Protobuf stops at 2 GiB. The rest is left for the nodes.
_MOST_INLINE = 2**31 - 2**27
_LEAST_EXTERNAL = 1024  # bytes. Runtimes need shapes and axes in the model itself.


def load(path: Path) -> tuple[onnx.ModelProto, list[Path]]:
    """Return the model with all its data, and the external files which that came from."""
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        raise FoldError(f"{str(path)!r} is corrupt, or not an ONNX model") from None
    data_files: dict[Path, None] = {}
    for tensor in filter(external_data_helper.uses_external_data, protos.tensors(model)):
        data_files[_load_data(tensor, path.parent)] = None
    return model, list(data_files)


def save(model: onnx.ModelProto, path: Path, *, external: bool = False) -> list[Path]:
    """Write the model, and return the data file that was written beside it, if any.

    If `external`, or if they are too large, the weights move out of `model` and into that file.
    """
    data_file = path.with_name(f"{path.name}.data")
    sizes = [(tensor, len(tensor.raw_data)) for tensor in protos.tensors(model)]
    large = [tensor for tensor, size in sizes if size >= _LEAST_EXTERNAL]
    moves = large and (external or sum(size for _, size in sizes) > _MOST_INLINE)
    if moves:
        with data_file.open("wb") as stream:
            for tensor in large:
                offset, length = stream.tell(), stream.write(tensor.raw_data)
                external_data_helper.set_external_data(tensor, data_file.name, offset, length)
                tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    return [data_file] if moves else []


def _load_data(tensor: onnx.TensorProto, folder: Path) -> Path:
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    described = f"the external data file {location!r}"
    try:
        path = folder / location
        if not path.resolve().is_relative_to(folder.resolve()):
            raise FoldError(f"{described} lies outside the model's folder")
        if not path.is_file():
            raise FoldError(f"{described} is missing")
        external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    except FoldError:
        raise
    except (onnx.checker.ValidationError, TypeError, ValueError) as error:
        raise FoldError(f"{described} cannot be read: {str(error)!r}") from None
    tensor.data_location = onnx.TensorProto.DEFAULT  # older versions of onnx leave these
    del tensor.external_data[:]
    return path
