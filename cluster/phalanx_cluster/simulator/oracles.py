"""Rules that know who is honest. They are bounds to measure against, and no real node can run them."""

import math

import numpy as np

from phalanx.aggregation.clipping import SelfCentredClipping
from phalanx.aggregation.rule import Geometry, Rule, Weighing
from phalanx.run.config import Run
from phalanx.training.trainer import make_rule


class Oracle(Rule):
    """The paper's upper bound: plain gossip among the honest, with the attackers' weight going to the node."""

    honest: frozenset[str]

    def weigh(self, around: Geometry) -> Weighing:
        kept = np.array([name in self.honest for name in around.names], dtype=np.float64)
        return Weighing(around.weights * kept, kept)


class OracleClipping(SelfCentredClipping):
    """SCCLIP with the radius of its paper, which comes from the honest neighbours and the attackers' true weight."""

    honest: frozenset[str]

    def radius(self, around: Geometry) -> float:
        honest = np.array([name in self.honest for name in around.names])
        delta = around.weights[~honest].sum()
        return math.sqrt(around.weights[honest] @ around.distances[honest] ** 2 / delta) if delta else math.inf


ORACLES: dict[str, type[Oracle | OracleClipping]] = {"oracle": Oracle, "scclip-oracle": OracleClipping}


def create(run: Run, budget: float) -> Rule:
    if run.aggregation.rule not in ORACLES:
        return make_rule(run, budget)
    rule = ORACLES[run.aggregation.rule](budget)
    rule.honest = frozenset(run.honest)
    return rule
