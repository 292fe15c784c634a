"""UBAR (Guo and others): of the nearest neighbours, keep those whose loss on the node's batch is no worse."""

import numpy as np
from torch import Tensor

from phalanx.aggregation.rule import Geometry, Models, Rule
from phalanx.aggregation.vectors import Array

OWN_SHARE = 0.5


class Ubar(Rule):
    def apply(self, around: Geometry, models: Models, out: Tensor) -> Array:
        chosen = around.distances.argsort()[: max(1, len(around.names) - self.liars(around))]
        if models.loss:
            losses = np.nan_to_num([models.loss(models.halves[index]) for index in chosen], nan=np.inf)
            chosen = chosen[losses <= max(models.loss(models.own), losses.min())]
        kept = np.isin(np.arange(len(around.names)), chosen).astype(np.float64)
        models.offsets.combine((1 - OWN_SHARE) * kept / len(chosen), out)
        return kept
