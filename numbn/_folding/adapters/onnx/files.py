"""ONNX models on disk, with or without external data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from ...algebra import FoldError
from . import protos
from .model import STUB, Model, bytes_of, is_large

_MOST_INLINE = 2**31 - 1  # bytes: protobuf's limit


def load(path: Path) -> tuple[Model, list[Path]]:
    """Return the model with all its data, and the external files which that came from."""
    model = Model(_parse(path))
    data_files: dict[Path, None] = {}
    for stored in protos.tensors(model.proto):
        for tensor in protos.parts(stored):
            loaded = tensor
            if protos.location(tensor) is not None:
                loaded = protos.copy_of(tensor)  # whose memory, unlike the model's, is soon freed
                data_files[_load_data(loaded, path.parent)] = None
            if tensor is stored and is_large(loaded):  # onnx checks sparse tensors only inline
                model.set_aside(tensor, bytes_of(loaded))
            elif loaded is not tensor:
                tensor.CopyFrom(loaded)
    return Model.of(model), list(data_files)


def save(model: Model, path: Path, *, external: bool = False) -> list[Path]:
    """Write the model, and return the data file that was written beside it, if any.

    The large tensors go into that file if `external`, or if the model cannot hold them.
    """
    pieces = [] if external else _serialized(model.proto, model)
    if pieces and sum(map(len, pieces)) <= _MOST_INLINE:
        with path.open("wb") as stream:
            stream.writelines(pieces)
        return []

    model, data_file = Model.of(model), path.with_name(f"{path.name}.data")
    if stubs := model.stubs():
        with data_file.open("wb") as stream:
            for stub in stubs:
                offset, length = stream.tell(), stream.write(model.data(stub).data)
                protos.point(stub, location=data_file.name, offset=offset, length=length)
    path.write_bytes(model.proto.SerializeToString())
    return [data_file] if stubs else []


def repoint(source: Path, target: Path, names: Mapping[str, str]) -> None:
    """Copy the model `source`, without its data, so that it calls each data file by a new name."""
    proto = _parse(source)
    for tensor in protos.dense_tensors(proto):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = names[entry.value]
    target.write_bytes(proto.SerializeToString())


def _parse(path: Path) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        raise FoldError(f"{str(path)!r} is corrupt, or not an ONNX model") from None


def _load_data(tensor: onnx.TensorProto, folder: Path) -> Path:
    location = protos.location(tensor) or ""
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
    protos.point(tensor)  # older versions of onnx leave the location
    return path


def _serialized(message: Any, model: Model) -> list[memoryview]:
    """Serialize `message` in pieces, with the data of each stub as one that is not copied.

    Protobuf would take twice the model's size for it. Fields may come in any order, so those that
    can hold stubs are put after the others.
    """
    if STUB.encode() not in (whole := message.SerializeToString()):
        return [memoryview(whole)]
    rest, pieces = protos.copy_of(message), []
    if isinstance(message, onnx.TensorProto):
        protos.point(rest)
        pieces += _field(message.RAW_DATA_FIELD_NUMBER, [model.data(message).data])
    else:
        for field, value in message.ListFields():
            if field.message_type:
                rest.ClearField(field.name)
                for item in [value] if hasattr(value, "ListFields") else value:
                    pieces += _field(field.number, _serialized(item, model))
    return [memoryview(rest.SerializeToString()), *pieces]


def _field(number: int, pieces: list[memoryview]) -> list[memoryview]:
    """Put a field's tag and length before its contents, each in groups of seven bits."""
    header = bytearray()
    for value in (number << 3 | 2, sum(map(len, pieces))):
        while value > 127:
            header.append(value & 127 | 128)
            value >>= 7
        header.append(value)
    return [memoryview(header), *pieces]
