"""Computing many learners' gradients in one batched pass."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from phalanx.learning.algorithms.private import Private
from phalanx.learning.batches import Batch
from phalanx.learning.learner import Learner

BATCHABLE = (nn.Sequential, nn.Flatten, nn.Linear, nn.ReLU, nn.Tanh)
"""Modules with no state or randomness, for which a batched pass is quicker. For convolutions it is not."""
LEAST = 6


def suits(learners: Sequence[Learner]) -> bool:
    first = learners[0]
    return len(learners) >= LEAST and all(
        not isinstance(learner, Private)
        and not (learner.task.optimizer or learner.task.step or learner.task.schedule or learner.task.local)
        and all(map(_ordinary, learner.flat.parameters, learner.flat.views))
        and all(map(_plain, learner.task.model.modules()))
        and all(each.requires_grad and each.dtype == torch.float32 for each in learner.task.model.parameters())
        and repr(learner.task.model) == repr(first.task.model)
        and learner.task.loss is nn.functional.cross_entropy
        and isinstance(learner.task.train, TensorDataset)
        and len(learner.task.train.tensors) == 2
        and learner.task.train.tensors[1].ndim == 1
        and len(learner.task.train) >= learner.training.batch_size
        for learner in learners
    )


def _ordinary(parameter: Tensor, view: Tensor) -> bool:
    hooks = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
    return parameter.data_ptr() == view.data_ptr() and not hooks


def _plain(module: nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return type(module) in BATCHABLE and not hooks and "forward" not in vars(module)


def prepare(learners: Sequence[Learner]) -> None:
    """Give each learner the loss and gradients of its next batch, which it would otherwise compute alone."""
    first = learners[0]
    batches: list[Batch] = [learner.next_batch() for learner in learners]
    inputs = torch.stack([next(iter(batch.inputs)) for batch in batches])  # type: ignore[misc]
    targets = torch.stack([batch.targets for batch in batches])
    stacks = [torch.stack(same).requires_grad_() for same in zip(*(each.flat.views for each in learners), strict=True)]
    outputs = _forward(first.task.model, dict(zip(first.flat.parameters, stacks, strict=True)), inputs)
    losses = nn.functional.cross_entropy(outputs.mT, targets, reduction="none").mean(dim=1)
    gradients = torch.autograd.grad(losses.sum(), stacks)
    for learner, loss, *own in zip(learners, losses.tolist(), *gradients, strict=True):
        learner.prepared = loss, own


def _forward(module: nn.Module, stacks: Mapping[Tensor, Tensor], rows: Tensor) -> Tensor:
    """`module` on (learners, batch, ...) rows, with each parameter replaced by its stack over the learners."""
    match module:
        case nn.Sequential():
            for layer in module:
                rows = _forward(layer, stacks, rows)
            return rows
        case nn.Flatten(start_dim=start, end_dim=end):
            return rows.flatten(start + (start >= 0), end + (end >= 0))
        case nn.Linear():
            # With the weights on the left, both this and its gradient are four times as fast as under vmap.
            columns = stacks[module.weight] @ rows.flatten(1, -2).mT
            if module.bias is not None:
                columns = columns + stacks[module.bias].unsqueeze(-1)
            return columns.mT.reshape(*rows.shape[:-1], -1)
    outputs: Tensor = module(rows)
    return outputs
