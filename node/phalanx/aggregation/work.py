"""Step 2 of `rtc+`: doubting a neighbour by the work that it has done on the model.

A neighbour's work is Σ ⟨its step, the model's move⟩ over the rounds. An honest step is a gradient, so that sum
is the fall in the neighbour's loss, times the learning rate: positive, limited, and much like everyone else's.
A liar that holds training back does negative work, and one that overpowers it does more than any loss could
account for. Either way it stands out, however ordinary each single message looks.
"""

import math
from typing import Any

import numpy as np

from phalanx.aggregation import doubt
from phalanx.aggregation.rule import TINY, Geometry, weighted_median
from phalanx.aggregation.vectors import Array
from phalanx.run.limits import MAX_AGE
from phalanx.run.topology import SLACK

TOLERANCE = 1.5
"""How far from the median a neighbour's work may be, in spreads."""
OUTSIDE_TOLERANCE, FEW = 3.0, 4
"""More, below the median, for a neighbour whose model lags because it mixes with other nodes than this one does.
With more than a few neighbours, models lag less and the allowance shrinks."""
LEAD, CROWD = 2.5, 1 / 3
"""How far a neighbour's work may exceed the node's own, where several liars may hold this share of the weight.
Elsewhere the median is safe, and an honest site with a far larger loss would fail this test."""
SURPLUS_DECAY, DEFICIT_DECAY = 0.99, 0.999
"""A surplus fades sooner: an honest site with a large loss to shed runs one up, but only once."""
PATH_DECAY, PATH_SHARE = 0.97, 0.1
HEALING = 0.04
"""Edges per round by which neighbours that have come back count as settled."""
NODE = ""


class WorkBooks:
    """One round's view of the accounts, which live in the rule's `memory`. The node has the last account."""

    def __init__(self, memory: dict[str, Any], around: Geometry, delta_max: float, step_scale: float) -> None:
        self._memory, self._around, self._delta_max = memory, around, delta_max
        self._step_scale = step_scale
        # An agent does not answer for the peer that it replaces, nor that peer for it.
        self._names = [
            name + "*" * virtual for name, virtual in zip(around.names, around.virtual.tolist(), strict=True)
        ]
        self._names.append(NODE)
        self._accounts: dict[str, tuple[float, float]] = memory.setdefault("work", {})
        self._excess, self._last_trust = np.array([self._accounts.get(name, (0.0, 1.0)) for name in self._names]).T
        self._weights = np.array([*(weights := around.weights.tolist()), max(weights)])

    def trust(self, budget: float) -> Array:
        """(k,): the lesser of the trust that each neighbour's work earns beside the node's, and beside the median."""
        around, memory = self._around, self._memory
        scale = max(
            memory.get("progress", TINY) / self._step_scale,  # How far the node's own loss has fallen, at best.
            PATH_SHARE * memory.get("path", 0.0),  # What chance gives, for the distance lately covered.
        )
        if max(accounts := self._excess.tolist()) - min(accounts) <= TOLERANCE * scale:
            return np.ones(len(around.names))
        beside_own = self._trust_beside_own_work(LEAD * scale, budget)
        masses = self._weights * self._last_trust
        masses[:-1] *= beside_own  # Liars that outnumber the honest must not become the median.
        excess = self._excess - weighted_median(self._excess, masses)
        spread = max(scale, 2 * weighted_median(np.abs(excess), masses))  # Most of the weight is always within it.
        lagging = OUTSIDE_TOLERANCE * min(1, FEW / len(around.names)) * around.outside * (excess[:-1] < 0)
        return np.minimum(beside_own, doubt.beyond(np.abs(excess[:-1]), spread * (TOLERANCE + lagging))) + TINY

    def _trust_beside_own_work(self, tolerance: float, budget: float) -> Array | float:
        weights = self._around.weights
        if budget * (1 + SLACK) < max(2 * self._weights[-1], CROWD * weights.sum()):
            return 1.0
        return doubt.worst_beyond(self._excess[:-1] - self._excess[-1], tolerance, weights, budget)

    def enter(self, shares: Array, shrink: Array, trust: Array) -> None:
        """Book the round in which the model moves to h + Σ share_j u_j. Each u_j counts at its bounded length."""
        around, memory = self._around, self._memory
        if not around.step or self._healing():
            return
        own = float(around.step**2 - around.pull @ shares)  # ⟨h − x, Δx⟩
        along = around.gram @ shares - around.pull  # ⟨u_j, Δx⟩: what neighbour j does beyond that
        ahead = 0.0  # ⟨p, Δx⟩, where p is the part of Δx that outer momentum made
        if (carried := around.carried) is not None:
            along, own = along + carried[:-2], own - float(carried[-2])
            ahead = float(shares @ carried[:-2] - carried[-2] + carried[-1])
        usual = float(shares @ along) + own  # The work of the mean step
        moved = abs(usual + ahead)  # ‖Δx‖²
        work = shrink * along
        if any(around.lags):
            # A stale model trails by up to twice its lag in moves. A liar gains a slowdown, not a halt.
            work = np.minimum(work + 2 * np.minimum(around.lags, MAX_AGE) * moved, np.maximum(work, 0.0))
        work, trust = np.concatenate((work, (0.0,))), np.concatenate((trust, (1.0,)))
        if min(scales := (*around.step_scales, self._step_scale)) < 1:
            work += usual * (1 - np.array(scales))  # A small site is asked for no more than its short steps can do.
        masses = self._weights * trust
        # A deficit is forgiven only as far as its owner has come back within the bound.
        forgiven = (1 - DEFICIT_DECAY) * np.concatenate((shrink, (1.0,)))
        excess = np.where(self._excess > 0, SURPLUS_DECAY, 1 - forgiven) * self._excess
        excess += work - work @ masses / masses.sum()
        self._accounts.update(zip(self._names, zip(excess.tolist(), trust.tolist(), strict=True), strict=True))
        memory["own"] = memory.get("own", 0.0) + own
        memory["progress"] = max(memory.get("progress", TINY), memory["own"])
        typical = weighted_median(around.distances * shrink, masses[:-1])
        memory["path"] = PATH_DECAY * memory.get("path", 0.0) + typical * math.sqrt(moved)

    def _healing(self) -> bool:
        """Whether more neighbours than can be liars have lately come back. After a partition, no work is in scale."""
        around = self._around
        present = float(around.weights @ ~around.virtual)
        settled = self._memory["settled"] = min(
            present, self._memory.get("settled", present) + HEALING * self._weights[-1]
        )
        return bool(present - settled > self._delta_max)
