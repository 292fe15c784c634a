"""Turning a measure of suspicion into trust, between 0 and 1."""

import numpy as np

from phalanx.aggregation.rtc import remaining
from phalanx.aggregation.vectors import Array


def beyond(suspicion: Array, tolerance: float | Array) -> Array:
    """1 within the tolerance, and falling with the fourth power beyond it."""
    trust: Array = (tolerance / np.maximum(tolerance, suspicion)) ** 4
    return trust


def worst_beyond(suspicion: Array, tolerance: float, weights: Array, budget: float) -> Array:
    """The same for the most suspect that fit in the budget, and 1 for the rest.

    This is for tests against the node itself. They need no honest majority, but the odd one out may be the node.
    """
    return beyond(suspicion * ~remaining(suspicion, weights, budget), tolerance)
