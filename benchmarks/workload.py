"""The speed workload as the baselines run it: plain SGD on one fixed batch of 32, with one torch thread."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn

NODES = 4
WARM_UP = 3
WIDTHS = {"S": [784, 10], "M": [784, 1258, 10], "L": [784, 2788, 2788, 10]}


def build(size: str, rank: int) -> tuple[nn.Module, Callable[[], None]]:
    """A model, and a function that takes one step on it."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = [layer for shape in pairwise(WIDTHS[size]) for layer in (nn.Linear(*shape), nn.ReLU())]
    model = nn.Sequential(*layers[:-1])
    torch.manual_seed(rank)
    inputs, labels = torch.randn(32, 784), torch.randint(10, (32,))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    return model, step
