"""AD-PSGD (Lian, Zhang, Zhang and Liu): average with one random neighbour, and wait for no round."""

import random
from collections.abc import Sequence

import torch

from phalanx.aggregation.rule import Neighbour, Rule, Verdicts
from phalanx.learning.algorithms.dsgd import Dsgd


class AdPsgd(Dsgd):
    synchronous = outer_momentum = False

    def mix(self, rule: Rule, neighbours: Sequence[Neighbour]) -> Verdicts:
        # A lone partner cannot be judged, so the rule judges them all, and its verdict scales the average.
        verdicts = super().mix(rule, neighbours)
        self.x.copy_(self.h)
        if neighbours:
            partner = random.Random(hash((*self.seed, self.position))).choice(neighbours)
            if kept := verdicts[partner.name]:
                torch.add(self.h * (1 - kept / 2), partner.half, alpha=kept / 2, out=self.x)
        return verdicts
