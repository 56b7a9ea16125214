"""How the time to fold a Keras file grows with its layers: `python -m benchmarks.keras_files`."""

import io
import json
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np

from numbn._folding.adapters import fold_file

SUFFIXES = [".keras", ".h5"]


def _layers(blocks, width):
    """Dense, norm and ReLU, over and over: each with its name in an archive, and its arrays."""
    kernel, ones = np.eye(width, dtype=np.float32), np.ones(width, np.float32)
    dense = {"units": width, "use_bias": False}
    norm = {"axis": -1, "epsilon": 1e-3, "scale": True, "center": True}
    yield "InputLayer", "input_layer", {"batch_shape": [None, width]}, []
    for block in range(blocks):
        number = f"_{block}" if block else ""
        yield "Dense", f"dense{number}", dense, [kernel]
        yield "BatchNormalization", f"batch_normalization{number}", norm, [ones] * 4
        yield "ReLU", f"re_lu{number}", {}, []


def write_model(path, blocks, width=4):
    """Write a functional model as Keras 2 would."""
    import h5py

    is_archive, entries = path.suffix == ".keras", []
    with h5py.File(weights := io.BytesIO() if is_archive else path, "w") as file:
        for kind, name, config, arrays in _layers(blocks, width):
            reads = [[[entry["name"], 0, 0, {}]] for entry in entries[-1:]]
            config = {"name": name, "dtype": "float32"} | config
            entries.append(
                {"class_name": kind, "name": name, "config": config, "inbound_nodes": reads}
            )
            place = f"layers/{name}/vars" if is_archive else f"model_weights/{name}"
            group = file.create_group(place)
            group.update({str(index): array for index, array in enumerate(arrays)})
            if not is_archive:
                group.attrs["weight_names"] = list(group)
        ends = {"input_layers": [["input_layer", 0, 0]], "output_layers": [[name, 0, 0]]}
        config = json.dumps({"class_name": "Functional", "config": {"layers": entries} | ends})
        if not is_archive:
            file.attrs["model_config"] = config
            for piece, start in enumerate(range(0, len(entries), 1000)):
                names = [entry["name"] for entry in entries[start : start + 1000]]
                file["model_weights"].attrs[f"layer_names{piece}"] = names
    if is_archive:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("config.json", config)
            archive.writestr("model.weights.h5", weights.getvalue())
    return path


def _seconds(path, times):
    start = time.perf_counter()
    for _ in range(times):
        fold_file(path, path.with_stem("folded"), force=True)
    return (time.perf_counter() - start) / times


class Growth:
    params = (SUFFIXES,)
    param_names = ("format",)
    timeout = 300

    def track_time_of_3000_layers_over_300(self, suffix):
        with tempfile.TemporaryDirectory() as folder:
            small, large = (write_model(Path(folder, f"{n}{suffix}"), n) for n in (100, 1000))
            # Ten small folds take as long as a large one, so both meet the machine's noise alike.
            rounds = [(_seconds(small, 10), _seconds(large, 1)) for _ in range(2)]
        return min(large for _, large in rounds) / min(small for small, _ in rounds)

    track_time_of_3000_layers_over_300.unit = "ratio"


if __name__ == "__main__":
    for suffix in SUFFIXES:
        ratio = Growth().track_time_of_3000_layers_over_300(suffix)
        print(f"{suffix}: ten times the layers take {ratio:.1f} times as long")
