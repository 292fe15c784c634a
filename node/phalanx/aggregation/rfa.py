"""RFA (Pillutla, Kakade and Harchaoui): the geometric median, by Weiszfeld's iteration."""

import numpy as np

from phalanx.aggregation.rule import TINY, Geometry, Rule, Weighing, distances_from

ITERATIONS = 16


class GeometricMedian(Rule):
    def weigh(self, around: Geometry) -> Weighing:
        gram, _ = around.with_node()
        smoothing = 1e-6 * np.median(around.distances) + TINY
        # From the mean of the nearer half, not of all: a huge liar would take many iterations to shake off.
        mix = 1.0 * (gram.diagonal() <= np.median(gram.diagonal()))
        for _ in range(ITERATIONS):
            mix = 1 / np.maximum(distances_from(gram, mix / mix.sum()), smoothing)
        shares = mix[:-1] / mix.sum()
        return Weighing(shares, np.minimum(1.0, shares / around.weights))
