"""The data behind the recorded samples. The recordings depend on these values."""

import numpy as np

import numbn
from numbn import fold

PLAN = {"version": 1, "pairs": [{"layer": "conv", "norm": "bn", "eps": 1e-5}]}
ADDED = {"activation": ("leaky_relu", 0.5), "mask": np.arange(20).reshape(4, 5) % 3}


def batch():
    """x, gy, gamma and beta."""
    steps = np.arange(60.0).reshape(4, 3, 5)
    return 1e9 + np.sin(steps), np.cos(steps**2), np.array([2, -1, 0.5]), np.array([0, 1, -2.0])


def trained_layer():
    x, _, gamma, beta = batch()
    layer = numbn.BatchNorm(3, eps=1e-3, decay=None, unbiased=False, dtype=np.float64)
    layer.gamma[...], layer.beta[...] = gamma, beta
    layer(x)
    return layer.eval()


def state():
    arrays = {
        "conv.weight": np.sin(np.arange(54)).reshape(3, 2, 3, 3),
        "bn.weight": [2, -1, 0.5],
        "bn.bias": [0, 1, -2],
        "bn.running_mean": [1, 2, 3],
        "bn.running_var": [4, 0.25, 1],
    }
    return {key: np.array(values, np.float32) for key, values in arrays.items()}


def onnx_model():
    """Its first norm folds, and its second does not."""
    import onnx.parser

    return onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 17]>
        net (float[N, 2] x) => (float[N, 2] y)
        <float[2, 2] w = {1, 2, 3, 4}, float[2] gamma = {2, -1}, float[2] beta = {0, 1},
         float[2] mean = {0, 0}, float[2] var = {1, 1}> {
            h = Gemm(x, w)
            n = BatchNormalization(h, gamma, beta, mean, var)
            r = Relu(n)
            y = BatchNormalization(r, gamma, beta, mean, var)
        }
    """)


def refusals():
    """One of each class of error."""
    norm, layout, errors = fold.ScaleShift([1], [1]), fold.Layout("conv", "oi..."), []
    for padding in (None, 1):
        try:
            fold.into_next(np.ones((1, 1, 3)), None, norm, layout, padding=padding)
        except fold.FoldError as error:
            errors.append(error)
    return errors
