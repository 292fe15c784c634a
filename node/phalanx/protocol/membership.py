"""Which members are there: alive → suspected → lost, and back whenever they return."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from phalanx.protocol.messages import Status
from phalanx.run.config import Network


class State(StrEnum):
    EXPECTED = auto()
    ALIVE = auto()
    SUSPECTED = auto()
    LOST = auto()
    FINISHED = auto()
    LEFT = auto()


class Sign(Enum):
    HEARD = auto()
    """A link opened, or a message came."""
    GONE = auto()
    """The link closed, was refused or fell silent."""
    OVERDUE = auto()
    FINISHED = auto()
    LEFT = auto()


# A pair that is not listed changes nothing. The second value is the kind of event to record, if any.
TRANSITIONS: dict[tuple[State, Sign], tuple[State, str | None]] = {
    (State.EXPECTED, Sign.HEARD): (State.ALIVE, None),
    (State.EXPECTED, Sign.GONE): (State.SUSPECTED, "suspected"),
    (State.ALIVE, Sign.GONE): (State.SUSPECTED, "suspected"),
    (State.ALIVE, Sign.FINISHED): (State.FINISHED, None),
    (State.SUSPECTED, Sign.HEARD): (State.ALIVE, "returned"),
    (State.SUSPECTED, Sign.OVERDUE): (State.LOST, "lost"),
    (State.LOST, Sign.HEARD): (State.ALIVE, "returned"),
    (State.FINISHED, Sign.HEARD): (State.ALIVE, "returned"),
    (State.LEFT, Sign.HEARD): (State.ALIVE, "returned"),
    **{(state, Sign.LEFT): (State.LEFT, "left") for state in State if state is not State.LEFT},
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


class Membership:
    """This node's own view of the members that it needs. No other member's opinion enters it."""

    def __init__(self, names: Iterable[str], network: Network, record: Callable[[str, str, str], None]) -> None:
        self.members = {name: Member() for name in names}
        self._network = network
        self._record = record

    def __getitem__(self, name: str) -> Member:
        return self.members[name]

    def expect(self, name: str, now: float) -> None:
        """From now on this member is needed, and has one deadline to appear."""
        member = self.members.setdefault(name, Member())
        member.heard = min(member.heard, now)

    def observe(self, name: str, sign: Sign, reason: str, now: float, round: int) -> None:
        member = self.members[name]
        if sign is Sign.HEARD:
            member.heard = now
        if transition := TRANSITIONS.get((member.state, sign)):
            member.state, kind = transition
            member.changed, member.changed_round = now, round
            if kind:
                self._record(kind, name, reason)

    def tick(self, now: float, round: int, deadline: float) -> None:
        """Notice silence that has lasted `deadline` seconds, and suspicion that has lasted long enough."""
        for name, member in self.members.items():
            if member.state in (State.ALIVE, State.EXPECTED) and now - member.heard >= deadline:
                self.observe(name, Sign.GONE, f"silent for {now - member.heard:.1f} s", now, round)
            elif member.state is State.SUSPECTED:
                rounds, seconds = round - member.changed_round, now - member.changed
                if rounds >= self._network.lost_after_rounds or seconds >= self._network.lost_after_seconds:
                    self.observe(name, Sign.OVERDUE, f"gone for {rounds} rounds and {seconds:.1f} s", now, round)
