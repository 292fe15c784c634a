"""What a site does with the rule's result: it keeps what it has not yet sent, and adds momentum across rounds.

    y = rule(r, the neighbours' replicas)      r is the site's own replica
    z = r + κ (y − r)
    x = y + (h − r) + β (z − last z)

κ makes every eigenvalue of the mixing matrix non-negative, and then any β below 1 is stable on any graph.
Momentum on the remainder h − r would diverge, so it is taken of replicas alone.
"""

from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.8
LANDING = 0.5
"""Momentum looks no farther ahead than this share of the rounds that are left, so that its noise dies down."""


def default_momentum(steps: float, rounds_left: int) -> float:
    """β before a round of `steps` local steps. A few steps have momentum enough of their own."""
    ahead = min(MOMENTUM / (1 - MOMENTUM), (steps - 1) / 4, LANDING * rounds_left)
    return max(0.0, ahead / (1 + ahead))


class OuterMomentum:
    def __init__(self) -> None:
        self.carried: Tensor | None = None
        """What it added to the model in the last round."""
        self._last: Tensor | None = None
        self._round = -1

    def push(self, x: Tensor, z: Tensor, round: int, beta: float) -> None:
        """Add β (z − last z) to `x`, and keep `z`. Across a gap in the rounds, that difference is no velocity."""
        last = self._last if round == self._round + 1 else None
        self.carried = None if last is None else torch.sub(z, last, out=last).mul_(beta)
        if self.carried is not None:
            x.add_(self.carried)
        self._last, self._round = z, round

    def forget(self) -> None:
        self._last = self.carried = None

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        kept = {"outer/last": self._last, "outer/carried": self.carried}
        return {name: each for name, each in kept.items() if each is not None}, {"outer round": self._round}

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any], device: torch.device) -> None:
        self._last, self.carried = (
            tensors[name].to(device, copy=True) if name in tensors else None for name in ("outer/last", "outer/carried")
        )
        self._round = values.get("outer round", -1)
