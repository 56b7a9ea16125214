"""A model in several safetensors files, by the JSON index that lists them.

The record is in the index's metadata. One shard is in memory at a time.
"""

import json
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any

from ...._common import atomic_write
from ...algebra import Array, FoldError
from .checkpoint import RECORD, Checkpoint
from .edit import Edit, Entry
from .safetensors import Safetensors, omitted_twins, orphans, save, ties_of

_MAX_INDEX_BYTES = 256 << 20
_MERGE = "merge the shards first: load the model, and save its weights as one file"


class Shards(Checkpoint):
    name = "JSON"
    suffixes = (".json",)
    loads_copies = True
    fits_in_memory = False

    def _open(self, resources: ExitStack) -> None:
        self._index, names = _read_index(self.path)
        self.parts = [self._find(name) for name in names]
        self._shards = [Safetensors(path) for path in self.parts]
        self._homes: dict[str, Safetensors] = {}
        for shard in self._shards:
            for key in shard.stored:
                if (home := self._homes.setdefault(key, shard)) is not shard:
                    raise FoldError(
                        f"{key!r} is in both {home.path.name!r} and {shard.path.name!r}"
                    )
                self.outlines[key] = shard.outlines[key]
            self._check_size(0, len(self._homes))
        for key, name in self._index["weight_map"].items():
            if key not in self._homes or self._homes[key].path != self.path.parent / name:
                raise FoldError(f"the shard {name!r} lacks {key!r}, which the index lists")

        metadata = {key: text for shard in self._shards for key, text in shard.metadata.items()}
        metadata |= self._index.get("metadata") or {}
        self._omitted = omitted_twins(metadata, self._homes)
        self.outlines |= {key: self.outlines[twin] for key, twin in self._omitted.items()}
        self.ties = ties_of(self._omitted)
        self.record = metadata.get(RECORD)

    def _find(self, name: str) -> Path:
        path = self.path.parent / name
        # In a download cache the index and its shards are all links, into one other folder.
        folders = self.path.parent.resolve(), self.path.resolve().parent
        if not any(map(path.resolve().is_relative_to, folders)):
            raise FoldError(f"the shard {name!r} lies outside the index's folder")
        if path.suffix.lower() not in Safetensors.suffixes:
            raise FoldError(f"only safetensors fold in shards, so {_MERGE}")
        if not path.exists():
            raise FoldError(f"the shard {name!r} is missing")
        return path

    def load(self, key: str) -> Array:
        return self._load(key)  # a shard names itself if it is damaged

    def _load(self, key: str) -> Array:
        stored = self._omitted.get(key, key)
        return self._homes[stored].load(stored)

    def parts_of(self, output: Path, edit: Edit) -> list[Path]:
        return _shards_beside(output, len(self._contents(edit)))

    def _contents(self, edit: Edit) -> dict[Safetensors, list[Entry]]:
        """Return what each shard will hold, if anything. A new bias joins its weight."""
        keys = {shard: shard.stored[:] for shard in self._shards}
        for key in orphans(self._omitted, edit):
            keys[self._homes[self._omitted[key]]].append(key)
        return {shard: kept for shard in keys if (kept := list(edit.entries(keys[shard])))}

    def _write(self, path: Path, edit: Edit, record: str) -> None:
        contents = self._contents(edit)
        self._new_homes: dict[str, str] = {}
        size = 0
        for part, shard in zip(_shards_beside(path, len(contents)), contents, strict=True):
            size += save(part, contents[shard], self, shard.metadata)
            self._new_homes |= {entry.key: part.name for entry in contents[shard]}
        metadata = self._index.get("metadata") or {}
        self._index["metadata"] = metadata | {"total_size": size, RECORD: record}
        self._index["metadata"].pop("total_parameters", None)  # files do not tell them from buffers
        self._write_index(path, {})

    def _drafting(self, output: Path) -> AbstractContextManager[Path]:
        return atomic_write(output, self._write_index)

    def _write_index(self, path: Path, renamed: Mapping[str, str]) -> None:
        homes = {key: renamed.get(name, name) for key, name in self._new_homes.items()}
        path.write_text(json.dumps(self._index | {"weight_map": homes}, indent=2) + "\n")


def check_whole(checkpoint: Checkpoint) -> None:
    """Refuse one shard of several. Nothing in it need show that arrays are missing."""
    path = checkpoint.path
    problem = f"{path}: it is a shard, and a layer's other arrays may be in another"
    for index in sorted([*path.parent.glob("*.index*.json"), *path.parent.glob("*.weights.json")]):
        names = []
        with suppress(OSError, ValueError, RecursionError):  # then it says nothing of this file
            names = _read_index(index)[1] if index.is_file() else []
        if names == [path.name]:
            return
        if path.name in names:
            advice = f"fold {index.name!r}" if isinstance(checkpoint, Safetensors) else _MERGE
            raise FoldError(f"{problem}, so {advice}")

    # Epochs are numbered like Keras's shards, but from 1, and only its first shard has the model.
    keras = re.search(r"_(\d{5})\.weights\.h5$", path.name)
    if re.search(r"-\d+-of-0*([2-9]|[1-9]\d+)$", path.stem) or (
        keras and (int(keras[1]) == 0 or "" not in checkpoint.labels)
    ):
        raise FoldError(f"{problem}, so {_MERGE}")


def _read_index(path: Path) -> tuple[dict[str, Any], list[str]]:
    """Return an index, and the names of its shards. Keras lists several for one layer."""
    if path.stat().st_size > _MAX_INDEX_BYTES:
        raise FoldError(f"an index may have at most {_MAX_INDEX_BYTES >> 20} MiB")
    index = json.loads(path.read_bytes())
    homes = index.get("weight_map") if isinstance(index, dict) else None
    if isinstance(homes, dict):
        names = [n for home in homes.values() for n in (home if isinstance(home, list) else [home])]
        if all(isinstance(name, str) for name in names):
            return index, sorted(set(names))
    raise FoldError('it is no index of shards, which has a "weight_map" from tensors to files')


def _shards_beside(index: Path, count: int) -> list[Path]:
    stem = re.sub(r"\.(safetensors|index)\b", "", index.stem)
    return [
        index.with_name(f"{stem}-{number:05}-of-{count:05}.safetensors")
        for number in range(1, count + 1)
    ]
