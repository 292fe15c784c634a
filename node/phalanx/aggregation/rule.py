"""What every rule has in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from phalanx.aggregation import vectors
from phalanx.aggregation.vectors import Array

TINY = 1e-30
"""Stands in for a zero denominator: equal models are at distance 0."""
SLACK = 1e-6
"""Budgets are this much larger, so that three float32 weights of 0.1 fit a budget of 0.3."""


class Neighbour(NamedTuple):
    name: str
    half: Tensor
    weight: float
    virtual: bool = False


@dataclass(frozen=True)
class Geometry:
    """All that a rule sees of k finite neighbours, in terms of their offsets u_j = h_j − h from the node."""

    names: list[str]
    weights: Array
    """(k,)"""
    virtual: NDArray[np.bool_]
    """(k,): which are virtual agents."""
    gram: Array
    """(k, k): ⟨u_j, u_k⟩."""
    distances: Array
    """(k,): ‖u_j‖."""
    step: float | None
    """‖x − h‖, the length of the node's own step, if known."""
    pull: Array
    """(k,): ⟨u_j, x − h⟩, positive for a neighbour that pulls against that step."""


class Weighing(NamedTuple):
    """A rule's answer, as two arrays of shape (k,)."""

    shares: Array
    """The new model is h + Σ share_j · u_j."""
    kept: Array
    """How much of each neighbour's say survived: 1 is untouched, 0 is removed, and between is clipped."""


class Rule(ABC):
    """One node's rule. An instance may remember a few numbers from round to round."""

    def __init__(self, delta_max: float) -> None:
        self.delta_max = delta_max
        self.memory: dict[str, Any] = {}
        """Whatever must survive a restart, as JSON values."""

    @abstractmethod
    def weigh(self, around: Geometry) -> Weighing:
        """Decide on each neighbour's share. There is at least one neighbour."""

    def mix(
        self, own: Tensor, neighbours: Sequence[Neighbour], before: Tensor | None, out: Tensor
    ) -> dict[str, float | None]:
        """Write the new model to `out`, which may be `before`.

        Returns the verdict on each neighbour: its `Weighing.kept`, or None if it was not finite.
        """
        verdicts: dict[str, float | None] = dict.fromkeys(neighbour.name for neighbour in neighbours)
        gram = vectors.gram(own, [*(neighbour.half for neighbour in neighbours), own if before is None else before])
        finite = np.isfinite(gram.diagonal())
        if not finite.all():
            neighbours = [neighbour for neighbour, sound in zip(neighbours, finite, strict=False) if sound]
            gram = gram[finite][:, finite]
        if not neighbours or not finite[-1]:
            out.copy_(own)
            return verdicts
        lengths = np.sqrt(gram.diagonal())
        around = Geometry(
            names=[neighbour.name for neighbour in neighbours],
            weights=np.array([neighbour.weight for neighbour in neighbours]),
            virtual=np.array([neighbour.virtual for neighbour in neighbours]),
            gram=gram[:-1, :-1],
            distances=lengths[:-1],
            step=None if before is None else float(lengths[-1]),
            pull=gram[-1, :-1],
        )
        shares, kept = self.weigh(around)
        vectors.combine(own, [neighbour.half for neighbour in neighbours], shares, out)
        verdicts.update(zip(around.names, kept.tolist(), strict=True))
        return verdicts


def clip(distances: Array, radius: float | Array) -> Array:
    """The factors, at most 1, that bring vectors of these lengths inside `radius`."""
    return np.minimum(1.0, (radius + TINY) / (distances + TINY))
