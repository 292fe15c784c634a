"""After the five steps of `rtc+`: less weight for a neighbour that hardly pulls against the node's own step.

A site with other data pulls back about one step. One that does not either has the node's own data, and is missed
little, or hands the node its own model with a push added. Such a push can balance the honest pull exactly, and
where nothing moves no work is done. The discount upsets that balance. It accuses nobody, so it is in no verdict.
"""

import numpy as np

from phalanx.aggregation import doubt
from phalanx.aggregation.books import Books
from phalanx.aggregation.rule import TINY, Geometry
from phalanx.aggregation.vectors import Array
from phalanx.run.topology import SLACK

LEAST_BUDGET = 0.2
"""Liars with no more than this share of the weight gain little that way, and the discount would only add noise."""
DECAY = 0.9
"""With a longer memory, a liar has made an honest site look like the liar before the discount sets in."""
LONGEST_OFFSET = 1.5
"""A pull is the cosine of offset and step, with the offset's length taken as at most this many steps."""
TOLERANCE = 0.25
"""A pull may fall short of the strongest by this share, and a neighbour always keeps as much of its weight."""


def discounts(books: Books, around: Geometry, budget: float) -> Array | float:
    """(k,) factors, from each neighbour's recent pull as a share of the strongest."""
    if not around.step or budget <= LEAST_BUDGET * (1 + SLACK) * sum(around.weights.tolist()):
        return 1.0
    step, means = around.step, books.pull
    for name, product, distance in zip(around.names, around.pull.tolist(), around.distances.tolist(), strict=True):
        pull = max(-1.0, min(1.0, product / (step * min(distance, LONGEST_OFFSET * step) + TINY)))
        means[name] = DECAY * means.get(name, 1.0) + (1 - DECAY) * pull
    pulls = [means[name] for name in around.names]
    if (strongest := max(pulls)) <= 0 or min(pulls) >= (1 - TOLERANCE) * strongest:
        return 1.0
    # Where two neighbourhoods differ, an offset is mostly lag.
    shortfall = (1 - np.array(pulls) / strongest) * (1 - around.outside)
    return np.maximum(TOLERANCE, doubt.worst_beyond(shortfall, TOLERANCE, around.weights, budget))
