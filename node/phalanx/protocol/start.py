"""When to begin. Nodes start in any order, and none should train before the others can hear it."""

from collections.abc import Sequence

from phalanx.protocol.membership import Member, State
from phalanx.run.config import MAX_NODES


def linked_hops(neighbours: Sequence[Member]) -> int:
    """A number of hops within which every member is known to have all its links, plus one; 0 if this one lacks some."""
    if any(member.state is State.EXPECTED for member in neighbours):
        return 0
    starting = [member for member in neighbours if member.state is State.ALIVE and not member.status.started]
    return 1 + min([MAX_NODES, *(member.status.linked_hops for member in starting)])


def under_way(neighbours: Sequence[Member], liars: int, resumed: bool) -> bool:
    """Whether the run has begun without this node. Liars alone cannot convince a node that is new to it."""
    return sum(member.status.started for member in neighbours) > (0 if resumed else liars)
