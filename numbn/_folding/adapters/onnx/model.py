"""A model whose large tensors lie apart from its message.

Protobuf copies a tensor's data whenever it is read, set, copied or serialized. Kept apart, each
weight is in memory once, and the message is small enough to copy and edit freely.
"""

import itertools
import uuid
from typing import Any, Self

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ...algebra import Array, FoldError
from ...rules import count
from . import protos

LARGE = 256  # elements. Runtimes and shape inference need shapes and axes in the message itself.

# A large tensor's place in the message is held by a stub: an external tensor whose location starts
# with this, as that of no file does.
STUB = f"#{uuid.uuid4().hex}/"
_numbers = itertools.count()

# Where a float tensor without `raw_data` has its numbers, and the type of their bytes.
_TYPED: dict[int, tuple[Any, str]] = {
    TensorProto.FLOAT: ("float_data", "<f4"),
    TensorProto.DOUBLE: ("double_data", "<f8"),
    TensorProto.FLOAT16: ("int32_data", "<u2"),
    TensorProto.BFLOAT16: ("int32_data", "<u2"),
}


class Model:
    def __init__(self, proto: onnx.ModelProto) -> None:
        self.proto = proto
        self._data: dict[str | None, Array | TensorProto] = {}  # bytes, or a caller's own tensor

    @classmethod
    def of(cls, source: "onnx.ModelProto | Model") -> Self:
        """Return a copy of `source` that shares its large tensors."""
        if isinstance(source, Model):
            model = cls(protos.copy_of(source.proto))
            model._data.update(source._data)
        else:
            model = cls(protos.copy_of(source))
            pairs = zip(*map(protos.dense_tensors, (model.proto, source)), strict=True)
            for tensor, original in pairs:
                if is_large(tensor):
                    model.set_aside(tensor, original)
            model.proto = protos.copy_of(model.proto)
        protos.check(model.proto)
        return model

    def like(self, source: "onnx.ModelProto | Model") -> Any:
        """Return this model in the class of `source`. For a message, the data moves into it."""
        if isinstance(source, Model):
            return self
        stubs = [(t, self._data[protos.location(t)]) for t in self.stubs()]
        self.forget_data()
        while stubs:  # so that each array is freed as the message gains its copy
            tensor, data = stubs.pop()
            if isinstance(data, TensorProto):
                name = tensor.name
                tensor.CopyFrom(data)
                if name != data.name:
                    tensor.name = name
            else:
                protos.point(tensor)
                raw = data.tobytes()
                del data
                tensor.raw_data = raw
                del raw
        return self.proto

    def forget_data(self) -> None:
        self._data.clear()

    def set_aside(self, tensor: TensorProto, data: Array | TensorProto) -> None:
        """Turn `tensor` into a stub for `data`."""
        for field in ("raw_data", "float_data", "double_data", "int32_data"):
            tensor.ClearField(field)
        self._data[location := f"{STUB}{next(_numbers)}"] = data
        protos.point(tensor, location=location)

    def is_stub(self, tensor: TensorProto) -> bool:
        return protos.location(tensor) in self._data

    def stubs(self) -> list[TensorProto]:
        return list(filter(self.is_stub, protos.dense_tensors(self.proto)))

    def has_data(self, tensor: TensorProto | onnx.SparseTensorProto) -> bool:
        return all(protos.location(t) is None or self.is_stub(t) for t in protos.parts(tensor))

    def data(self, stub: TensorProto) -> Array:
        data = self._data[protos.location(stub)]
        return bytes_of(data) if isinstance(data, TensorProto) else data

    def array(self, tensor: TensorProto) -> Array:
        dtype = protos.dtype_of(tensor.data_type)
        if not self.is_stub(tensor):
            return numpy_helper.to_array(tensor)
        if tensor.data_type in _TYPED:
            return self.data(tensor).view(dtype).reshape(tensor.dims)
        raw = self.data(tensor).tobytes()  # onnx knows which types are packed
        return numpy_helper.to_array(
            TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=raw)
        )

    def tensor(self, array: Array, name: str) -> TensorProto:
        if array.size < LARGE:
            return numpy_helper.from_array(array, name)
        data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, data_type=data_type, dims=array.shape)
        self.set_aside(tensor, array.ravel().view(np.uint8))
        return tensor


def is_large(tensor: TensorProto) -> bool:
    has_bytes = tensor.HasField("raw_data") or tensor.data_type in _TYPED
    return has_bytes and count(tensor.dims) >= LARGE and protos.location(tensor) is None


def bytes_of(tensor: TensorProto) -> Array:
    """Return the data of a large tensor, as `raw_data` would hold it."""
    if tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, np.uint8)
    field, dtype = _TYPED[tensor.data_type]
    numbers = getattr(tensor, field)
    try:
        return np.fromiter(numbers, dtype, len(numbers)).view(np.uint8)
    except OverflowError:
        raise FoldError(f"the graph is corrupt: the tensor {tensor.name!r} is malformed") from None
