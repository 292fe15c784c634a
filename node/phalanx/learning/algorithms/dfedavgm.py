"""DFedAvgM (Sun, Li and Wang): several heavy-ball steps from rest, then a mix."""

import torch

from phalanx.learning.learner import InPlace


class DFedAvgM(InPlace):
    default_steps = 5

    def advance(self) -> None:
        self.momentum.zero_()
        for _ in self.local_steps():
            self.momentum.mul_(self.training.momentum).add_(self.x, alpha=self.training.weight_decay)
            torch._foreach_add_(self.momenta, list(self.gradients()))
            self.x.add_(self.momentum, alpha=-self.lr)
