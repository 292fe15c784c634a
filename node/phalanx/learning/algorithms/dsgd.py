"""Decentralised SGD with momentum: lines 4 to 6 of Yang and Ghaderi's Algorithm 2."""

import torch

from phalanx.learning.learner import InPlace


class Dsgd(InPlace):
    outer_momentum = True

    def descend(self) -> None:
        if self.steps > 1:
            super().descend()
        else:
            self._update_momentum()
            torch.add(self.x, self.momentum, alpha=-self.lr, out=self.h)

    def advance(self) -> None:
        for _ in self.local_steps():
            self._update_momentum()
            self.x.add_(self.momentum, alpha=-self.lr)

    def _update_momentum(self) -> None:
        alpha = 1 - self.training.momentum
        torch._foreach_lerp_(self.momenta, list(self.gradients()), alpha)
        if self.training.weight_decay:
            self.momentum.add_(self.x, alpha=alpha * self.training.weight_decay)
