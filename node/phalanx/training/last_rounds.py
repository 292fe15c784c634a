"""Keeping the model as it is when a neighbour dies just before the end.

Steps without that neighbour would forget its data, and no agent could start in time to bring it back.
"""

import math
from collections.abc import Callable, Container, Set

from phalanx.protocol.work import Event, Step

SHARE, FEWEST_ROUNDS, MOST_ROUNDS = 0.2, 3, 50
"""An agent needs some 50 rounds to start and make up for the wait. Beyond SHARE of a run, the steps are worth more."""
SHORTEST_RUN = 20


class LastRounds:
    """Only where all sites hear each other. Elsewhere the others would train on, and forget those that rest as well."""

    def __init__(self, complete: bool, record: Callable[[Event], None]) -> None:
        self._complete, self._record = complete, record
        self._gone: Set[str] = frozenset()
        self._since = 0

    def review(self, step: Step, present: Set[str], heard: Container[str]) -> bool:
        """Whether this round's steps are to be dropped, because one who was `present` in the last is not `heard`."""
        if self._gone:
            self._gone = {name for name in self._gone if name not in heard}
            return False
        left, gone = step.horizon - step.round, {name for name in present if name not in heard}
        near = 0 < left <= min(MOST_ROUNDS, max(FEWEST_ROUNDS, math.ceil(SHARE * step.horizon)))
        if not (gone and near and self._complete and step.trains and step.horizon >= SHORTEST_RUN):
            return False
        self._gone, self._since = gone, step.round
        reason = f"{' and '.join(sorted(gone))} went {left} rounds before the end, so those rounds only mix"
        self._record(Event(step.round, "cut-short", None, reason))
        return True

    def allow(self, step: Step) -> Step:
        return step._replace(trains=False, horizon=self._since) if self._gone else step
