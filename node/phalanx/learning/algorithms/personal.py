"""What DJAM and FSR share: a node keeps its own model, and a penalty ties it to its neighbours'."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from phalanx.aggregation.rule import Neighbour, Rule, Verdicts
from phalanx.learning.learner import InPlace
from phalanx.learning.task import Task
from phalanx.run.config import Training


class Personal(InPlace):
    default_steps = 5

    def __init__(self, task: Task, training: Training, seed: Sequence[int]) -> None:
        super().__init__(task, training, seed)
        # If the penalty's pull counted as the node's step, a liar could widen its own bound round by round.
        self.before = self.x.clone()

    @abstractmethod
    def tie(self, neighbours: Sequence[Neighbour], verdicts: Verdicts) -> None:
        """Note what the penalty pulls towards. `x` holds the rule's result."""

    @abstractmethod
    def pull(self) -> None:
        """Move `x` by one step on the penalty."""

    def advance(self) -> None:
        by_data: Tensor = self.before.zero_()
        for _ in self.local_steps():
            torch._foreach_copy_(self.momenta, list(self.gradients()))
            self.momentum.add_(self.x, alpha=self.training.weight_decay)
            self.x.add_(self.momentum, alpha=-self.lr)
            by_data.add_(self.momentum, alpha=self.lr)
            self.pull()
        by_data.add_(self.x)

    def mix(self, rule: Rule, neighbours: Sequence[Neighbour]) -> Verdicts:
        verdicts = super().mix(rule, neighbours)
        self.tie([neighbour for neighbour in neighbours if verdicts[neighbour.name] is not None], verdicts)
        self.x.copy_(self.h)
        return verdicts
