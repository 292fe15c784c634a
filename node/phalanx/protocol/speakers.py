"""Who speaks for each lost peer, as this node sees it."""

from collections.abc import Collection, Container

from phalanx.protocol import hosts
from phalanx.protocol.barrier import Barrier
from phalanx.protocol.membership import State
from phalanx.run.limits import MAX_AGE
from phalanx.run.topology import Topology


class Speakers:
    """No message can claim that a peer is lost, or a host rightful: both follow from this node's own view."""

    def __init__(self, barrier: Barrier, graph: Topology) -> None:
        self.duties: frozenset[str] = frozenset()
        """The lost peers whose agents this node should host."""
        self._barrier, self._graph = barrier, graph
        self._stood_in = False

    def review(self, hosted: Collection[str], unfit: Container[str], now: float) -> list[str]:
        """Listen to the right member for each neighbour of this node and of the agents that it is running.

        Returns the senders whose speaker has changed.
        """
        barrier, duties, changed = self._barrier, set(), []
        needed = {name for node in (barrier.name, *hosted) for name in self._graph.neighbours[node]} - {barrier.name}
        for name in barrier.sources.keys() - needed:
            del barrier.sources[name]
        for name in sorted(needed):
            speaker = name
            if self._gone(name, now) and name not in unfit:
                speaker = hosts.rightful(self._graph, name, lambda host: self._gone(host, now)) or name
            if speaker == barrier.name:
                duties.add(speaker := name)
            if barrier.listen(name, speaker):
                changed.append(name)
        self._stood_in &= bool(duties) or not self.duties
        self.duties = frozenset(duties)
        return changed

    def lost_partner(self) -> str | None:
        """The other of two sites, the first time that this node runs out of patience with its absence.

        Among more sites, one that hears nobody is likelier to be cut off itself, and an agent would only hide that.
        """
        if self._stood_in or len(self._graph.neighbours) != 2:
            return None
        self._stood_in = True
        return self._barrier.neighbours[0]

    def audience(self, sender: str) -> set[str]:
        """The members at which the neighbours of `sender` live.

        The neighbours themselves always count, because one that comes back needs frames in order to catch up.
        """
        sources, neighbours = self._barrier.sources, self._graph.neighbours[sender]
        return {*neighbours, *(sources[name].member for name in neighbours if name in sources)}

    def _gone(self, name: str, now: float) -> bool:
        barrier = self._barrier
        if name == barrier.name:
            return False
        barrier.membership.expect(name, now)
        member = barrier.membership[name]
        # At the end of a run members finish a moment apart, which is no reason to start new agents.
        long_finished = member.state is State.FINISHED and barrier.round > member.changed_round + MAX_AGE
        return long_finished or member.state in (State.LOST, State.STALLED, State.LEFT)
