"""Tasks whose runs might pass for better than they are."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import phalanx
from tests.user_tasks import corners, points


def spoiled(node):
    """The fourth site has a column of NaN."""
    task = corners(node)
    if node.index == 3:
        task.train.tensors[0][:, 2] = torch.nan
    return task


def rare(node):
    """One row in a hundred is positive, and the inputs say nothing of it."""
    train, test = (points(seed, 2000).tensors[0] for seed in (node.index, 100 + node.index))
    labels = (torch.arange(2000) % 100 == 0).long()
    return phalanx.Task(nn.Linear(8, 2), TensorDataset(train, labels), TensorDataset(test, labels))


def held_out(index):
    """The large site's test labels are noisy, so that the sites' scores differ."""
    inputs, labels = points(100 + index, [4000, 30, 10][index]).tensors
    rows = TensorDataset(inputs, labels ^ (torch.arange(len(labels)) % 5 == 0) if index == 0 else labels)
    rows.classes = ["well", "<i>ill</i>"]
    return rows


class Counting(nn.Sequential):
    """It has a counter and a table that differ between sites, although nobody has called them local."""

    def __init__(self, index=0):
        super().__init__(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 2))
        self.register_buffer("same", torch.arange(3))
        self.register_buffer("site", torch.tensor([index]))


def unequal(node):
    metrics = {"errors": lambda outputs, targets: (outputs.argmax(1) != targets).float().mean()}
    return phalanx.Task(Counting(node.index), points(node.index), held_out(node.index), metrics=metrics)


def last_bits(node):
    """Its frozen layer differs as it would between two kinds of processor."""
    model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 2))
    model[0].weight[0, 0] *= 1 + node.index * 2e-7
    return phalanx.Task(model, points(node.index), points(1000))


def correlated(node):
    """Its 2,000 columns are nearly one, which the default learning rate is far too high for."""
    model, rows = nn.Linear(2000, 1), torch.randn(64, 1) + 0.1 * torch.randn(64, 2000)
    return phalanx.Task(model, TensorDataset(rows, rows[:, :1]), loss=nn.functional.mse_loss)
