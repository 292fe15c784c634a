"""How long to wait, and for whom."""

from collections import deque
from dataclasses import dataclass
from statistics import median_high

MIN_DEADLINE = 2.0
DEADLINE_ROUNDS = 4
"""The adaptive deadline is this many typical rounds."""
EXTENSION = 3
"""A member that is itself held up is waited for this many times as long."""
SLOWEST_LINK = 10_000
"""Bytes a second. Each byte of a frame that arrives lengthens the wait for it as if the link were this slow."""
MAX_ROUND_TRIP = 0.5
"""Seconds of network delay that are never held against a neighbour."""

JITTER = 0.005
LATE_SECONDS = 0.3
LATE_ROUNDS = 5
KEEP_UP_LAG = 2
KEEP_UP_ROUNDS = 5
FORGIVEN_PER_SECOND = 0.1


class Deadline:
    """A fixed timeout, or one that follows the length of recent rounds and of the current one's parts."""

    def __init__(self, fixed: float | None) -> None:
        self.work = 0.0
        """The seconds that this node's own work took in the current round, as its neighbours' is likely to."""
        self.transfer = 0.0
        """The seconds that the median member's latest frame has been taking to arrive."""
        self._fixed = fixed
        self._recent: deque[float] = deque([0.0], maxlen=5)

    @property
    def seconds(self) -> float:
        return self._fixed or max(
            MIN_DEADLINE, DEADLINE_ROUNDS * max(self.work, self.transfer, median_high(self._recent))
        )

    def note_round(self, seconds: float) -> None:
        self._recent.append(seconds)


@dataclass
class Punctuality:
    """Whether one neighbour is worth waiting for."""

    awaited: bool = True
    excess: float = 0.0
    """Seconds of delay beyond the allowance. Punctual rounds pay it off, so jitter does not add up."""
    worst: float = 0.0
    """The largest single part of `excess`. One stall, however long, is not lateness."""
    late_rounds: int = 0
    streak: int = 0
    owed: float = 0.0
    """Seconds that waiting for it has wasted, as of `owed_at`."""
    owed_at: float = 0.0

    def note_delay(self, delay: float, allowance: float) -> bool:
        """Its frame came `delay` seconds after the median neighbour's. True if it is persistently late."""
        over = delay - allowance - JITTER
        self.excess = max(0.0, self.excess + over)
        self.worst, self.late_rounds = (max(self.worst, over), self.late_rounds + (over > 0)) if self.excess else (0, 0)
        return self.excess - self.worst >= LATE_SECONDS and self.late_rounds >= LATE_ROUNDS

    def stop_waiting(self, wasted: float, now: float) -> None:
        self.owed, self.owed_at = self._owed(now) + self.excess + wasted, now
        self.awaited, self.excess, self.worst, self.late_rounds, self.streak = False, 0.0, 0.0, 0, 0

    def note_lag(self, lag: int, deadline: float, now: float) -> bool:
        """Its newest frame is `lag` rounds old. True if it has earned being waited for again.

        One stall is forgiven at once and more only slowly, so a neighbour that stalls on purpose
        wastes about a tenth of the time at most.
        """
        self.streak = self.streak + 1 if lag <= KEEP_UP_LAG else 0
        self.awaited = self.streak >= KEEP_UP_ROUNDS and self._owed(now) <= 1.25 * deadline
        return self.awaited

    def _owed(self, now: float) -> float:
        return max(0.0, self.owed - FORGIVEN_PER_SECOND * (now - self.owed_at))
