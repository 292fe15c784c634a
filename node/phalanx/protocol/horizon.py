"""When to end. Sites may have different numbers of steps, and still leave together with one model."""

from collections.abc import Iterable

from phalanx.protocol.work import ENDLESS, Step
from phalanx.run.config import Run
from phalanx.run.topology import Topology, mixing_rounds

STRETCH, OPEN_STRETCH = 10, 1000
"""Neighbours can keep a site in the run for at most this many times its own rounds.

The second is for a loop of the user's own, whose steps are usually in proportion to the site's rows.
"""
MAKE_UP = 0.2
"""A site that has missed rounds gets as many before the run ends, up to this share of the run."""


def obstacle(run: Run, name: str) -> str | None:
    """What in the run file keeps a site from training beyond its own rounds."""
    if run.privacy:
        return "more steps would spend more privacy"
    return "fill-in is off" if run.fill_in.method == "drop" or name in run.refusers else None


class Horizon:
    """The first round in which nobody trains. Frames pass it on, and the mixing-only rounds follow it.

    A neighbour's word holds only as far ahead as news takes to cross the graph. So the run stays open only while a
    live member keeps saying that it trains, and those who repeat its word cannot add to it.
    """

    def __init__(self, run: Run, graph: Topology, name: str, rounds: int | None, resume_at: int = 0) -> None:
        self.own = ENDLESS if rounds is None else rounds
        """The rounds for which this site has steps. `rounds` is None where its own loop decides."""
        self.obstacle = obstacle(run, name)
        """What keeps it from training on after those while others do, as it must if the model is not to forget it."""
        self.planned = self.own
        """The most rounds that a run file here or at a neighbour gives. No schedule is asked about a later one."""
        self._heard, self._hops, self._mixing_rounds = resume_at, graph.diameter, mixing_rounds(run, graph)
        self._open = rounds is None
        self._makes_up = not (self._open or self.obstacle or run.refusers)

    @property
    def round(self) -> int:
        return max(self.own, min(self._heard, (OPEN_STRETCH if self._open else STRETCH) * max(1, self.own)))

    @property
    def last_round(self) -> int:
        return self.round + self._mixing_rounds - 1

    def hear(self, claims: Iterable[int], round: int) -> None:
        """What the trusted neighbours said in the round before `round`."""
        self._heard = max(self._heard, min(max(claims, default=0), round + self._hops))

    def make_up(self, missed: int, round: int) -> None:
        """A site that comes back just before the end asks for a few more rounds, in which its data counts again."""
        if self._makes_up and round < self.own:
            self._heard = max(self._heard, round + min(missed, int(MAKE_UP * self.own)))

    def in_overtime(self, round: int) -> bool:
        """Whether others train in `round`, although this site's own steps have run out."""
        # Loops that end together have each heard that the others would go on for `hops` more rounds.
        return self.own <= round < self.round and self.round > self.own + self._hops * self._open

    def step(self, round: int, duties: frozenset[str] = frozenset()) -> Step | None:
        if round > self.last_round:
            return None
        trains = round < self.own or (not self.obstacle and self.in_overtime(round))
        return Step(round, trains, self.round, duties, self.planned)
