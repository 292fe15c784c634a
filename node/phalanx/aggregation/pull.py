"""After the five steps of `rtc+`: less weight for a neighbour that hardly pulls against the node's own step.

A site with other data pulls back about one step. One that does not either has the node's own data, and is missed
little, or hands the node its own model with a push added. Such a push can balance the honest pull exactly, and
where nothing moves no work is done. The discount upsets that balance. It accuses nobody, so it is in no verdict.
"""

from typing import Any

import numpy as np

from phalanx.aggregation import doubt
from phalanx.aggregation.rule import TINY, Geometry, weighted_median
from phalanx.aggregation.vectors import Array
from phalanx.run.topology import SLACK

LEAST_BUDGET = 0.2
"""Liars with no more than this share of the weight gain little that way, and the discount would only add noise."""
DECAY = 0.9
LONGEST_OFFSET = 1.5
"""A pull is the cosine of offset and step, with the offset's length taken as at most this many steps."""
LEAST_PULL = 0.1
"""If nobody pulls back this much, the node is merely behind."""
FAR = 1.3
"""Median distances. Beyond this a neighbour has much to teach, however it points, and keeps its weight."""
TOLERANCE, FLOOR = 0.25, 0.3


def discounts(memory: dict[str, Any], around: Geometry, budget: float) -> Array | float:
    """(k,) factors, from each neighbour's running mean pull as a share of the strongest."""
    if not around.step or budget <= LEAST_BUDGET * (1 + SLACK) * sum(around.weights.tolist()):
        return 1.0
    step, means = around.step, memory.setdefault("pull", {})
    for name, product, distance in zip(around.names, around.pull.tolist(), around.distances.tolist(), strict=True):
        pull = max(-1.0, min(1.0, product / (step * min(distance, LONGEST_OFFSET * step) + TINY)))
        means[name] = DECAY * means.get(name, 1.0) + (1 - DECAY) * pull
    pulls = [means[name] for name in around.names]
    if (strongest := max(pulls)) < LEAST_PULL or min(pulls) >= (1 - TOLERANCE) * strongest:
        return 1.0
    # Where two neighbourhoods differ, an offset is mostly lag.
    shortfall = (1 - np.array(pulls) / strongest) * (1 - around.outside)
    shortfall *= around.distances <= FAR * weighted_median(around.distances, around.weights)
    return np.maximum(FLOOR, doubt.worst_beyond(shortfall, TOLERANCE, around.weights, budget))
