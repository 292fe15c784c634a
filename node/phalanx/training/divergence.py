"""Noticing that a site's own steps blow up, before its neighbours have to."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from phalanx.learning.learner import Learner
from phalanx.protocol.work import Event

LOSS_FACTOR, LENGTH_FACTOR = 1e3, 1e9
"""A step has blown up if the loss, or the model's length, is this many times what it was at the start."""
FIRST_LOSSES, FIRST_LEEWAY = 8, 30.0
"""The first loss may itself be a bad one, so it counts as at most FIRST_LEEWAY times the least of the first few."""
STRIKES, PROBATION, LONGEST_PAUSE = 3, 16, 64
"""After STRIKES bad steps with fewer than PROBATION good ones between them, the site pauses ever longer."""

OUTLIERS = "it suspects an outlier, a placeholder such as 9999, other units than at the other sites, or training.lr"
NOT_NUMBERS = "it suspects NaN or infinite values in its rows, or training.lr"


class Guard:
    """`reads_loss` is off where the loss is unknown, and under privacy, where nothing sent may depend on it."""

    def __init__(self, learner: Learner, reads_loss: bool, record: Callable[[Event], None]) -> None:
        self.astray = False
        """Whether the site's last step was dropped or left out, so that it is to follow its neighbours."""
        self._learner, self._reads_loss, self._record = learner, reads_loss, record
        self._first_length = self._sound_length = self._length = max(1.0, float(learner.x.norm()))
        self._losses: list[float] = []
        self._strikes = self._clean = self._pause = 0

    @property
    def diverged(self) -> bool:
        return self._strikes >= STRIKES

    def pauses(self) -> bool:
        """Call it once in each round that trains."""
        self._pause -= (pausing := self._pause > 0)
        return pausing

    def review(self, round: int, finite: bool) -> None:
        """Judge the step that was just taken, and undo it if it has blown up."""
        learner = self._learner
        symptom = self._symptom() if finite else "its loss or step is not finite"
        self.astray = symptom is not None
        if not symptom:
            self._clean += 1
            if self._clean >= PROBATION:
                if self.diverged:
                    self._record(Event(round, "recovered", None, f"its last {PROBATION} rounds were sound"))
                self._strikes = 0
            return
        learner.forget_momentum()
        learner.rest()
        self._strikes, self._clean = self._strikes + 1, 0
        self._pause = min(LONGEST_PAUSE, 2 ** min(16, self._strikes - STRIKES)) * self.diverged
        reason = f"{symptom}, so it returns to its neighbours' model; {OUTLIERS if finite else NOT_NUMBERS}"
        if self._strikes == STRIKES or (self._strikes == 1 and finite):
            self._record(Event(round, "diverged" if self.diverged else "blew-up", None, reason))

    def sound(self, halves: Mapping[str, Tensor]) -> list[str]:
        """The neighbours to follow: those that have not blown up too, or else all."""
        size, most = self._learner.flat.size, 10 * self._sound_length
        return [name for name, half in halves.items() if float(half[:size].norm()) <= most] or list(halves)

    def holds_sound_model(self) -> bool:
        learner = self._learner
        return float(learner.x.norm()) <= LENGTH_FACTOR * self._first_length and math.isfinite(learner.model.sum())

    def state(self) -> dict[str, Any]:
        return {"first_losses": self._losses}

    def restore(self, values: Mapping[str, Any]) -> None:
        self._losses = values.get("first_losses", [])

    def _symptom(self) -> str | None:
        learner = self._learner
        if self._reads_loss:
            loss = abs(learner.loss)
            self._losses += [loss] * (len(self._losses) < FIRST_LOSSES)
            first = min(self._losses[0], FIRST_LEEWAY * min(self._losses))
            if loss > LOSS_FACTOR * max(1.0, first):
                return f"its loss went from {first:.3g} to {loss:.3g}"
        length = float(learner.h.norm())
        if not length <= LENGTH_FACTOR * self._first_length:
            return f"its model's length went from {self._first_length:.3g} to {length:.3g}"
        # A loss vouches for the model that the step set out from, and not for where the step ended.
        self._sound_length, self._length = self._length, max(1.0, length)
        return None
