"""A task whose vector and whose start have both changed since release 0.1.0, which wrote the folder beside it."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import phalanx


class Head(nn.Linear):
    def forward(self, outputs, labels):
        return nn.functional.cross_entropy(super().forward(outputs), labels)


def build(node):
    inputs = torch.randn(64, 4) + node.index / 4
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 3), nn.BatchNorm1d(3))
    data = TensorDataset(inputs, (inputs[:, 0] > 0).long())
    return phalanx.Task(
        torch.compile(model, backend="eager"),
        data,
        data,
        loss=Head(3, 2),
        optimizer=lambda parameters: torch.optim.Adam(parameters, 0.02),
        schedule=lambda round: 1.0,
    )
