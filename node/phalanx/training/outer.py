"""Nesterov momentum across rounds.

    y = rule(r, the neighbours' replicas)      r is the site's own replica
    z = r + κ (y − r)
    x = y + (h − r) + β (z − last z)

κ makes every eigenvalue of the mixing matrix non-negative, and then any β below 1 is stable on any graph.
Momentum on the unsent remainder h − r would diverge, so it is taken of replicas alone.
"""

import math
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
LANDING = 1.5
"""Momentum adds up to β / (1 − β) rounds' moves. That is at most this many for each round that is left."""
STEPS_PER_MOVE = 4
"""And at most one for so many local steps, since a few steps have momentum enough of their own."""
CONFIDENCE = 2.0
"""β is at most this times the cosine between the last two moves. Rounds that overshoot therefore get none."""
FIRST = 0.5
"""The limit on β while there is only one move to go by."""


def most_momentum(steps: float, rounds_left: int) -> float:
    """The default limit on β before a round of `steps` local steps."""
    moves = min((steps - 1) / STEPS_PER_MOVE, LANDING * rounds_left)
    return min(MOMENTUM, moves / (1 + moves))


class OuterMomentum:
    def __init__(self, adapts: bool) -> None:
        self._adapts = adapts
        self._last: Tensor | None = None
        self._move: Tensor | None = None
        self._round, self._beta = -1, 0.0

    @property
    def carried(self) -> Tensor | None:
        """What it added to the model in the last round."""
        return self._move * self._beta if self._move is not None and self._beta else None

    def push(self, x: Tensor, z: Tensor, round: int, beta: float) -> None:
        """Add β (z − last z) to `x`, and keep `z`. Across a gap in the rounds, that difference is no velocity."""
        if round != self._round + 1:
            self.forget()
        if self._last is not None:
            move = torch.sub(z, self._last, out=self._last)
            if not math.isfinite(move.norm()):  # A rule with no defence has let a huge model in.
                self.forget()
                return
            if self._adapts:
                limit = FIRST if self._move is None else CONFIDENCE * _cosine(move, self._move)
                beta = min(beta, max(0.0, limit))
            self._move, self._beta = move, beta
            x.add_(move, alpha=beta)
        self._last, self._round = z, round

    def forget(self) -> None:
        self._last = self._move = None

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        kept = {"outer/last": self._last, "outer/move": self._move}
        return {name: each for name, each in kept.items() if each is not None}, {"outer": [self._round, self._beta]}

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any], device: torch.device) -> None:
        self._last, self._move = (
            tensors[name].to(device, copy=True) if name in tensors else None for name in ("outer/last", "outer/move")
        )
        self._round, self._beta = values.get("outer", (-1, 0.0))


def _cosine(one: Tensor, other: Tensor) -> float:
    return float((one @ other / (one.norm() * other.norm())).nan_to_num(0.0, 0.0, 0.0))
