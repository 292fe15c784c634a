"""Tasks as users write them."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import phalanx


def points(seed, rows=256, features=8):
    inputs = torch.randn(rows, features, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] + inputs[:, 1] > 0).long())


def blobs(node, hidden=8, workers=0):
    model = nn.Sequential(nn.Linear(8, hidden), nn.ReLU(), nn.Linear(hidden, 2))
    train = points(node.index)
    if workers:
        train = DataLoader(train, batch_size=16, shuffle=True, num_workers=workers)
    return phalanx.Task(model=model, train=train, test=points(1000))


def unseeded(node):
    torch.manual_seed(node.index)
    return blobs(node)


def broken(node):
    def loss(outputs, targets):
        raise ZeroDivisionError("the user's own bug")

    return phalanx.Task(model=nn.Linear(8, 2), train=points(0), loss=loss)
