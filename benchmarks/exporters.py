"""The batch norms that numbn, onnxscript and onnxruntime leave in PyTorch's ONNX exports.

    python -m benchmarks.exporters [--cache FOLDER] [ARCHITECTURE ...]

Needs torch, torchvision, timm and onnxscript. The weights are random, so nothing is downloaded.
Exits with 1 if numbn leaves more norms than either, or if a result fails `--verify`.
"""

import argparse
import logging
import sys
import tempfile
import warnings
from pathlib import Path

SIDE = 64  # of the images
ARCHITECTURES = {
    "resnet18": "torchvision",
    "mobilenet_v2": "torchvision",
    "mobilenet_v3_small": "torchvision",
    "shufflenet_v2_x0_5": "torchvision",
    "mnasnet0_5": "torchvision",
    "googlenet": "torchvision",
    "regnet_x_400mf": "torchvision",
    "densenet121": "torchvision",
    "resnetv2_18": "timm",
    "repvgg_a0": "timm",
    "tf_efficientnet_lite0": "timm",
    "mobilevit_xxs": "timm",
}
EXPORTS = {
    "dynamo": {"dynamo": True, "optimize": False},
    "dynamo-optimized": {"dynamo": True, "optimize": True},
    "torchscript": {"dynamo": False, "do_constant_folding": False},
    "torchscript-optimized": {"dynamo": False, "do_constant_folding": True},
}


def network(name):
    """Return the architecture, with norms as varied as trained ones and fitted to its weights."""
    import torch

    from tests.torch import architectures

    torch.manual_seed(0)
    if ARCHITECTURES[name] == "timm":
        net = architectures.timm().create_model(name, num_classes=10)
    else:
        net = architectures.torchvision().models.get_model(name, num_classes=10)
    with torch.no_grad():
        for norm in net.modules():
            if isinstance(norm, torch.nn.modules.batchnorm._BatchNorm):
                norm.momentum = 1.0
                norm.weight.uniform_(0.3, 0.9)[::5].neg_()
                norm.bias.normal_(0.3, 0.3)
        net.train()(torch.randn(16, 3, SIDE, SIDE))
    return net.eval()


def exported(name, export, folder):
    """Return the file of this export, which is made unless `folder` has it."""
    path = folder / f"{name}.{export}.onnx"
    if not path.exists():
        import torch

        example, draft = torch.zeros(2, 3, SIDE, SIDE), path.with_suffix(".draft")
        options = EXPORTS[export] | {"external_data": False, "verbose": False}
        torch.onnx.export(network(name), (example,), draft, **options)
        draft.replace(path)
    return path


def by_numbn(source, output):
    from numbn._folding.adapters import fold_file

    return fold_file(source, output, verify=True, force=True).difference


def by_onnxscript(source, output):
    import onnx
    import onnxscript.optimizer

    onnx.save(onnxscript.optimizer.optimize(onnx.load(source)), output)


def by_onnxruntime(source, output):
    """Up to its extended level. The one above rewrites the model for this machine's CPU alone."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(output), 3
    onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def norms_in(path):
    import onnx
    import onnx.inliner

    model = onnx.inliner.inline_local_functions(onnx.load(path))
    return sum(node.op_type == "BatchNormalization" for node in model.graph.node)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="ARCHITECTURE", default=list(ARCHITECTURES))
    parser.add_argument("--cache", type=Path, help="a folder in which to keep the exports")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(ARCHITECTURES):
        parser.error(f"{min(unknown)!r} is none of {', '.join(ARCHITECTURES)}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    row = "{:22} {:22} {:>8} {:>6} {:>11} {:>12}  {}".format
    print(row("", "", "exported", "numbn", "onnxscript", "onnxruntime", "--verify"))
    behind = False
    with tempfile.TemporaryDirectory() as scratch:
        folder, output = arguments.cache or Path(scratch), Path(scratch, "folded.onnx")
        folder.mkdir(parents=True, exist_ok=True)
        for name in arguments.names:
            for export in EXPORTS:
                source = exported(name, export, folder)
                difference = by_numbn(source, output)  # which raises if the models disagree
                left = [norms_in(output)]
                for peer in (by_onnxscript, by_onnxruntime):
                    peer(source, output)
                    left.append(norms_in(output))
                behind |= left[0] > min(left)
                print(row(name, export, norms_in(source), *left, f"{difference:.0e}"), flush=True)
    return int(behind)


if __name__ == "__main__":
    sys.exit(main())
