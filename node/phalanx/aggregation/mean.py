"""Plain gossip averaging, with no defence against a liar."""

import numpy as np

from phalanx.aggregation.rule import Geometry, Rule, Weighing


class Mean(Rule):
    angles = False

    def weigh(self, around: Geometry) -> Weighing:
        return Weighing(around.weights, np.ones_like(around.weights))
