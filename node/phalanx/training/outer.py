"""Momentum across rounds.

    y = rule(r, the neighbours' replicas)      r is the site's own replica
    z = r + κ (y − r)
    g = z − last z − last p                    what this round's local steps added
    p = β (z − last z + g + last g)
    x = y + (h − r) + p

This is the heavy ball, with a step of 1 + 2β. Without its two terms in g it is Nesterov's method, which goes a third
as far. That one is stable for any β below 1 on any graph, because κ makes every eigenvalue of the mixing matrix
non-negative. The heavy ball is stable only on a complete graph.
Momentum on the unsent remainder h − r would diverge, so it is taken of replicas alone.
"""

import math
from typing import Any

import torch
from torch import Tensor

MOST_MOVES, STEPS_PER_MOVE = 9, 4
"""Momentum adds up to β / (1 − β) rounds' moves. A few local steps have momentum enough of their own, and get fewer."""
LANDING = 0.4
"""Over this last share of the run the moves fall to none, so that their noise dies down."""
CONFIDENCE = 2.0
"""β is at most this times the cosine between a move and the push before it. Rounds that overshoot get none."""
FIRST = 0.5
"""The limit on β while there is only one move to go by."""
HEAVY_STEPS = 20
"""In shorter rounds the optimiser's own momentum spills into the next, and the heavy ball would swing."""
REACH, LEAP = 0.1, 0.2
"""A push is at most the first share of the model's length, and with the round's own steps at most the second.

Longer leaps can switch a network's units off for good.
"""
STATE = ("last", "gained", "heading")


def most_momentum(steps: float, rounds_left: int, rounds: int) -> float:
    """The default limit on β before a round of `steps` local steps."""
    moves = min((steps - 1) / STEPS_PER_MOVE, MOST_MOVES) * min(1.0, rounds_left / (LANDING * rounds))
    return moves / (1 + moves)


class OuterMomentum:
    def __init__(self, adapts: bool) -> None:
        self._adapts = adapts
        self._vectors: dict[str, Tensor] = {}
        """The last round's z, g and p / β, under the names in STATE."""
        self._round, self._beta = -1, 0.0

    @property
    def carried(self) -> Tensor | None:
        """What it added to the model in the last round."""
        return self._vectors["heading"] * self._beta if "heading" in self._vectors and self._beta else None

    def push(self, x: Tensor, z: Tensor, round: int, beta: float, heavy: bool) -> None:
        """Add p to `x`, and keep `z`. Across a gap in the rounds, the change in z is no velocity."""
        last, gained, heading = map((self._vectors if round == self._round + 1 else {}).get, STATE)
        self._vectors, self._round = {"last": z}, round
        if last is None:
            return
        move = torch.sub(z, last, out=last)
        if self._adapts:
            beta = min(beta, FIRST if heading is None else max(0.0, CONFIDENCE * _cosine(move, heading)))
        gain, size = move.clone() if heading is None else move.sub(heading, alpha=self._beta), float(z.norm())
        reach = max(0.0, min(REACH * size, LEAP * size - float(gain.norm())))
        if heavy and self._adapts:
            self._vectors["gained"] = gain
            move.add_(gain).add_(0.0 if gained is None else gained)
        if not math.isfinite(length := float(move.norm())):  # A rule with no defence has let a huge model in.
            self.forget()
            return
        self._vectors["heading"] = move
        self._beta = min(beta, reach / length) if self._adapts and length else beta
        x.add_(move, alpha=self._beta)

    def forget(self) -> None:
        self._vectors = {}

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return {f"outer/{name}": each for name, each in self._vectors.items()}, {"outer": [self._round, self._beta]}

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any], device: torch.device) -> None:
        self._vectors = {
            name: tensors[f"outer/{name}"].to(device, copy=True) for name in STATE if f"outer/{name}" in tensors
        }
        self._round, self._beta = values.get("outer", (-1, 0.0))


def _cosine(one: Tensor, other: Tensor) -> float:
    return float((one @ other / (one.norm() * other.norm())).nan_to_num(0.0, 0.0, 0.0))
