"""DJAM (Almeida and Xavier): minimise the local loss plus the squared distance to the neighbours' models."""

from collections.abc import Sequence

from torch import Tensor

from phalanx.aggregation.rule import Neighbour, Verdicts
from phalanx.learning.algorithms.personal import Personal


class Djam(Personal):
    _anchor: Tensor | None = None

    def tie(self, neighbours: Sequence[Neighbour], verdicts: Verdicts) -> None:
        # Σ w‖x − h_j‖² pulls towards the neighbours' weighted mean, and the rule has gone Σ w of the way there.
        weight = sum(neighbour.weight for neighbour in neighbours)
        self._anchor = self.h.lerp(self.x, 1 / weight) if weight else None

    def pull(self) -> None:
        if self._anchor is not None:
            strength = self.lr * self.training.coupling
            self.x.lerp_(self._anchor, strength / (1 + strength))  # The exact proximal step, stable at any strength.
