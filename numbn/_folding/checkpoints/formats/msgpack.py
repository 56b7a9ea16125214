"""What Flax's `serialization` writes: nested maps, with arrays as an extension type.

There is no record, since Flax would take any further entry for a variable.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ...._common import named, require
from ...algebra import Array, FoldError
from .checkpoint import Checkpoint
from .edit import Edit, Entry
from .source import outline
from .tree import Tree, is_blank

_ARRAY = 1  # the extension's code. Its data is a packed (shape, name of the type, bytes).
# No value may reach 2 GiB, so a large array is a map with this key, a shape and flat chunks.
_CHUNKED = "__msgpack_chunked_array__"
_CHUNK_BYTES = 1 << 30


class Msgpack(Checkpoint):
    name = "Flax msgpack"
    suffixes = (".msgpack",)

    def _open(self, resources: ExitStack) -> None:
        self._msgpack = require("msgpack", extra="flax", purpose="reading .msgpack files")
        # The format has no index. So this reads through the file, and keeps no array.
        tree = self._unpack(lambda _, shape: outline(shape), lambda _, shape: outline(shape))
        self.outlines = {
            key: leaf if isinstance(leaf, np.ndarray) else outline(())
            for key, leaf in tree.leaves.items()
            if not is_blank(leaf)
        }

    @cached_property
    def _tree(self) -> Tree:
        return self._unpack(np.reshape, lambda chunks, shape: np.concatenate(chunks).reshape(shape))

    def _load(self, key: str) -> Array:
        return np.asarray(self._tree.leaves[key])

    def _unpack(
        self,
        from_flat: Callable[[Array, list[int]], Array],
        from_chunks: Callable[[list[Array], list[int]], Array],
    ) -> Tree:
        def extension(code: int, data: bytes) -> Any:
            if code != _ARRAY:
                return self._msgpack.ExtType(code, data)
            shape, dtype, numbers = self._msgpack.unpackb(data)
            return from_flat(np.frombuffer(numbers, named(dtype)), shape)

        def unchunked(entries: dict[Any, Any]) -> Any:
            if _CHUNKED not in entries:
                return entries
            return from_chunks(_listed(entries["chunks"]), _listed(entries["shape"]))

        with self.path.open("rb") as stream:
            unpacker = self._msgpack.Unpacker(
                stream,
                ext_hook=extension,
                object_hook=unchunked,
                strict_map_key=False,
                max_buffer_size=min(self._file_size, 2**31 - 1),  # also bounds declared lengths
            )
            root = unpacker.unpack()
            if unpacker.tell() < self._file_size:
                raise ValueError("there is more after its first value")
        if not isinstance(root, dict):
            raise FoldError(f"it holds a {type(root).__name__}, not a map of variables")
        return Tree(root)

    def _write(self, path: Path, edit: Edit, record: str) -> None:
        def leaf_of(entry: Entry) -> Any:
            return entry.array(self._tree.leaves.__getitem__)

        with path.open("wb") as stream:
            self._pack(self._tree.edited(edit, leaf_of), stream)

    def _pack(self, value: Any, stream: BinaryIO) -> None:
        """Write leaf by leaf. The library would first pack the whole file in memory."""
        if isinstance(value, np.ndarray) and value.nbytes > _CHUNK_BYTES:
            chunks = np.array_split(
                value.ravel(), -(-value.size // (_CHUNK_BYTES // value.itemsize))
            )
            value = {_CHUNKED: True, "shape": _numbered(value.shape), "chunks": _numbered(chunks)}
        if not isinstance(value, dict):
            stream.write(self._msgpack.packb(value, default=self._as_extension))
            return
        stream.write(self._msgpack.Packer().pack_map_header(len(value)))
        for name, item in value.items():
            self._pack(name, stream)
            self._pack(item, stream)

    def _as_extension(self, array: Array) -> Any:
        data = self._msgpack.packb((array.shape, array.dtype.name, array.tobytes()))
        return self._msgpack.ExtType(_ARRAY, data)


def _listed(numbered: dict[str, Any]) -> list[Any]:
    return [numbered[str(index)] for index in range(len(numbered))]


def _numbered(items: Any) -> dict[str, Any]:
    return {str(index): item for index, item in enumerate(items)}
