"""The course of a run at one node: which round comes next, and what it is to do in it."""

from collections.abc import Callable, Mapping

from phalanx.protocol import cadence, catch_up
from phalanx.protocol.cadence import Cadence
from phalanx.protocol.horizon import Horizon
from phalanx.protocol.work import Step


class Course:
    """`cadence` is None unless the run file gives `steps`. The simulator follows one Course for all its nodes."""

    def __init__(
        self, horizon: Horizon, cadence: Cadence | None, round: int, record: Callable[[str, str | None, str], None]
    ) -> None:
        self.horizon, self.cadence, self.round, self._record = horizon, cadence, round, record
        self._overtime = False
        if cadence:
            cadence.follow_script(round)
            horizon.own = round + cadence.rounds_left

    def step(self, duties: frozenset[str] = frozenset()) -> Step | None:
        """None after the last round."""
        horizon = self.horizon
        if not self._overtime and horizon.in_overtime(self.round):
            self._overtime, sequel = True, "trains on with them"
            if horizon.obstacle:
                sequel = f"only mixes, and the model may forget its data ({horizon.obstacle})"
            self._record("overtime", None, f"its {horizon.own} rounds are over but others go on, so it {sequel}")
        step = horizon.step(self.round, duties)
        return self.cadence.complete(step) if step and self.cadence else step

    def advance(self, wanted: int, claims: Mapping[str, int], liars: int, adopts: bool) -> None:
        """Go on to round `wanted`. `claims` are the horizons that trusted neighbours gave in the round just over."""
        horizon, round = self.horizon, self.round
        if self.cadence and self.cadence.rounds_left:
            if self.cadence.advance(round, wanted, claims, liars) and self.cadence.choice:
                self._record("cadence", None, cadence.explain(self.cadence.choice))
            horizon.own = wanted + self.cadence.rounds_left
        horizon.hear(claims.values(), wanted)
        if adopts:
            horizon.make_up(wanted - round, wanted)
            self._record("adopted", None, catch_up.explain(wanted - round))
        # A jump never skips the last round, in which this node meets the others' final frames.
        self.round = max(round + 1, min(wanted, horizon.last_round))
