"""A site's privacy budget under DP-SGD, kept across restarts."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from phalanx.errors import PhalanxError
from phalanx.learning.algorithms.private import Private
from phalanx.learning.privacy import accounting
from phalanx.learning.privacy.accounting import History, Spending
from phalanx.store import files

BLOCK = 50
"""Steps are written down before they are taken, at most this many ahead. A crash can only overstate ε."""


class Stored(BaseModel):
    format: Literal[1]
    spent: list[
        tuple[
            Annotated[float, Field(gt=0, allow_inf_nan=False)],
            Annotated[float, Field(gt=0, le=1)],
            Annotated[int, Field(ge=0)],
        ]
    ]


class Ledger:
    def __init__(self, learner: Private, path: Path | None) -> None:
        """Reads what earlier processes spent, and allows `learner` only the steps that its budget has left."""
        self._learner, self._path = learner, path
        self._earlier: dict[tuple[float, float], int] = {}
        """The steps taken at each noise multiplier and sampling rate."""
        self._steps = self._written = 0
        if path and path.exists():
            try:
                stored = Stored.model_validate_json(path.read_bytes())
            except ValidationError:
                raise PhalanxError(f"{path} is damaged, so the privacy already spent is unknown") from None
            for noise, rate, steps in stored.spent:
                self._earlier[noise, rate] = self._earlier.get((noise, rate), 0) + steps
        if budget := learner.privacy.epsilon:
            learner.steps_left = accounting.most_steps(lambda more: self._epsilon(more) <= budget, learner.plan.steps)

    def statement(self) -> list[str]:
        """What a site is shown before anything leaves it."""
        earlier = [f"privacy: earlier starts have already spent ε = {self._epsilon(0):.3g}"] if self._earlier else []
        return self._learner.statement() + earlier

    def spend(self) -> bool:
        """Call it before each round's step. False if the budget does not allow one.

        Raises OSError rather than let a step go unrecorded.
        """
        learner = self._learner
        if learner.exhausted:
            return False
        self._steps += learner.steps
        if self._steps > self._written:
            # What a crash would waste is kept to a small part of the run, and within the budget.
            self._write(self._steps + int(min(BLOCK, learner.plan.steps // 50, learner.steps_left - learner.steps)))
        return True

    def close(self) -> float:
        """Write down the exact count, and return ε at the run's δ."""
        self._write(self._steps)
        return self._epsilon(self._steps)

    def _epsilon(self, steps: int) -> float:
        return accounting.epsilon(self._history(steps), self._learner.privacy.delta)

    def _history(self, steps: int) -> History:
        now = self._learner.plan[:2]
        spent = self._earlier | {now: self._earlier.get(now, 0) + steps}
        return tuple(Spending(noise, rate, count) for (noise, rate), count in spent.items() if count)

    def _write(self, steps: int) -> None:
        if self._path:
            files.write_json(self._path, {"format": 1, "spent": self._history(steps)})
        self._written = steps
