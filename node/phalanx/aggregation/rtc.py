"""Remove-then-Clip as published: Algorithm 1 of Yang and Ghaderi (AAAI 2024)."""

import math

import numpy as np
from numpy.typing import NDArray

from phalanx.aggregation.rule import Geometry, Rule, Weighing, clip
from phalanx.aggregation.vectors import Array
from phalanx.run.topology import SLACK


def remaining(distances: Array, weights: Array, delta_max: float) -> NDArray[np.bool_]:
    """Lines 1 to 7: the set S that is left after removing the farthest neighbours, up to a weight of δ.

    The neighbour that would cross the budget stays. Among equals the earlier one goes first.
    """
    farthest_first = (-distances).argsort(kind="stable")
    stays = np.empty(len(distances), dtype=np.bool_)
    stays[farthest_first] = weights[farthest_first].cumsum() > delta_max * (1 + SLACK)
    return stays


def nearness(around: Geometry, delta_max: float) -> Array:
    """Verdicts for a rule that judges no neighbour by itself: 1 up to twice the largest distance that removal leaves.

    Buffers, second moments, `adpsgd` and `fsr` all go by verdicts, so a liar must not get a 1 at any distance.
    """
    left = around.distances[remaining(around.distances, around.weights, delta_max)]
    return clip(around.distances, 2 * left.max(initial=0.0))


class RemoveThenClip(Rule):
    angles = False

    def weigh(self, around: Geometry) -> Weighing:
        weights, distances, delta = around.weights, around.distances, self.delta_max
        stays = remaining(distances, weights, delta)
        tau = math.sqrt(weights[stays] @ distances[stays] ** 2 / delta) if delta else math.inf  # Equation 10
        kept = stays * clip(distances, tau)  # Equation 11
        return Weighing(weights * kept, kept)  # Equation 9
