"""IOS (Wu, Chen and Ling): drop the neighbour farthest from the weighted mean, once for each possible liar."""

from phalanx.aggregation.rule import Geometry, Rule, Weighing, distances_from


class OutlierScissor(Rule):
    def weigh(self, around: Geometry) -> Weighing:
        gram, weights = around.with_node()
        for _ in range(self.liars(around)):
            distances = distances_from(gram, weights / weights.sum())
            distances[weights == 0] = -1
            weights[distances[:-1].argmax()] = 0
        return Weighing(weights[:-1] / weights.sum(), weights[:-1] / around.weights)
