"""NumPy's zip of arrays.

The record is in the comments of the zip's members: another member would be another key, and the
zip's own comment is too short.
"""

import math
import zipfile
from contextlib import ExitStack
from pathlib import Path

from numpy.lib import format as npy

from ...algebra import Array, FoldError
from .checkpoint import RECORD, Checkpoint
from .edit import Edit
from .source import outline

_RECORD_PREFIX = f"{RECORD}:".encode()
_COMMENT_BYTES = 0xFFFF


class Npz(Checkpoint):
    name = "npz"
    suffixes = (".npz",)
    loads_copies = True

    def _open(self, resources: ExitStack) -> None:
        self._archive = resources.enter_context(zipfile.ZipFile(self.path))
        members = self._archive.infolist()
        self._check_size(sum(member.file_size for member in members), len(members))
        self._others = [member for member in members if not member.filename.endswith(".npy")]
        headers = {
            member.filename.removesuffix(".npy"): _header(self._archive, member)
            for member in members
            if member.filename.endswith(".npy")
        }
        self._check_size(sum(size for _, size in headers.values()))
        self.outlines = {key: outline(shape) for key, (shape, _) in headers.items()}
        self._compression = members[0].compress_type if members else zipfile.ZIP_STORED
        comments = b"".join(member.comment for member in members)
        if comments.startswith(_RECORD_PREFIX):
            self.record = comments.removeprefix(_RECORD_PREFIX).decode()

    def _load(self, key: str) -> Array:
        with self._archive.open(f"{key}.npy") as stream:
            return npy.read_array(stream, allow_pickle=False)

    def _write(self, path: Path, edit: Edit, record: str) -> None:
        with zipfile.ZipFile(path, "w", self._compression) as archive:
            archive.comment = self._archive.comment
            for entry in edit.entries(self.outlines):
                with archive.open(f"{entry.key}.npy", "w", force_zip64=True) as stream:
                    npy.write_array(stream, entry.array(self.load), allow_pickle=False)
            for member in self._others:
                with self._reading():
                    data = self._archive.read(member)
                archive.writestr(member.filename, data)
            text = _RECORD_PREFIX + record.encode()
            for index, member in enumerate(archive.infolist()):
                member.comment = text[index * _COMMENT_BYTES : (index + 1) * _COMMENT_BYTES]


def _header(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[tuple[int, ...], int]:
    """Return the shape in a member's own header, and the bytes that NumPy would allocate."""
    with archive.open(member) as stream:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise FoldError(f"{member.filename!r} holds pickled objects, which could run code")
    return shape, abs(math.prod(shape)) * dtype.itemsize
