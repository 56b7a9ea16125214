"""Small models for the tests of weights files, and the recorded ones run in plain NumPy."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

DATA = Path(__file__).parents[2] / "data"
SUFFIXES = [".safetensors", ".npz", ".h5", ".pt"]
INDEX = "model.safetensors.index.json"


def plan(*pairs, **settings):
    """Return a plan. A pair is "layer:norm", or that and a dict of more fields."""
    entries = []
    for pair in pairs:
        names, fields = (pair, {}) if isinstance(pair, str) else pair
        entries.append(dict(zip(("layer", "norm"), names.split(":"), strict=True)) | fields)
    return {"version": 1, "eps": 1e-5, "pairs": entries} | settings


def state(dtype=np.float32, **modules):
    """Return a PyTorch state dict: a shape makes a layer, a width a norm, and __ a dot."""
    rng = np.random.default_rng(0)
    arrays = {}
    for name, size in modules.items():
        parts = (
            ["weight", "bias", "running_mean", "running_var"] if np.isscalar(size) else ["weight"]
        )
        for part in parts:
            arrays[f"{name.replace('__', '.')}.{part}"] = rng.uniform(0.5, 2, size).astype(dtype)
    return arrays


def save(path, arrays):
    """Write `arrays` with the format's own library."""
    if path.suffix == ".safetensors":
        safetensors.numpy.save_file(arrays, path)
    elif path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".h5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            for key, array in arrays.items():
                file[key] = array
                if array.dtype == ml_dtypes.bfloat16:
                    file[key].attrs["dtype"] = "bfloat16"
    elif path.suffix == ".msgpack":
        msgpack = pytest.importorskip("msgpack")

        def as_flax_does(array):
            return msgpack.ExtType(
                1, msgpack.packb((array.shape, array.dtype.name, array.tobytes()))
            )

        path.write_bytes(msgpack.packb(arrays, default=as_flax_does))
    else:
        torch = pytest.importorskip("torch")
        types = {key: getattr(torch, array.dtype.name) for key, array in arrays.items()}
        torch.save({k: torch.tensor(a.astype(float)).to(types[k]) for k, a in arrays.items()}, path)
    return path


def save_shards(folder, arrays, numbers):
    """Put each array into the safetensors shard of its number, and return their index."""
    folder.mkdir()
    homes = {key: f"part{n}.safetensors" for key, n in zip(arrays, numbers, strict=True)}
    for name in set(homes.values()):
        save(folder / name, {key: arrays[key] for key in arrays if homes[key] == name})
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": homes}))
    return folder / INDEX


def randomized(model):
    """Give a PyTorch model's norms statistics and parameters that matter, in float64."""
    torch = pytest.importorskip("torch")
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.double().eval().state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.2 if key.endswith("var") else -1, 1, generator=generator)
    return model


def conv(x, weight, padding):
    """Convolve (N, I, H, W) with (O, I, k, k)."""
    x = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    windows = np.lib.stride_tricks.sliding_window_view(x, weight.shape[2:], axis=(2, 3))
    return np.einsum("nihwkl,oikl->nohw", windows, weight)


def doubling_deconv(x, weight, groups):
    """Apply a deconv with k = 4, stride 2 and padding 1, whose weight is (I, O / groups, 4, 4)."""
    spread = np.zeros((*x.shape[:2], 2 * x.shape[2] - 1, 2 * x.shape[3] - 1))
    spread[..., ::2, ::2] = x
    parts = zip(np.split(spread, groups, axis=1), np.split(weight, groups), strict=True)
    return np.concatenate([conv(x, w.swapaxes(0, 1)[..., ::-1, ::-1], 2) for x, w in parts], axis=1)


def run_recorded_net(x, layers, norms, eps, groups):
    """Run the net of the Chainer and nnabla samples, given (weight, bias) and norms or None."""

    def finish(y, bias, norm):
        shape = (-1,) + (1,) * (y.ndim - 2)
        y = y if bias is None else y + bias.reshape(shape)
        if norm is None:
            return y
        gamma, beta, mean, var = (array.reshape(shape) for array in norm)
        return gamma * (y - mean) / np.sqrt(var + eps) + beta

    (w1, b1), (w2, b2), (w3, b3) = layers
    x = finish(conv(x.astype(float), w1, 1), b1, norms[0]).clip(0)
    x = finish(doubling_deconv(x, w2, groups), b2, norms[1]).clip(0)
    return finish(x.reshape(len(x), -1) @ w3.T, b3, norms[2])
