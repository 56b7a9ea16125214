"""Record what a user can store with this release: python -m tests.released.record FOLDER

It needs PyTorch, h5py and onnx. Run it once, on the release itself, and commit the folder under
`tests/data/releases`. `test_stored.py` opens every such folder.
"""

import copy
import json
import pickle
import sys
from pathlib import Path

import numpy as np

import numbn
from numbn import fold

from . import samples


def pickles():
    x, gy, gamma, beta = samples.batch()
    stats = numbn.batch_norm_forward(x, gamma, beta)[1]
    given = gamma, stats.mean, stats.var
    return {
        "layer": samples.trained_layer(),
        "family_layer": numbn.BatchNorm(3, renorm=(3, 5), ghost=2, allow_single=True),
        "ghost_stats": numbn.batch_norm_forward(x, gamma, beta, ghost=2)[1],
        "stats": stats,
        "fused_stats": numbn.batch_norm_forward(x, gamma, beta, **samples.ADDED)[1],
        "moments": numbn.moments(x),
        "gradients": numbn.batch_norm_backward(gy, x, gamma, stats),
        "second": numbn.batch_norm_double_backward(x, beta, beta, gy, x, gamma, stats),
        "fixed_gradients": numbn.fixed_batch_norm_backward(gy, x, *given),
        "fixed_second": numbn.fixed_batch_norm_double_backward(x, *[beta] * 4, gy, x, *given),
        "layout": fold.Layout.of("pytorch", "deconv", groups=2),
        "scale_shift": fold.ScaleShift.from_batch_norm(gamma, beta, *given[1:], eps=1e-5),
        "fold_report": fold.weights(samples.state(), samples.PLAN)[1],
        "graph_report": numbn.graph.fold(samples.onnx_model())[1],
        "plan": fold.suggest(samples.state(), eps=1e-5, trust_names=True),
        "errors": samples.refusals(),
    }


def record_files(folder):
    import h5py
    import safetensors.numpy
    import torch

    state = samples.state()
    sources = [folder / f"source{suffix}" for suffix in (".npz", ".safetensors", ".h5", ".pt")]
    np.savez(sources[0], **state)
    safetensors.numpy.save_file(state, sources[1])
    with h5py.File(sources[2], "w") as file:
        file.update(state)
    torch.save({key: torch.from_numpy(array) for key, array in state.items()}, sources[3])
    for source in sources:
        fold.file(source, source.with_stem("folded"), samples.PLAN)
        source.unlink()
    (folder / "plan.json").write_text(
        json.dumps(fold.suggest(state, eps=1e-5, trust_names=True), indent=1) + "\n"
    )
    samples.trained_layer().save(folder / "layer.npz")


def main(folder):
    import torch

    from . import torch_samples

    folder.mkdir(parents=True)
    (folder / "objects.pickle").write_bytes(pickle.dumps(pickles()))
    record_files(folder)
    models = torch_samples.models(folder / "folded.safetensors")
    outputs = {name: model(torch_samples.input_of(name)).detach() for name, model in models.items()}
    reports = {"converted": numbn.torch.report(models["fused"])}
    reports["folded"] = numbn.torch.fold_in_place(
        copy.deepcopy(models["fused"]), torch_samples.input_of("fused")
    )
    torch.save({"models": models, "outputs": outputs, "reports": reports}, folder / "models.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
