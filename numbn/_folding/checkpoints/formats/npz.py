"""NumPy's zip of arrays.

The record is in the comments of the zip's members: another member would be another key, and the
zip's own comment is too short.
"""

import math
import zipfile
from pathlib import Path

from numpy.lib import format as npy

from ...algebra import FoldError
from .checkpoint import RECORD, Checkpoint
from .edit import Edit

_RECORD_PREFIX = f"{RECORD}:".encode()
_COMMENT_BYTES = 0xFFFF


class Npz(Checkpoint):
    name = "npz"
    suffixes = (".npz",)

    def _read(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            self._check_size(sum(member.file_size for member in members), len(members))
            arrays = [member for member in members if member.filename.endswith(".npy")]
            self._check_size(sum(_declared_bytes(archive, member) for member in arrays))
            for member in arrays:
                with archive.open(member) as stream:
                    key = member.filename.removesuffix(".npy")
                    self.arrays[key] = npy.read_array(stream, allow_pickle=False)
            self._others = {
                member.filename: archive.read(member)
                for member in members
                if not member.filename.endswith(".npy")
            }
            self._comment = archive.comment
        self._compression = members[0].compress_type if members else zipfile.ZIP_STORED
        comments = b"".join(member.comment for member in members)
        if comments.startswith(_RECORD_PREFIX):
            self.record = comments.removeprefix(_RECORD_PREFIX).decode()

    def write(self, path: Path, edit: Edit, record: str) -> None:
        with zipfile.ZipFile(path, "w", self._compression) as archive:
            archive.comment = self._comment
            for key, array in edit.apply(self.arrays).items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as stream:
                    npy.write_array(stream, array, allow_pickle=False)
            for name, data in self._others.items():
                archive.writestr(name, data)
            text = _RECORD_PREFIX + record.encode()
            for index, member in enumerate(archive.infolist()):
                member.comment = text[index * _COMMENT_BYTES : (index + 1) * _COMMENT_BYTES]


def _declared_bytes(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    """Return the size in a member's own header, which is what NumPy would allocate."""
    with archive.open(member) as stream:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise FoldError(f"{member.filename!r} holds pickled objects, which could run code")
    return abs(math.prod(shape)) * dtype.itemsize
