"""A site's privacy budget under DP-SGD, kept across restarts."""

import json
import warnings
from pathlib import Path

from phalanx.errors import PhalanxError
from phalanx.learning.algorithms.private import PrivateDsgd
from phalanx.store import files

BLOCK = 50
"""Steps are written down this many at a time, before they are taken. A crash can only overstate ε."""


class Ledger:
    def __init__(self, learner: PrivateDsgd, path: Path | None) -> None:
        self._learner, self._path = learner, path
        self._earlier: list[tuple[float, float, int]] = []
        """Noise multiplier, sampling rate and steps, for each earlier process."""
        self._steps = self._written = 0
        if path and path.exists():
            try:
                self._earlier = [(noise, rate, steps) for noise, rate, steps in json.loads(path.read_bytes())["spent"]]
            except (ValueError, KeyError, TypeError):
                raise PhalanxError(f"{path} is damaged, so the privacy already spent is unknown") from None

    def spend(self) -> None:
        """Call it before each round's step. Raises OSError rather than let a step go unrecorded."""
        self._steps += self._learner.steps
        if self._steps > self._written:
            self._write(self._steps + BLOCK)

    def close(self) -> float:
        """Write down the exact count, and return ε at the run's δ."""
        from opacus.accountants import RDPAccountant

        self._write(self._steps)
        accountant = RDPAccountant()
        accountant.history = self._history(self._steps)
        with warnings.catch_warnings(action="ignore"):  # That a wider search might find a slightly smaller ε.
            return float(accountant.get_epsilon(self._learner.privacy.delta))

    def _history(self, steps: int) -> list[tuple[float, float, int]]:
        now = (self._learner.privacy.noise_multiplier, self._learner.rate, steps)
        return [*self._earlier, now] if steps else self._earlier

    def _write(self, steps: int) -> None:
        if self._path:
            files.write_json(self._path, {"format": 1, "spent": self._history(steps)})
        self._written = steps
