"""What folding a live PyTorch model buys, and how its cost grows with the model.

`python -m benchmarks.folded_models` prints both. It needs torchvision, timm and transformers.
"""

import copy
import time

from .timing import race

MODELS = ("torchvision resnet50", "timm efficientnet_b0", "transformers MobileNetV2")
BATCHES = (1, 8)
ROUTES = ("fold_in_place", "plan")
SMALL, LARGE = 50, 500  # blocks of a conv, a norm and a ReLU


def build(model):
    from tests.torch import architectures

    library, name = model.split()
    package = getattr(architectures, library)()
    if library == "torchvision":
        return package.models.get_model(name)
    if library == "timm":
        return package.create_model(name)
    config = getattr(package, f"{name}Config")()
    return getattr(package, f"{name}ForImageClassification")(config)


def inference(name, batch):
    """Return the report, and the seconds per call before and after the fold."""
    import torch

    import numbn.torch

    model, x = build(name), torch.randn(batch, 3, 224, 224)
    # With default statistics, values shrink from layer to layer until they are subnormal, and slow.
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 224, 224)], model)
    folded = copy.deepcopy(model.eval())
    report = numbn.torch.fold_in_place(folded, x[:1])
    with torch.inference_mode():
        times = race({"before": lambda: model(x), "after": lambda: folded(x)}, rounds=31)
    return report, times["before"], times["after"]


def growth(route):
    """Return the seconds that `route` takes for a small model and for a large one."""
    import torch
    from torch import nn

    import numbn.torch

    def seconds(blocks):
        layers = ((nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(blocks))
        model = nn.Sequential(*(nn.Sequential(*block) for block in layers)).eval()
        start = time.perf_counter()
        getattr(numbn.torch, route)(model, torch.ones(1, 4, 2, 2))
        return time.perf_counter() - start

    # Ten small folds take as long as a large one, so both meet the garbage collector alike.
    seconds(1)
    small = min(sum(seconds(SMALL) for _ in range(10)) / 10 for _ in range(3))
    return small, min(seconds(LARGE) for _ in range(3))


def main():
    print(f"| Route | {SMALL} norms, s | {LARGE} norms, s | Ratio |\n|---|---|---|---|")
    for route in ROUTES:
        small, large = growth(route)
        print(f"| `{route}` | {small:.2f} | {large:.2f} | {large / small:.1f} |")

    print("\n| Model | Norms folded | Batch | Before, ms | After, ms | Speed-up |")
    print("|---|---|---|---|---|---|")
    for name in MODELS:
        for batch in BATCHES:
            report, before, after = inference(name, batch)
            count = f"{len(report.folded)} of {len(report.folded) + len(report.kept)}"
            times = f"{1000 * before:.1f} | {1000 * after:.1f} | {before / after:.2f}"
            print(f"| {name} | {count} | {batch} | {times} |", flush=True)


if __name__ == "__main__":
    main()
