"""Krum (Blanchard, El Mhamdi, Guerraoui and Stainer): take the one model that is closest to its nearest others."""

import numpy as np

from phalanx.aggregation.rule import Geometry, Rule, Weighing, squared_distances


class Krum(Rule):
    def weigh(self, around: Geometry) -> Weighing:
        gram, _ = around.with_node()
        nearest = max(1, len(gram) - self.liars(around) - 2)
        scores = np.sort(squared_distances(gram))[:, 1 : nearest + 1].sum(axis=1)
        chosen = (np.arange(len(around.names)) == scores.argmin()).astype(np.float64)
        return Weighing(chosen, chosen)
