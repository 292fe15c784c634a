"""What every rule has in common."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from phalanx.aggregation.vectors import Array, Offsets
from phalanx.run.topology import most_liars

TINY = 1e-30
"""Stands in for a zero denominator: equal models are at distance 0."""


Verdicts = dict[str, float | None]
"""For each neighbour its `Weighing.kept`, or None if it was not finite."""


class Neighbour(NamedTuple):
    name: str
    half: Tensor
    weight: float
    virtual: bool = False
    outside: float = 0.0
    """How much its neighbourhood differs from this node's, from 0 to 1."""
    lag: int = 0
    """How many rounds old `half` is."""
    heft: float = 1.0
    """The factor, for its rows, on whatever share a rule grants it."""
    step_scale: float = 1.0
    """How long its steps are beside those of a large site."""


class Geometry(NamedTuple):
    """All that a rule sees of k finite neighbours, in terms of their offsets u_j = h_j − h from the node."""

    names: list[str]
    weights: Array
    """(k,)"""
    virtual: NDArray[np.bool_]
    """(k,): which are virtual agents."""
    outside: Array
    """(k,): as in Neighbour."""
    lags: tuple[int, ...]
    gram: Array
    """(k, k): ⟨u_j, u_k⟩."""
    distances: Array
    """(k,): ‖u_j‖."""
    step: float | None
    """‖x − h‖, the length of the node's own step, if known."""
    pull: Array
    """(k,): ⟨u_j, x − h⟩, positive for a neighbour that pulls against that step."""
    carried: Array | None = None
    """(k + 2,): if outer momentum has also moved the model, by p: ⟨u_j, p⟩, then ⟨x − h, p⟩, then ⟨p, p⟩."""
    hefts: Array | None = None
    """(k,): as in Neighbour, or None if all are 1."""
    step_scales: tuple[float, ...] = ()

    @classmethod
    def of(cls, neighbours: Sequence[Neighbour], gram: Array) -> "Geometry":
        """`gram` is of the neighbours' offsets and then, as far as they are known, of x − h and of p."""
        names, _, weights, virtual, outside, lags, hefts, step_scales = zip(*neighbours, strict=True)
        count, lengths = len(names), np.sqrt(gram.diagonal())
        step, pull = (float(lengths[count]), gram[count, :count]) if len(gram) > count else (None, np.zeros(count))
        return cls(
            list(names),
            np.array(weights),
            np.array(virtual),
            np.array(outside),
            lags,
            gram[:count, :count],
            lengths[:count],
            step,
            pull,
            gram[-1] if len(gram) > count + 1 else None,
            np.array(hefts) if set(hefts) != {1.0} else None,
            step_scales,
        )

    def by_rows(self, shares: Array) -> Array:
        """The shares that were granted as if among equals, as the sites' rows make them."""
        if self.hefts is None:
            return shares
        weighted: Array = shares * self.hefts
        return weighted / max(1.0, weighted.sum() / max(1.0, shares.sum()))

    def with_node(self) -> tuple[Array, Array]:
        """The Gram matrix and the weights of k + 1 points: the neighbours, then the node itself at zero."""
        return np.pad(self.gram, (0, 1)), np.append(self.weights, max(TINY, 1 - self.weights.sum()))


class Weighing(NamedTuple):
    """A rule's answer, as two arrays of shape (k,)."""

    shares: Array
    """Among equal sites, the new model is h + Σ share_j · u_j."""
    kept: Array
    """How much of each neighbour's say survived: 1 is untouched, 0 is removed, and between is clipped."""


class Models(NamedTuple):
    """The tensors behind a Geometry, for the few rules that need more than inner products."""

    own: Tensor
    halves: list[Tensor]
    offsets: Offsets
    loss: Callable[[Tensor], float] | None
    """A model's loss on the node's current batch, if it has one."""


class Occasion(NamedTuple):
    """What kind of round it is. A rule may ignore it."""

    carried: Tensor | None = None
    """What outer momentum added to the model just before the node's step."""
    drifted: bool = False
    """Whether all sites hear each other, and have each taken several steps since they last did."""
    settling: bool = False
    """Whether all sites hear each other, and have already mixed with no step, so that honest ones nearly agree."""
    step_scale: float = 1.0
    """As in Neighbour, for the node itself."""


class Rule:
    """One node's rule. Override `weigh`, or `apply` if the result is not a weighted sum of the models."""

    angles = True
    """A rule that reads neither `Geometry.gram` nor `Geometry.pull` is quicker with this off."""

    def __init__(self, delta_max: float) -> None:
        self.delta_max = delta_max
        self.memory: dict[str, Any] = {}
        """The few numbers that must survive a restart, as JSON values."""
        self.occasion = Occasion()

    def weigh(self, around: Geometry) -> Weighing:
        """Decide on each neighbour's share. There is at least one neighbour."""
        raise NotImplementedError

    def apply(self, around: Geometry, models: Models, out: Tensor) -> Array:
        """Write the new model to `out`, and return `Weighing.kept`."""
        shares, kept = self.weigh(around)
        models.offsets.combine(around.by_rows(shares), out)
        return kept

    def liars(self, around: Geometry) -> int:
        """The most neighbours that fit in the budget, for rules that count instead of weighing."""
        return most_liars(around.weights.tolist(), self.delta_max)

    def mix(
        self,
        own: Tensor,
        neighbours: Sequence[Neighbour],
        before: Tensor | None,
        out: Tensor,
        loss: Callable[[Tensor], float] | None = None,
    ) -> Verdicts:
        """Write the new model to `out`, which may be `before`."""
        if not neighbours:
            out.copy_(own)
            return {}
        halves = [neighbour.half for neighbour in neighbours]
        carried = self.occasion.carried
        moves = [] if before is None else [before] if carried is None else [before, own + carried]
        offsets = Offsets(own, halves + moves)
        gram = offsets.gram(self.angles)
        if not all(finite := np.isfinite(gram.diagonal()).tolist()):
            sound = list(compress(neighbours, finite)) if all(finite[len(halves) :]) else []
            return dict.fromkeys(each.name for each in neighbours) | self.mix(own, sound, before, out, loss)
        around = Geometry.of(neighbours, gram)
        return dict(
            zip(around.names, self.apply(around, Models(own, halves, offsets, loss), out).tolist(), strict=True)
        )


def clip(distances: Array, radius: float | Array) -> Array:
    """The factors, at most 1, that bring vectors of these lengths inside `radius`."""
    return np.minimum(1.0, (radius + TINY) / (distances + TINY))


def distances_from(gram: Array, mix: Array) -> Array:
    """Each point's distance from the combination of points that `mix` gives."""
    along = gram @ mix
    squares: Array = np.abs(gram.diagonal() - 2 * along + along @ mix)
    return np.sqrt(squares)


def squared_distances(gram: Array) -> Array:
    """Between every two points."""
    squares: Array = np.abs(gram.diagonal() + gram.diagonal()[:, None] - 2 * gram)
    return squares


def weighted_median(values: Array, weights: Array, of: float = 1.0) -> float:
    """The median of the lowest share `of` of the weight. A tie between two values goes to the upper one."""
    order = values.argsort()
    below = weights[order].cumsum()
    return float(values[order[below.searchsorted(below[-1] * (of / 2 + 1e-9))]])
