"""The default rule: remove, then clip, but around the neighbourhood's centre.

The published rule shuts out an honest outlier for good, and lets one liar over budget set the radius.
Here a removed neighbour loses only its vote on the centre. docs/rules.md gives the formulas.
"""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from phalanx.aggregation import pull
from phalanx.aggregation.books import RECENT, Books
from phalanx.aggregation.rtc import nearness, remaining
from phalanx.aggregation.rule import TINY, Geometry, Rule, Weighing, clip, squared_distances, weighted_median
from phalanx.aggregation.vectors import Array
from phalanx.aggregation.work import Work

LEAST_STRIDE = 0.15
"""Of the longest step so far. Sites that have nothing left to learn must still hear one that brings a new class."""
LEAST_STEPS_AWAY = 5.0
STEPS_PER_EDGE = 1.5
"""Through its edge, a neighbour can move the node this many of the node's own steps. Light edges need long offsets."""
WIDENING = 6.0
"""The radius is 1 + WIDENING / k median distances: the fewer the sites, the less their median says."""
SETTLED_ROOM = 0.2
"""The share of the least radius that is left once honest sites nearly agree."""
LEAST_FOR_COLLUSION = 4
"""With fewer neighbours, any two that agree are the majority."""


class Cloud:
    """The bounded offsets as k + 1 points. The last is the node: at zero, as heavy as its heaviest edge."""

    def __init__(self, around: Geometry, shrink: Array) -> None:
        count = len(shrink)
        self.gram = np.zeros((count + 1, count + 1))
        self.gram[:count, :count] = around.gram * shrink * shrink[:, None]
        self.own_weight = float(around.weights.max())

    def weighted(self, weights: Array) -> Array:
        return np.concatenate((weights, (self.own_weight,)))

    def centred(self, masses: Array) -> tuple[Array, Array]:
        """The points' Gram matrix about their mean under `masses`, and their distances from that mean."""
        mean = masses / masses.sum()
        along = self.gram @ mean
        along -= along @ mean / 2
        gram = self.gram - along - along[:, None]
        return gram, np.sqrt(np.abs(gram.diagonal()))


class RemoveThenClipPlus(Rule):
    books: Books

    @property
    def memory(self) -> dict[str, Any]:
        return asdict(self.books)

    @memory.setter
    def memory(self, values: dict[str, Any]) -> None:
        self.books = Books.of(values)

    def weigh(self, around: Geometry) -> Weighing:
        # δ, but at most half the weight present: with many absent, more would leave only the nearest neighbour.
        budget = min(self.delta_max, math.fsum(around.weights.tolist()) / 2)
        shrink = self._bound(around, budget)
        if not self.delta_max:
            return Weighing(around.weights * shrink, shrink)
        work = Work(self.books, around, self.delta_max, self.occasion.step_scale)
        trust = work.trust(budget)  # Step 2
        discounts = shrink * pull.discounts(self.books, around, budget)
        if not self.occasion.drifted and self._at_ease(around, trust):
            shares, kept = around.weights * discounts, trust
        else:
            cloud = Cloud(around, shrink)
            trust *= self._doubt_colluders(around, cloud, trust, shrink, budget)
            centre, distances, radius = self._remove(around, cloud, trust, budget)
            shares, kept = self._clip(around, trust, centre, distances, radius)
            shares = shares * discounts
            if self.occasion.drifted:
                shares = _reach(around, shares, centre * shrink, budget)
        work.enter(around.by_rows(shares), shrink, trust)
        return Weighing(shares, kept * shrink)

    def _bound(self, around: Geometry, budget: float) -> Array:
        """Step 1. The factors that cut each offset to a length that no liar can choose."""
        books = self.books
        if around.step is None:  # With no step to go by, the liars must be within the budget.
            return nearness(around, budget)
        step = around.step / self.occasion.step_scale
        books.longest = max(step, books.longest)
        books.step = max(step, RECENT * books.step, LEAST_STRIDE * books.longest)
        return clip(around.distances, books.step * max(LEAST_STEPS_AWAY, STEPS_PER_EDGE / max(around.weights.tolist())))

    def _doubt_colluders(self, around: Geometry, cloud: Cloud, trust: Array, shrink: Array, budget: float) -> Array:
        """Step 3. Neighbours that point the same way from the centre share one neighbour's trust."""
        if len(trust) < LEAST_FOR_COLLUSION:
            return np.ones(len(trust))
        masses = cloud.weighted(around.weights * trust)
        gram, lengths = cloud.centred(cloud.weighted(masses[:-1] * shrink))
        alike = np.minimum(1.0, np.maximum(0.0, gram) / (lengths * lengths[:, None] + TINY))
        echoes = np.maximum(1.0, alike**3 @ masses / cloud.own_weight)
        # The median of the honest, if all colluders but one stand above it.
        total = float(masses.sum())
        colluders = max(0.0, min(budget, total / 2) - cloud.own_weight) / total
        return clip(echoes[:-1], weighted_median(echoes, masses, of=1 - colluders))

    def _remove(self, around: Geometry, cloud: Cloud, trust: Array, budget: float) -> tuple[Array, Array, float]:
        """Step 4. Spend what doubt left of the budget on the votes of the farthest.

        Returns the centre as shares of the offsets, each neighbour's distance from it, and the radius.
        """
        weights = around.weights * ~around.virtual
        masses = cloud.weighted(weights * trust)
        budget = max(0.0, budget - float(weights @ (1 - trust)))
        farthest_first = (-cloud.centred(masses)[1][:-1]).argsort(kind="stable")
        ranked = masses[farthest_first]
        votes = masses.copy()
        votes[farthest_first] = np.minimum(ranked, np.maximum(0.0, ranked.cumsum() - budget))
        distances = cloud.centred(votes)[1]
        radius = max((1 + _widening(around)) * weighted_median(distances, masses), self._room(around))
        return votes[:-1] / votes.sum(), distances[:-1], radius

    def _clip(self, around: Geometry, trust: Array, centre: Array, distances: Array, radius: float) -> Weighing:
        """Step 5. Clip around the centre, and give the centre all the weight that was cut."""
        kept = trust * clip(distances, radius * (1.0 + around.virtual))
        if self.occasion.settling:  # An outlier has nothing left to teach, and even clipped it keeps sites apart.
            kept *= distances <= radius
        shares = around.weights * kept
        return Weighing(shares + (around.weights.sum() - shares.sum()) * centre, kept)

    def _at_ease(self, around: Geometry, trust: Array) -> bool:
        """Whether steps 3 to 5 would change nothing: a few trusted sites, all within the least radius of each other."""
        room = self._room(around)
        return (
            len(trust) < LEAST_FOR_COLLUSION
            and min(trust.tolist()) == 1
            and max(around.distances.tolist()) <= room
            and squared_distances(around.gram).max() <= room**2
        )

    def _room(self, around: Geometry) -> float:
        """The least radius. Two sites with like data coincide, and must not shut out a third."""
        return _widening(around) * self.books.step * (SETTLED_ROOM if self.occasion.settling else 1.0)


def _reach(around: Geometry, shares: Array, centre: Array, budget: float) -> Array:
    """`shares` without those behind the node, as seen from `centre`, or else with enough added to come level with it.

    Local steps undo whatever pull is left over, so a liar or an absentee that weakens the mixing slows training down.
    """
    along = around.gram @ centre
    if (behind := (along < 0) & ~remaining(-along, around.weights, budget)).any():
        ahead: Array = shares * ~behind / (1 - shares @ behind)
        return ahead
    return shares + centre * min(1.0, max(0.0, 1 - float(along @ shares) / (float(along @ centre) + TINY)))


def _widening(around: Geometry) -> float:
    return WIDENING / max(1, around.virtual.tolist().count(False))
