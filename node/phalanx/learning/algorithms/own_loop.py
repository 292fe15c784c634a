"""The learner behind `phalanx.join`: the user's loop has taken the step before Phalanx hears of it."""

import math
from collections.abc import Callable, Sequence

import torch
from torch.optim import Optimizer

from phalanx.learning.learner import Learner
from phalanx.learning.task import Task
from phalanx.run.config import Training


class OwnLoop(Learner):
    own_loop = True

    def __init__(self, task: Task, training: Training, seed: Sequence[int]) -> None:
        super().__init__(task, training, seed)
        self._mixed = self.model.clone()
        self.find_optimizer: Callable[[], Optimizer | None] = lambda: None

    def adaptive(self) -> Optimizer | None:
        return self.find_optimizer()

    def descend(self) -> None:
        self._collect()
        self.h.copy_(self.x)
        self.model.copy_(self._mixed)

    def step(self, round: int = 0, position: int | None = None) -> bool:
        self.descend()
        self._rescale()
        self.flat.collect_buffers(self.half)
        if not (sound := math.isfinite(self.half.sum())):
            self.rest()
        return sound

    def hand_back(self) -> None:
        """Give the user's module the model as it now stands."""
        self.flat.refresh()
        self._mixed.copy_(self.model)
        torch.clear_autocast_cache()  # Inside `autocast`, torch would go on using its casts of the old weights.

    def has_moved(self) -> bool:
        """Whether the user has changed the parameters since `hand_back`."""
        self._collect()
        return not self.x.equal(self._mixed[: self.flat.size])

    def rest(self) -> None:
        self.model.copy_(self._mixed)
        super().rest()

    def _collect(self) -> None:
        self.flat.follow_replacements()
        self.flat.collect_parameters()
