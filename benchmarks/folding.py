"""Folding arrays and files, each beside the least that a peer must do for the same data."""

import json
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

from numbn import fold

PLAN = {"version": 1, "eps": 1e-5, "pairs": [{"layer": "*.conv", "norm": "*.bn"}]}


def _state(shapes):
    """Return a PyTorch state dict with one conv and one norm per shape."""
    rng = np.random.default_rng(0)
    state = {}
    for index, shape in enumerate(shapes):
        state[f"{index}.conv.weight"] = rng.standard_normal(shape, np.float32)
        for part in ("weight", "bias", "running_mean", "running_var"):
            state[f"{index}.bn.{part}"] = rng.uniform(0.5, 2, shape[0]).astype(np.float32)
    return state


def _resnet50_shapes():
    yield 64, 3, 7, 7
    inputs = 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        yield 4 * width, inputs, 1, 1
        for _ in range(blocks):
            yield from [(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            inputs = 4 * width


class Arrays:
    """One 512×512×3×3 weight. The peer multiplies it in its own type, and checks nothing."""

    params = (["oi...", "...io"], ["float32", "float16", "bfloat16"])
    param_names = ("axes", "dtype")

    def setup(self, axes, dtype):
        rng = np.random.default_rng(0)
        shape = (512, 512, 3, 3) if axes == "oi..." else (3, 3, 512, 512)
        self.weight = rng.normal(size=shape).astype(getattr(ml_dtypes, dtype, dtype))
        self.norm = fold.ScaleShift(*rng.uniform(0.5, 2, (2, 512)))
        self.layout = fold.Layout("conv", axes)
        scale = self.norm.scale.astype(self.weight.dtype)
        self.scale = scale.reshape(-1, 1, 1, 1) if axes == "oi..." else scale

    def time_into_previous(self, axes, dtype):
        fold.into_previous(self.weight, None, self.norm, self.layout)

    def time_into_next(self, axes, dtype):
        fold.into_next(self.weight, None, self.norm, self.layout, padding=0)

    def time_numpy_multiply(self, axes, dtype):
        np.multiply(self.weight, self.scale)


class Files:
    """A file of ResNet-50's convs and norms. The peer loads and saves it with the same library."""

    params = (".safetensors", ".npz")
    param_names = ("suffix",)

    def setup_cache(self):
        # Not in setup, which would count towards the peak memory.
        state = _state(_resnet50_shapes())
        safetensors.numpy.save_file(state, "model.safetensors")
        np.savez("model.npz", **state)
        return str(Path.cwd())

    def setup(self, cache, suffix):
        self.folder = tempfile.TemporaryDirectory()
        self.source = Path(cache, f"model{suffix}")
        self.output = Path(self.folder.name, f"folded{suffix}")

    def teardown(self, cache, suffix):
        self.folder.cleanup()

    def time_fold(self, cache, suffix):
        fold.file(self.source, self.output, PLAN, force=True)

    def time_load_and_save(self, cache, suffix):
        if suffix == ".npz":
            with np.load(self.source) as file:
                np.savez(self.output, **file)
        else:
            safetensors.numpy.save_file(safetensors.numpy.load_file(self.source), self.output)

    def peakmem_fold(self, cache, suffix):
        self.time_fold(cache, suffix)

    def peakmem_load_and_save(self, cache, suffix):
        self.time_load_and_save(cache, suffix)


class Shards:
    """Four ResNet-50s. The peak should follow the size of a shard."""

    params = (1, 4, 16)
    param_names = ("shards",)

    def setup_cache(self):
        state = _state([*_resnet50_shapes()] * 4)
        for count in self.params:
            homes = {key: f"{int(key.split('.')[0]) % count}of{count}.safetensors" for key in state}
            for name in set(homes.values()):
                safetensors.numpy.save_file({k: state[k] for k in state if homes[k] == name}, name)
            Path(f"{count}.json").write_text(json.dumps({"weight_map": homes}))
        return str(Path.cwd())

    def peakmem_fold(self, cache, shards):
        with tempfile.TemporaryDirectory() as folder:
            fold.file(Path(cache, f"{shards}.json"), Path(folder, "folded.json"), PLAN)

    def peakmem_plan(self, cache, shards):
        fold.suggest(Path(cache, f"{shards}.json"), eps=1e-5)


class ManyLayers:
    """Tiny layers, so that the bookkeeping shows. The time should grow with their number."""

    params = (100, 1000, 10_000)
    param_names = ("layers",)

    def setup(self, layers):
        self.state = _state([(8, 3, 3, 3)] * layers)

    def time_suggest(self, layers):
        fold.suggest(self.state, eps=1e-5)

    def time_fold(self, layers):
        fold.weights(self.state, PLAN)
