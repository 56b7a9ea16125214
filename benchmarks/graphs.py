"""How the time to fold a graph grows with its size, and how it compares with onnxruntime's."""

import tempfile
import timeit
from pathlib import Path

import numpy as np

from numbn import graph

CHANNELS = 4


def _onnx_blocks(nodes):
    """Conv, norm and ReLU, over and over."""
    for i in range(nodes // 3):
        yield "Conv", [f"x{i}", "weight"], f"conv{i}"
        yield "BatchNormalization", [f"conv{i}", *["ones"] * 4], f"norm{i}"
        yield "Relu", [f"norm{i}"], f"x{i + 1}"


def _onnx_chain(nodes):
    """One conv, under norms that must each pass all the identities before them to reach it."""
    yield "Conv", ["x0", "weight"], "x1"
    for i in range(1, nodes // 2):
        yield "Identity", [f"x{i}"], f"same{i}"
        yield "BatchNormalization", [f"same{i}", *["ones"] * 4], f"x{i + 1}"


def _onnx_concat(nodes):
    """One norm over a concat of every other node."""
    branches = [f"conv{i}" for i in range(nodes - 2)]
    for branch in branches:
        yield "Conv", ["x0", "weight"], branch
    yield "Concat", branches, "joined"
    yield "BatchNormalization", ["joined", *["ones"] * 4], "y"


def onnx_model(pattern, nodes):
    import onnx
    from onnx import helper, numpy_helper

    steps = {"blocks": _onnx_blocks, "chain": _onnx_chain, "concat": _onnx_concat}[pattern](nodes)
    body = [
        helper.make_node(op, inputs, [output], **({"axis": 0} if op == "Concat" else {}))
        for op, inputs, output in steps
    ]
    weight = np.eye(CHANNELS, dtype=np.float32)[..., None, None]
    stored = {"weight": weight, "ones": np.ones(CHANNELS, np.float32)}
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, CHANNELS, 1, 1])
        for name in ("x0", body[-1].output[0])
    )
    tensors = [numpy_helper.from_array(array, name) for name, array in stored.items()]
    opsets = [helper.make_opsetid("", 17)]
    main = helper.make_graph(body, pattern, [x], [y], tensors)
    return helper.make_model(main, opset_imports=opsets, ir_version=10)


def graphdef_model(nodes):
    """Conv, fused norm and ReLU, over and over."""
    from tensorboard.compat.proto.graph_pb2 import GraphDef

    model = GraphDef()
    model.node.add(name="x0", op="Placeholder")
    for name, shape in {"weight": (1, 1, CHANNELS, CHANNELS), "ones": (CHANNELS,)}.items():
        tensor = model.node.add(name=name, op="Const").attr["value"].tensor
        tensor.dtype, tensor.float_val[:] = "DT_FLOAT", [1]
        for size in shape:
            tensor.tensor_shape.dim.add(size=size)
    for i in range(nodes // 3):
        conv = model.node.add(name=f"conv{i}", op="Conv2D", input=[f"x{i}", "weight"])
        conv.attr["padding"].s, conv.attr["strides"].list.i[:] = b"SAME", [1] * 4
        norm = model.node.add(
            name=f"norm{i}", op="FusedBatchNormV3", input=[conv.name] + ["ones"] * 4
        )
        norm.attr["is_training"].b = False
        model.node.add(name=f"x{i + 1}", op="Relu", input=[norm.name])
    return model


def build(kind, nodes):
    return graphdef_model(nodes) if kind == "graphdef" else onnx_model(kind, nodes)


def _seconds(function, repeat):
    # timeit turns the garbage collector off, and users have it on.
    return min(timeit.repeat(function, "import gc; gc.enable()", number=1, repeat=repeat))


class Growth:
    params = (["blocks", "chain", "concat", "graphdef"],)
    param_names = ("graph",)
    timeout = 300

    def track_time_of_50000_nodes_over_5000(self, kind):
        # Ten small folds take as long as a large one, so both meet the machine's noise alike.
        small, large = build(kind, 5_000), build(kind, 50_000)
        ten_small = _seconds(lambda: [graph.fold(small) is None for _ in range(10)], 2)
        return 10 * _seconds(lambda: graph.fold(large), 2) / ten_small

    track_time_of_50000_nodes_over_5000.unit = "ratio"


class AgainstOnnxruntime:
    """Its basic optimizations include folding a norm into the conv before it."""

    params = ([500, 5_000],)
    param_names = ("nodes",)
    timeout = 300

    def track_time_over_onnxruntimes(self, nodes):
        import onnxruntime

        model = onnx_model("blocks", nodes)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        with tempfile.TemporaryDirectory() as folder:
            options.optimized_model_filepath = str(Path(folder, "peer.onnx"))
            peer = _seconds(
                lambda: onnxruntime.InferenceSession(model.SerializeToString(), options), 3
            )
            output = Path(folder, "numbn.onnx")
            ours = _seconds(lambda: output.write_bytes(graph.fold(model)[0].SerializeToString()), 3)
        return ours / peer

    track_time_over_onnxruntimes.unit = "ratio"
