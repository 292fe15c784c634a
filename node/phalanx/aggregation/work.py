"""Step 2 of `rtc+`: doubting a neighbour by the work that it has done on the model.

A neighbour's work is Σ ⟨its step, the model's move⟩ over the rounds. An honest step is a gradient, so that sum
is the fall in the neighbour's loss, times the learning rate: positive, limited, and much like everyone else's.
A liar that holds training back runs up a deficit, and one that overpowers it a surplus that no loss could account
for. Either way it stands out, however ordinary each single message looks.
"""

import math

import numpy as np

from phalanx.aggregation import doubt
from phalanx.aggregation.books import RECENT, Account, Books
from phalanx.aggregation.rule import TINY, Geometry, weighted_median
from phalanx.aggregation.vectors import Array
from phalanx.run.limits import MAX_AGE
from phalanx.run.topology import SLACK

TOLERANCE = 1.5
"""How far from the median a neighbour's work may be, in spreads."""
OUTSIDE, FEW = 2.0, 4
"""Further spreads for the deficit of a neighbour whose model lags, because it mixes with other nodes than this one.
With more than a few neighbours, models lag less and the allowance shrinks."""
CHANCE = 0.1
"""The least spread, as a share of the path: what chance gives for the distance lately covered."""
LATE = 0.3
"""The spread for a recent surplus falls to this share of the node's recent progress, as training slows down.
Early on, honest sites differ too much for so strict a test."""
SURPLUS_DECAY, DEFICIT_DECAY = 0.99, 0.999
"""A surplus fades sooner: an honest site with a large loss to shed runs one up, but only once."""
FAR = 2.0
"""In median distances. Were nearer sites allowed a larger surplus too, a liar among four could use it."""
CROWD = 1 / 3
"""Where several liars may hold this share of the weight, they could be the median."""
NODE, NEW = "", Account()


class Work:
    """One round's view of the accounts. The node has the last."""

    def __init__(self, books: Books, around: Geometry, delta_max: float, step_scale: float) -> None:
        self._books, self._around, self._delta_max, self._step_scale = books, around, delta_max, step_scale
        # An agent does not answer for the peer that it replaces, nor that peer for it.
        pairs = zip(around.names, around.virtual.tolist(), strict=True)
        self._names = [*(name + "*" * virtual for name, virtual in pairs), NODE]
        self._accounts = [books.work.get(name, NEW) for name in self._names]
        self._weights = np.array([*(weights := around.weights.tolist()), max(weights)])

    def trust(self, budget: float) -> Array:
        """(k,): the least that each neighbour earns by its deficit, its surplus and its recent surplus."""
        books, (totals, trusts, recents, distances, _) = self._books, zip(*self._accounts, strict=True)
        ever = max(books.progress / self._step_scale, CHANCE * books.path)
        strictness = min(1.0, LATE + books.recent_progress / books.progress)
        lately = strictness * max(books.recent_progress / self._step_scale, CHANCE * books.path)
        if max(totals) - min(totals) <= TOLERANCE * ever and max(recents) - min(recents) <= TOLERANCE * lately:
            return np.ones(len(self._around.names))
        total, recent, masses = np.array(totals), np.array(recents), self._weights * trusts
        beside_own = self._trust_beside_own(total, ever, budget)
        masses[:-1] *= beside_own  # Liars that outnumber the honest must not become the median.
        total, spread = _about_median(total, masses)
        recent, recent_spread = _about_median(recent, masses)
        spread, usual = max(ever, spread), np.array(distances)
        # A site that has always been far has a larger loss to shed, and takes longer over it.
        surplus = total / (spread * np.maximum(1.0, usual / FAR))
        late = recent / (max(lately, recent_spread) * np.maximum(1.0, usual) ** 2)
        deficit = -total[:-1] / (spread * (1 + OUTSIDE * min(1, FEW / len(self._around.names)) * self._around.outside))
        suspicion = np.maximum(deficit, np.maximum(surplus, late)[:-1])
        return np.minimum(beside_own, doubt.beyond(suspicion, TOLERANCE)) + TINY

    def _trust_beside_own(self, total: Array, spread: float, budget: float) -> Array | float:
        weights = self._around.weights
        if budget * (1 + SLACK) < max(2 * self._weights[-1], CROWD * weights.sum()):
            return 1.0  # The median is safe, and an honest site with a far larger loss would fail this test.
        return doubt.worst_beyond(total[:-1] - total[-1], TOLERANCE**2 * spread, weights, budget)

    def enter(self, shares: Array, shrink: Array, trust: Array) -> None:
        """Book the round in which the model moves to h + Σ share_j u_j. Each u_j counts at its bounded length."""
        around, books = self._around, self._books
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
            # A stale model trails by its lag in moves. That explains no offset beyond the bound.
            work = np.minimum(work + np.minimum(around.lags, MAX_AGE) * moved * (shrink == 1), np.maximum(work, 0.0))
        work, trust = np.concatenate((work, (0.0,))), np.concatenate((trust, (1.0,)))
        if min(scales := (*around.step_scales, self._step_scale)) < 1:
            work += usual * (1 - np.array(scales))  # A small site is asked for no more than its short steps can do.
        masses, lengths = self._weights * trust, around.distances * shrink
        typical, mean = weighted_median(lengths, masses[:-1]) + TINY, float(work @ masses / masses.sum())
        figures = work.tolist(), trust.tolist(), [*shrink.tolist(), 1.0], [*lengths.tolist(), typical]
        for name, account, done, trusted, within, length in zip(self._names, self._accounts, *figures, strict=True):
            books.work[name] = _credited(account, done - mean, trusted, within, length / typical)
        for name in books.work.keys() - self._names:
            # The model forgets an absent site's data, so how near it used to be says ever less.
            books.work[name] = books.work[name]._replace(rounds=RECENT * books.work[name].rounds)
        books.own += own
        books.progress = max(books.progress, books.own)
        books.recent_progress = RECENT * books.recent_progress + max(TINY, own)
        books.path = RECENT * books.path + typical * math.sqrt(moved)

    def _healing(self) -> bool:
        """Whether more neighbours than can be liars have lately come back. After a partition, no work is in scale."""
        books, present = self._books, float(self._around.weights @ ~self._around.virtual)
        books.settled = min(present, books.settled + (1 - RECENT) * float(self._weights[-1]))
        return present - books.settled > self._delta_max


def _about_median(values: Array, masses: Array) -> tuple[Array, float]:
    """The values less their median, and a spread within which most of the weight always lies."""
    centred = values - weighted_median(values, masses)
    return centred, 2 * weighted_median(np.abs(centred), masses)


def _credited(account: Account, work: float, trust: float, within: float, distance: float) -> Account:
    """A deficit is forgiven only as far as its owner has come back `within` the bound."""
    total, _, recent, usual, rounds = account
    left = SURPLUS_DECAY if total > 0 else 1 - (1 - DEFICIT_DECAY) * within
    usual += (distance - usual) / (rounds + 1)
    return Account(left * total + work, trust, RECENT * recent + work, usual, rounds + 1)
