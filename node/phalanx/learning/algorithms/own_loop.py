"""The learner behind `phalanx.join`: the user's loop has taken the step before Phalanx hears of it."""

import math
from collections.abc import Sequence

from phalanx.learning.learner import Learner
from phalanx.learning.task import Task
from phalanx.run.config import Training


class OwnLoop(Learner):
    def __init__(self, task: Task, training: Training, seed: Sequence[int]) -> None:
        super().__init__(task, training, seed)
        self._mixed = self.model.clone()

    def descend(self) -> None:
        self.flat.collect_parameters()
        self.h.copy_(self.x)
        self.model.copy_(self._mixed)

    def step(self, round: int = 0) -> bool:
        self.descend()
        self.flat.collect_buffers(self.half)
        if not (sound := math.isfinite(self.half.sum())):
            self.rest()
        return sound

    def hand_back(self) -> None:
        """Give the user's module the model as it now stands."""
        self._mixed.copy_(self.model)
        self.flat.refresh()

    def has_moved(self) -> bool:
        """Whether the user has changed the parameters since `hand_back`."""
        pairs = zip(self.flat.parameters, self.flat.split(self._mixed), strict=True)
        return not all(parameter.equal(mixed.to(parameter.dtype)) for parameter, mixed in pairs)

    def rest(self) -> None:
        self.model.copy_(self._mixed)
        super().rest()
