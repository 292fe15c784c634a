"""What the launcher and a node's process say to each other over their pipe."""

from dataclasses import dataclass
from typing import Any

from phalanx.protocol.work import Event
from phalanx.store.results import Result


@dataclass(frozen=True)
class Progress:
    round: int
    done: int
    seconds_left: float | None
    started: bool
    idle: bool
    """It waits for members that are not there: before the start, or alone."""


@dataclass(frozen=True)
class Counted:
    """Training rows by member: from a node its own, and from the launcher everyone's."""

    rows: dict[str, int | None]


@dataclass(frozen=True)
class Metrics:
    values: dict[str, Any]


@dataclass(frozen=True)
class Overdue:
    """The node has been waiting for these members for some seconds."""

    members: list[str]


@dataclass(frozen=True)
class Struck:
    """Fault number `fault` is striking this node."""

    fault: int
    round: int


@dataclass(frozen=True)
class Elapsed:
    """This node has reached the round at which fault number `fault` ends."""

    fault: int


@dataclass(frozen=True)
class Failed:
    message: str


@dataclass(frozen=True)
class Heal:
    fault: int


@dataclass(frozen=True)
class GiveUp:
    """Nobody else is coming."""


Report = Counted | Progress | Metrics | Overdue | Event | Struck | Elapsed | Failed | Result
Order = Counted | Heal | GiveUp
