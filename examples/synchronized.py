"""Train on shards of unequal size, with batch statistics shared between the processes.

torchrun --nproc-per-node 2 examples/synchronized.py
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

import numbn.torch

if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)

    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
    labels = torch.tensor(digits.target)
    seen, unseen = torch.randperm(len(images)).split(1400)

    layers = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10)
    model = numbn.torch.convert(nn.Sequential(*layers), sync=True)
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    for batch in seen.repeat(3).split(35):
        shard = batch[rank::world]
        loss = nn.functional.cross_entropy(parallel(images[shard]), labels[shard], reduction="sum")
        optimizer.zero_grad()
        (loss * world / len(batch)).backward()  # the processes' gradients are then averaged
        optimizer.step()

    accuracy = (model.eval()(images[unseen]).argmax(1) == labels[unseen]).float().mean()
    print(f"rank {rank}: accuracy {accuracy:.1%}, running mean {model[1].running_mean[0]:.6f}")
    dist.destroy_process_group()
