"""Which members are there: alive → suspected → lost, and back whenever they return."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from phalanx.protocol.messages import Goodbye, Status
from phalanx.run.config import Network


class State(StrEnum):
    EXPECTED = auto()
    ALIVE = auto()
    SUSPECTED = auto()
    LOST = auto()
    STALLED = auto()
    """It is heard, but it held up a round for too long. It counts as lost until it gets further."""
    FINISHED = auto()
    LEFT = auto()


class Sign(Enum):
    LINKED = auto()
    HEARD = auto()
    ADVANCED = auto()
    """It has reached a later round."""
    GONE = auto()
    """The link closed, was refused or fell silent."""
    OVERDUE = auto()
    FINISHED = auto()
    LEFT = auto()


# A pair that is not listed changes nothing. The second value is the kind of event to record, if any.
TRANSITIONS: dict[tuple[State, Sign], tuple[State, str | None]] = {
    **{(state, Sign.LINKED): (State.ALIVE, "returned") for state in State if state is not State.ALIVE},
    **{(state, Sign.LEFT): (State.LEFT, "left") for state in State if state is not State.LEFT},
    (State.EXPECTED, Sign.LINKED): (State.ALIVE, None),
    (State.EXPECTED, Sign.GONE): (State.SUSPECTED, "suspected"),
    (State.ALIVE, Sign.GONE): (State.SUSPECTED, "suspected"),
    (State.ALIVE, Sign.OVERDUE): (State.STALLED, "lost"),
    (State.ALIVE, Sign.FINISHED): (State.FINISHED, None),
    (State.SUSPECTED, Sign.HEARD): (State.ALIVE, "returned"),
    (State.SUSPECTED, Sign.OVERDUE): (State.LOST, "lost"),
    (State.LOST, Sign.HEARD): (State.ALIVE, "returned"),
    (State.STALLED, Sign.ADVANCED): (State.ALIVE, "returned"),
}
FAREWELLS = {
    Goodbye.FINISHED: (Sign.FINISHED, "it finished"),
    Goodbye.DONE: (Sign.FINISHED, "it finished"),
    Goodbye.STOPPING: (Sign.GONE, "it was stopped"),
    Goodbye.LEAVING: (Sign.LEFT, "it withdrew from the run"),
}


@dataclass
class Member:
    state: State = State.EXPECTED
    status: Status = field(default_factory=Status)
    heard: float = math.inf
    """When its silence began. Before the run starts, a member that was never heard is not yet silent."""
    changed: float = 0.0
    changed_round: int = 0
    round_trip: float | None = None
    """The shortest seen on the current link, in seconds."""
    transfer: float = 0.0
    """The seconds from the first piece of its latest frame to the last so far."""
    received: int = 0
    """The bytes of frames that it has sent in this node's current round."""
    waited: float = 0.0
    """The seconds for which this node has waited for it, in all."""


def all_diverged(neighbours: Sequence[Member]) -> bool:
    """Whether none has a sound model to return to. Absence alone does not show that."""
    heard = [each for each in neighbours if each.status.diverged or each.state is State.ALIVE]
    return all(each.status.diverged for each in heard) and bool(heard or not neighbours)


class Membership:
    """This node's own view of the members that it needs. No other member's opinion enters it."""

    def __init__(self, names: Iterable[str], network: Network, record: Callable[[str, str, str], None]) -> None:
        self.members = {name: Member() for name in names}
        self.changes = 0
        """Counts transitions and new members, so that others can tell when to look again."""
        self._network = network
        self._record = record

    def __getitem__(self, name: str) -> Member:
        return self.members[name]

    def expect(self, name: str, now: float) -> None:
        """From now on this member is needed, and has one deadline to appear."""
        self.changes += name not in self.members
        member = self.members.setdefault(name, Member())
        member.heard = min(member.heard, now)

    def observe(self, name: str, sign: Sign, reason: str, now: float, round: int) -> None:
        member = self.members[name]
        if sign is Sign.HEARD or sign is Sign.LINKED:
            member.heard = now
        if transition := TRANSITIONS.get((member.state, sign)):
            member.state, kind = transition
            member.changed, member.changed_round = now, round
            self.changes += 1
            if kind:
                self._record(kind, name, reason)

    def tick(self, now: float, round: int, deadline: float) -> None:
        """Notice silence that has lasted `deadline` seconds, and suspicion that has lasted long enough."""
        for name, member in self.members.items():
            if member.state in (State.ALIVE, State.EXPECTED):
                # On a link that is kept full, TCP itself can pause for seconds after a loss.
                if now - member.heard >= max(deadline, member.transfer):
                    self.observe(name, Sign.GONE, f"silent for {now - member.heard:.1f} s", now, round)
            elif member.state is State.SUSPECTED:
                rounds, seconds = round - member.changed_round, now - member.changed
                if rounds >= self._network.lost_after_rounds or seconds >= self._network.lost_after_seconds:
                    self.observe(name, Sign.OVERDUE, f"gone for {rounds} rounds and {seconds:.1f} s", now, round)
