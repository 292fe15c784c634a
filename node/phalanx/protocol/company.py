"""Whom a site waits for in the closing: those that it can reach, by its own links and by what others say of theirs."""

import math
from collections.abc import Callable

from phalanx.protocol.barrier import Barrier
from phalanx.protocol.board import Board
from phalanx.protocol.connections import Connections
from phalanx.protocol.membership import State
from phalanx.protocol.statements import MOST_ROLLS, Roll
from phalanx.run.topology import Topology

MOST_DIALLED = 32
"""In a run of up to this many members, a site that misses someone calls all of them directly."""
CALL_SECONDS = 4.0
"""Making a link takes no longer for a run's rounds being long."""


class Company:
    def __init__(
        self, graph: Topology, barrier: Barrier, board: Board, links: Connections, dial: Callable[[list[str]], None]
    ) -> None:
        self.linked: list[str] = []
        """The members that are being heard on a link of this site's own."""
        self._graph, self._barrier, self._board, self._links, self._dial = graph, barrier, board, links, dial
        self._rolls, self._widened = 0, math.inf

    def review(self, now: float) -> None:
        barrier = self._barrier
        linked = [
            name
            for name in sorted(self._links.open)
            if (member := barrier.membership[name]).state in (State.ALIVE, State.FINISHED)
            and now - member.heard < max(barrier.deadline.seconds, member.transfer)
        ]
        if (linked != self.linked or not self._rolls) and self._rolls < MOST_ROLLS:
            self._board.post(Roll(number=self._rolls, linked=linked))
            self._rolls += 1
        self.linked = linked
        if not set(barrier.neighbours) <= set(linked):
            self.widen(now)

    def widen(self, now: float) -> None:
        """A dead or lying member may be the only path between two others."""
        if self._widened == math.inf:
            self._widened = now
            if len(self._graph.neighbours) <= MOST_DIALLED:
                self._dial([name for name in self._graph.neighbours if name != self._barrier.name])

    def present(self, now: float) -> set[str]:
        """Without this site. A member that is out of reach, and no neighbour, gets a moment to call."""
        name, neighbours = self._barrier.name, self._graph.neighbours
        reached, frontier = {name, *self.linked}, list(self.linked)
        while frontier:
            site = frontier.pop()
            roll = self._board.latest(site, Roll)
            found = set(roll.linked if roll and site not in self._board.two_faced else ()) & neighbours.keys() - reached
            reached |= found
            frontier += found
        # Those in between may be dead, or may only say that the rest are.
        unseen = neighbours.keys() - reached - set(neighbours[name])
        if unseen and all(self._board.latest(site, Roll) for site in reached - self._board.two_faced):
            self.widen(now)
        return (reached | unseen if self.calling(now) else reached) - {name}

    def calling(self, now: float) -> bool:
        """Whether a member that has no link to this site may yet get one."""
        return now - self._widened < self.call_seconds and len(self.linked) + 1 < len(self._graph.neighbours)

    @property
    def call_seconds(self) -> float:
        return min(CALL_SECONDS, self._barrier.deadline.seconds)
