"""Two rules that clip around the node's own model and remove nobody."""

import math

import numpy as np

from phalanx.aggregation.rtc import remaining
from phalanx.aggregation.rule import Geometry, Rule, Weighing, clip
from phalanx.run.topology import SLACK


class SelfCentredClipping(Rule):
    """SCCLIP (He, Karimireddy and Jaggi). Its radius needs the honest neighbours; the nearest stand in for them."""

    angles = False

    def weigh(self, around: Geometry) -> Weighing:
        kept = clip(around.distances, self.radius(around))
        return Weighing(around.weights * kept, kept)

    def radius(self, around: Geometry) -> float:
        near = remaining(around.distances, around.weights, self.delta_max)
        spread = around.weights[near] @ around.distances[near] ** 2
        return math.sqrt(spread / self.delta_max) if self.delta_max else math.inf


class ClippedSummation(SelfCentredClipping):
    """CS+ (Gaucher, Dieuleveut and Hendrikx): clip the farthest, of weight 2δ, to the distance of the next."""

    def radius(self, around: Geometry) -> float:
        order = np.argsort(-around.distances)
        reached = around.weights[order].cumsum() > 2 * self.delta_max * (1 + SLACK)
        return float(around.distances[order][reached].max(initial=0.0))
