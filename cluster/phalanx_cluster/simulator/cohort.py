"""Computing many learners' gradients in one batched pass."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.utils.data import TensorDataset

from phalanx.learning.algorithms.private import PrivateDsgd
from phalanx.learning.batches import Batch
from phalanx.learning.learner import Learner

BATCHABLE = (nn.Sequential, nn.Flatten, nn.Linear, nn.ReLU, nn.Tanh)
"""Modules with no state or randomness, for which a batched pass is quicker. For convolutions it is not."""
LEAST = 6


def suits(learners: Sequence[Learner]) -> bool:
    first = learners[0]
    return len(learners) >= LEAST and all(
        not isinstance(learner, PrivateDsgd)
        and all(type(module) in BATCHABLE for module in learner.task.model.modules())
        and all(each.requires_grad and each.dtype == torch.float32 for each in learner.task.model.parameters())
        and repr(learner.task.model) == repr(first.task.model)
        and learner.task.loss is nn.functional.cross_entropy
        and isinstance(learner.task.train, TensorDataset)
        and len(learner.task.train.tensors) == 2
        and len(learner.task.train) >= learner.training.batch_size
        for learner in learners
    )


def prepare(learners: Sequence[Learner]) -> None:
    """Give each learner the loss and gradients of its next batch, which it would otherwise compute alone."""
    first = learners[0]

    def outputs(parameters: list[Tensor], inputs: Tensor) -> Tensor:
        result: Tensor = functional_call(first.task.model, dict(zip(first.flat.names, parameters, strict=True)), inputs)
        return result

    batches: list[Batch] = [learner.next_batch() for learner in learners]
    inputs = torch.stack([next(iter(batch.inputs)) for batch in batches])  # type: ignore[misc]
    targets = torch.stack([batch.targets for batch in batches])
    stacks = [torch.stack(same).requires_grad_() for same in zip(*(each.flat.views for each in learners), strict=True)]
    losses = nn.functional.cross_entropy(
        vmap(outputs)(stacks, inputs).flatten(0, 1), targets.flatten(0, 1), reduction="none"
    )
    losses = losses.view(len(learners), -1).mean(dim=1)
    gradients = [each.contiguous() for each in torch.autograd.grad(losses.sum(), stacks)]
    for learner, loss, *own in zip(learners, losses.tolist(), *gradients, strict=True):
        learner.prepared = loss, own
