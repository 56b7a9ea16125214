"""What numbn does for a torchvision or timm model: python examples/speed_up.py mobilenet_v2"""

import argparse
import contextlib
import copy
import statistics
import sys
import time
import types

import torch

import numbn.torch


def build(name):
    # torchvision's C operators do not load beside a CPU build of PyTorch, and its models need none.
    sys.modules.setdefault("torchvision._meta_registrations", types.ModuleType("unneeded"))
    import torchvision

    if name in torchvision.models.list_models(torchvision.models):
        return torchvision.models.get_model(name)
    import timm

    return timm.create_model(name.removeprefix("timm/"))


def forward(model, context, x):
    with context():
        return sum(
            y.square().mean() for y in torch.utils._pytree.tree_leaves(model(x)) if y is not None
        )


def seconds_for_a_step(model, context, x):
    start = time.perf_counter()
    model.zero_grad()
    forward(model, context, x).backward()
    return time.perf_counter() - start


def bytes_held(model, context, x):
    with torch.profiler.profile(profile_memory=True) as profile:
        loss = forward(model, context, x)
    del loss
    events = profile.profiler.kineto_results.events()
    return sum(event.nbytes() for event in events if event.name() == "[memory]")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name in torchvision or timm; timm/NAME if both have it")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--channels-last", action="store_true")
    options = parser.parse_args()

    order = torch.channels_last if options.channels_last else torch.contiguous_format
    stock = build(options.model).to(memory_format=order)
    x = torch.randn(options.batch, 3, options.size, options.size).to(memory_format=order)
    fused = numbn.torch.convert(copy.deepcopy(stock), fuse=True)
    print(numbn.torch.report(fused), end="\n\n")

    ways = {
        "torch.nn": (stock, contextlib.nullcontext, x),
        "fused": (fused, contextlib.nullcontext, x),
        "recomputed": (fused, numbn.torch.recompute, x),
    }
    turns = [[seconds_for_a_step(*way) for way in ways.values()] for _ in range(6)]
    times = list(map(statistics.median, zip(*turns[1:], strict=True)))  # the first one compiles
    held = [bytes_held(*way) for way in ways.values()]
    for name, seconds, nbytes in zip(ways, times, held, strict=True):
        print(
            f"{name:11}{seconds * 1e3:7.0f} ms a step, {times[0] / seconds:.2f}× as fast;"
            f"{nbytes / 1e6:7.1f} MB held, {1 - nbytes / held[0]:.0%} saved"
        )


if __name__ == "__main__":
    main()
