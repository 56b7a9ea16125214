"""Time a training step with a second-order loss, before and after `numbn.torch.convert`."""

import copy
import statistics
import timeit

import torch
from torch import nn

import numbn.torch


def block(inputs):
    conv = nn.Conv2d(inputs, 32, 3, padding=1)
    return nn.Sequential(conv, nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2))


def report(name, model, images, labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        (slope,) = torch.autograd.grad(loss, images, create_graph=True)
        loss = loss + slope.square().sum()
        loss.backward()
        optimizer.step()
        return loss.item()

    first_loss = step()  # this one also compiles the kernels
    seconds = statistics.median(timeit.repeat(step, number=1, repeat=7))
    print(f"{name:12} {seconds * 1e3:5.0f} ms a step, from a loss of {first_loss:.5f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(*map(block, (3, 32, 32, 32)), nn.Flatten(), nn.Linear(800, 5))
    converted = numbn.torch.convert(copy.deepcopy(model))
    batch = torch.randn(25, 3, 84, 84, requires_grad=True), torch.randint(5, (25,))
    report("torch.nn", model, *batch)
    report("numbn.torch", converted, *batch)
