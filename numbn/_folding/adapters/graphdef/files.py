"""Frozen graphs on disk, through TensorBoard's copy of the message classes."""

from pathlib import Path

from google.protobuf.message import DecodeError, EncodeError
from tensorboard.compat.proto.graph_pb2 import GraphDef

from ...algebra import FoldError


def load(path: Path) -> tuple[GraphDef, list[Path]]:
    """Return the graph, and its data files, of which this format has none."""
    try:
        return GraphDef.FromString(path.read_bytes()), []
    except DecodeError:
        hint = ": freeze the SavedModel first" if path.name == "saved_model.pb" else ""
        raise FoldError(f"{str(path)!r} is corrupt, or not a binary GraphDef{hint}") from None


def save(model: GraphDef, path: Path, *, external: bool) -> list[Path]:
    try:
        path.write_bytes(model.SerializeToString(deterministic=True))
    except EncodeError:
        raise FoldError("the folded graph is past protobuf's limit of 2 GiB") from None
    return []
