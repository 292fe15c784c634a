"""Tasks as users write them."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, StackDataset, TensorDataset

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


def corners(node, form="tuple", dtype="float32", adam=False):
    """Three classes in three corners, one to a node."""

    def data(labels, seed):
        labels = torch.tensor(labels).repeat(100)
        inputs = (
            torch.randn(len(labels), 6, generator=torch.Generator().manual_seed(seed)) / 2 + 2 * torch.eye(6)[labels]
        )
        inputs = inputs.to(getattr(torch, dtype))
        rows = TensorDataset(inputs, labels)
        return {
            "tuple": rows,
            "dict": StackDataset(input=inputs, labels=labels),
            "loader": DataLoader(rows, batch_size=16, shuffle=True),
            "stream": Stream(rows),
        }[form]

    return phalanx.Task(
        model=nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)).to(getattr(torch, dtype)),
        train=data([node.index % 3], node.index),
        test=data([0, 1, 2], 1000),
        metrics={"errors": lambda outputs, targets: (outputs.argmax(1) != targets).sum()},
        optimizer=(lambda parameters: torch.optim.Adam(parameters, 0.01)) if adam else None,
        schedule=(lambda round: min(1, round / 5)) if adam else None,
    )


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


def hills(node):
    """Regression, with each node's inputs in a region of their own, on a hill of its own height."""

    def data(regions, seed):
        regions = torch.tensor(regions).repeat(200)
        inputs = torch.randn(len(regions), 4, generator=torch.Generator().manual_seed(seed)) / 4 + torch.eye(4)[regions]
        return TensorDataset(inputs, torch.tensor([1.0, -1.0, 0.5, -2.0])[regions, None] + 0.2 * inputs[:, :1])

    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
    return phalanx.Task(model, data([node.index], node.index), data([0, 1, 2, 3], 1000), nn.functional.mse_loss)


class Tied(nn.Module):
    """Token inputs, with tied, frozen and unused parameters and an integer buffer."""

    def __init__(self):
        super().__init__()
        self.embedding, self.output = nn.Embedding(5, 8), nn.Linear(8, 5, bias=False)
        self.output.weight = self.embedding.weight
        self.frozen, self.unused = nn.Linear(8, 8).requires_grad_(False), nn.Parameter(torch.ones(3))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("constant", torch.tensor([2.0]))

    def forward(self, tokens):
        self.calls += self.training
        return self.output(self.embedding(tokens) + self.frozen(self.embedding(tokens))) / self.constant


def tokens(node):
    own = torch.arange(5).repeat(8 * (1 + 10 * node.index))
    return phalanx.Task(Tied(), TensorDataset(own, own), TensorDataset(own, own))


def topics(node, adam=False):
    """Texts of eight tokens, half from their topic's own words. Each node holds three of twelve topics."""

    def data(labels, seed):
        generator, labels = torch.Generator().manual_seed(seed), torch.tensor(labels).repeat(60)
        own, common = (torch.randint(top, (len(labels), 4), generator=generator) for top in (3, 60))
        return TensorDataset(torch.cat([own + 3 * labels[:, None], common + 36], dim=1), labels)

    model = nn.Sequential(nn.EmbeddingBag(96, 64).requires_grad_(False), nn.Linear(64, 12))
    optimizer = (lambda parameters: torch.optim.AdamW(parameters, 0.01)) if adam else None
    own = data(range(3 * node.index, 3 * node.index + 3), node.index)
    return phalanx.Task(model, own, data(range(12), 1000), optimizer=optimizer)


def twins(node):
    """Two sites with like data, and a third with its own."""
    return corners(phalanx.NodeInfo(node.name, [0, 3, 1][node.index], node.count))


def shared_class(node):
    """Node 2 holds class 0 alone. It is an eighth of every other node's one batch."""
    labels = (torch.arange(32) >= (32 if node.index == 2 else 4)).long()
    inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(node.index)) / 4 + labels[:, None]
    return phalanx.Task(model=nn.Linear(8, 2), train=TensorDataset(inputs, labels), test=None)


def adaptive_digits(node, lr=1e-3):
    """The digits, sorted by label, under AdamW."""
    images, labels = (torch.tensor(each) for each in load_digits(return_X_y=True))
    images, tested = images.float() / 16, torch.arange(len(labels)) % 4 == 0
    own = ~tested & (labels * node.count // 10 == node.index)
    return phalanx.Task(
        nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
        TensorDataset(images[own], labels[own]),
        TensorDataset(images[tested], labels[tested]),
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr),
    )
