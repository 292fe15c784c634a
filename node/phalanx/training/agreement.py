"""The tensor work of ending with one model: arriving at the same bits, and judging a model that another offers."""

from collections.abc import Mapping

import torch
from torch import Tensor

from phalanx.learning.learner import Learner

LEAST_ROOM, MOST_ROOM = 0.02, 0.3
"""Shares of the distance that a site's model has come from the initial one."""
BUFFER_ROOM = 0.3
ROUNDING = 1e-5
"""A share of a tensor's length. Processors differ in the last bits of what they draw and compute."""


def common(replicas: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    """Their weighted mean, with the same bits on any processor.

    It takes single roundings in a fixed order, with no product that could be fused or reordered.
    """
    first, *others = sorted(replicas)
    total, mean = sum(weights[name] for name in (first, *others)), replicas[first].clone()
    for name in others:
        mean.add_(torch.sub(replicas[name], replicas[first]).mul_(weights[name] / total))
    return mean


class Vicinity:
    """The models that are close to the learner's as it is now.

    `spread` is how far honest sites may be from it, to judge by its neighbours, as a share of its length.
    """

    def __init__(self, learner: Learner, initial: Tensor, spread: float, least: float = LEAST_ROOM) -> None:
        self.own, self._flat = learner.model.clone(), learner.flat
        self._initial, size = initial.to(self.own.device), learner.flat.size
        travelled, length = float(self.own[:size].dist(self._initial[:size])), float(self.own[:size].norm())
        self._radius = min(MOST_ROOM * travelled, max(least * travelled, spread * length)) + ROUNDING * length

    def holds(self, vector: Tensor) -> bool:
        own, flat = self.own, self._flat
        if not float(own[: flat.size].dist(vector[: flat.size])) <= self._radius:
            return False
        ours, theirs = flat.split(own), flat.split(vector)
        if not all(same_but_for_rounding(ours[index], theirs[index]) for index in flat.dormant):
            return False
        return all(_buffer_is_close(own[span], vector[span], self._initial[span]) for span in flat.buffers.values())


def same_but_for_rounding(own: Tensor, other: Tensor) -> bool:
    if (own.shape, own.dtype) != (other.shape, other.dtype) or not own.is_floating_point():
        return own.dtype == other.dtype and own.equal(other)
    room = max(ROUNDING, torch.finfo(own.dtype).eps) * float(own.float().norm())
    return bool(own.float().dist(other.float()) <= room)


def _buffer_is_close(own: Tensor, other: Tensor, initial: Tensor) -> bool:
    """A constant must stay as it is, and a variance must stay positive."""
    positive = bool((initial > 0).all() and (own > 0).all())
    room = BUFFER_ROOM * float(own.dist(initial)) + ROUNDING * float(own.norm())
    return float(own.dist(other)) <= room and (not positive or bool((other >= 0).all()))
