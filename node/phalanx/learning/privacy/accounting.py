"""From noise and steps to ε, and back."""

import contextlib
import math
import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from phalanx.errors import PhalanxError

LARGEST_FOR_PRV = 100.0
"""Beyond this ε, which promises nothing, the PRV accountant's grid outgrows memory and its sums overflow."""
MOST_NOISE = 1e6


class Spending(NamedTuple):
    noise_multiplier: float
    rate: float
    """The probability that a step uses a given row."""
    steps: int


History = tuple[Spending, ...]


@cache
def epsilon(history: History, delta: float) -> float:
    """An upper bound on ε: the PRV accountant's, or the Rényi accountant's where only that one can be computed."""
    from opacus.accountants import PRVAccountant, RDPAccountant

    renyi, exact = RDPAccountant(), PRVAccountant()
    renyi.history = exact.history = [each for each in history if each.steps]
    if not exact.history:
        return 0.0
    # Opacus warns that a wider search might find a slightly smaller ε, and takes log(0) at a rate of 1.
    with warnings.catch_warnings(action="ignore"):
        bound = float(renyi.get_epsilon(delta))
        if bound < LARGEST_FOR_PRV:
            with contextlib.suppress(ValueError, RuntimeError):  # δ is too small or too large for the grid.
                bound = min(bound, float(exact.get_epsilon(delta, eps_error=max(0.01, bound / 500))))
    return max(0.0, bound)


def noise_for(budget: float, delta: float, rate: float, steps: int) -> float:
    """A noise multiplier with which `steps` steps spend at most `budget`, and within 1% of it."""

    def excess(noise: float) -> float:
        return math.log(max(1e-9, epsilon((Spending(noise, rate, steps),), delta)) / (0.995 * budget))

    # ε is close to a power of the noise, so secant steps between logarithms need few calls of the accountant.
    noise, slope = max(1.0, 4 * rate * math.sqrt(steps) / budget), -1.3
    too_little, enough, gap = 0.0, math.inf, excess(noise)
    while abs(gap) > 0.005:
        too_little, enough = (noise, enough) if gap > 0 else (too_little, noise)
        if enough < 1.001 * too_little:
            return enough
        if too_little > MOST_NOISE:
            raise PhalanxError(f"no noise is enough for ε = {budget:g} at δ = {delta:g}; raise one of them")
        guess = noise * math.exp(max(-0.5, min(2.0, -gap / slope)))
        guess = guess if too_little < guess < enough else math.sqrt(too_little * enough)
        before, gap = gap, excess(guess)
        noise, slope = guess, min(-0.1, (gap - before) / math.log(guess / noise))
    return noise


def most_steps(fits: Callable[[int], bool], limit: int) -> int:
    """The most steps, up to `limit`, that `fits` accepts, or 0."""
    if fits(limit):
        return limit
    low, high = 0, limit
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low
