"""The local half of a round: one step of momentum SGD."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from phalanx.config import Training
from phalanx.learning import batches
from phalanx.learning.flat import FlatModel
from phalanx.learning.task import Task


class Learner:
    """Holds the paper's x, m and x^(t+1/2) as `model`, `momentum` and `half`, each of shape (d,)."""

    def __init__(self, task: Task, training: Training, seed: Sequence[int]) -> None:
        self.task = task
        self.training = training
        self.flat = FlatModel(task.model.train())
        self.model = self.flat.vector
        self.half = self.model.clone()
        self.momentum = torch.zeros_like(self.model)
        self.loss = math.nan
        self._momenta = self.flat.split(self.momentum)
        self._seed = seed
        self.seek(0)

    def seek(self, position: int) -> None:
        """Go on as if `position` batches had been used."""
        self.position = position
        self._batches = batches.endless(self.task.train, self.training.batch_size, self._seed, position)

    def step(self) -> bool:
        """Lines 4 to 6 of Yang and Ghaderi's Algorithm 2. Writes `half` and leaves `model` alone.

        Returns False, with `half` equal to `model`, if the step would not have been finite.
        """
        alpha = 1 - self.training.momentum
        torch._foreach_lerp_(self._momenta, self._gradients(), alpha)
        if self.training.weight_decay:
            self.momentum.add_(self.model, alpha=alpha * self.training.weight_decay)
        torch.add(self.model, self.momentum, alpha=-self.training.lr, out=self.half)
        if math.isfinite(self.loss) and math.isfinite(self.half.sum()):
            return True
        self.momentum.zero_()
        self.half.copy_(self.model)
        return False

    def _gradients(self) -> list[Tensor]:
        inputs, targets = next(self._batches)
        self.position += 1
        self.flat.refresh()
        loss = self.task.loss(self.task.model(inputs), targets)
        self.loss = loss.item()
        gradients = torch.autograd.grad(loss, self.flat.parameters, materialize_grads=True)
        return [gradient.to_dense().float() for gradient in gradients]
