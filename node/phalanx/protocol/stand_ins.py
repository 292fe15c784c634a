"""Who speaks for each lost peer, as this node sees it."""

from collections.abc import Callable, Collection

from phalanx.protocol import hosts
from phalanx.protocol.membership import State
from phalanx.protocol.rounds import MAX_AGE, Rounds
from phalanx.run.topology import Topology


class StandIns:
    """No message can claim that a peer is lost, or a host rightful: both follow from this node's own view."""

    def __init__(self, rounds: Rounds, graph: Topology, allowed: Callable[[str], bool]) -> None:
        self.duties: frozenset[str] = frozenset()
        """The lost peers whose agents this node should host."""
        self._rounds, self._graph, self._allowed = rounds, graph, allowed

    def review(self, hosted: Collection[str]) -> None:
        """Listen to the right member for each neighbour of this node and of the agents that it is running."""
        rounds, duties = self._rounds, set()
        needed = {name for node in (rounds.name, *hosted) for name in self._graph.neighbours[node]} - {rounds.name}
        for name in rounds.sources.keys() - needed:
            del rounds.sources[name]
        for name in sorted(needed):
            rounds.membership.expect(name, rounds.clock)
            speaker = name
            if rounds.membership[name].state is State.LOST and self._allowed(name):
                speaker = hosts.rightful(self._graph, name, self._gone) or name
            if speaker == rounds.name:
                duties.add(speaker := name)
            rounds.listen(name, speaker)
        self.duties = frozenset(duties)

    def audience(self, sender: str) -> set[str]:
        """The members at which the neighbours of `sender` live."""
        sources = self._rounds.sources
        return {sources[name].member for name in self._graph.neighbours[sender] if name in sources}

    def _gone(self, name: str) -> bool:
        rounds = self._rounds
        if name == rounds.name:
            return False
        rounds.membership.expect(name, rounds.clock)
        member = rounds.membership[name]
        # At the end of a run hosts finish a moment apart, which is no reason to start new agents.
        long_finished = member.state is State.FINISHED and rounds.round > member.changed_round + MAX_AGE
        return long_finished or member.state in (State.LOST, State.LEFT)
