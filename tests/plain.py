"""A plain PyTorch loop, which Phalanx's results are compared with."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from phalanx import NodeInfo


class Momentum(torch.optim.Optimizer):
    """The run file's update, written out."""

    def __init__(self, parameters, training):
        super().__init__(parameters, {"lr": training.lr})
        self.beta, self.decay = training.momentum, training.weight_decay

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                if each.grad is not None:
                    gradient = each.grad + self.decay * each if self.decay else each.grad
                    momentum = self.state[each].get("momentum", torch.zeros_like(each))
                    self.state[each]["momentum"] = self.beta * momentum + (1 - self.beta) * gradient
                    each.add_(self.state[each]["momentum"], alpha=-group["lr"])


def batches_of(data, size=32):
    return data if isinstance(data, DataLoader) else DataLoader(data, size, shuffle=True, drop_last=True)


def train(task, loss_of, steps, training):
    """`steps` gives, for each step, the batches that it pools."""
    parameters = [*task.model.parameters(), *(task.loss.parameters() if isinstance(task.loss, nn.Module) else ())]
    optimizer = task.optimizer(parameters) if task.optimizer else Momentum(parameters, training)
    optimizers = optimizer if isinstance(optimizer, tuple) else [optimizer]
    groups = [group for each in optimizers for group in each.param_groups]
    rates = [group["lr"] for group in groups]
    for round, batches in enumerate(steps):
        factor = task.schedule(round) if task.schedule else 1.0
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate * factor

        def closure(batches=batches):
            for each in optimizers:
                each.zero_grad()
            loss = sum(loss_of(task, batch) for batch in batches) / len(batches)
            loss.backward()
            return loss

        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            for each in optimizers:
                each.step()


def pooled(tasks, loss_of, rounds, training):
    """Train the first task's model on a batch from every task at each step."""

    def endless(data):
        while True:
            yield from batches_of(data, training.batch_size)

    streams = [endless(task.train) for task in tasks]
    train(tasks[0], loss_of, ([next(stream) for stream in streams] for _ in range(rounds)), training)


def step_on_rows(task, optimizer, rows=32):
    """One step on a random batch of the task's training tensors."""
    inputs, labels = task.train[torch.randint(len(task.train), (rows,))]
    optimizer.zero_grad()
    task.loss(task.model(inputs), labels).backward()
    optimizer.step()


def accuracy(task):
    inputs, labels = task.test.tensors
    return float((task.model(inputs).argmax(1) == labels).float().mean())


def pooled_accuracy(build, steps, seed=0):
    """What one site with all the rows reaches with the task's own optimiser."""
    torch.manual_seed(seed)
    task = build(NodeInfo("pooled", 0, 1))
    optimizer = task.optimizer(task.model.parameters())
    for _ in range(steps):
        step_on_rows(task, optimizer)
    return accuracy(task)
