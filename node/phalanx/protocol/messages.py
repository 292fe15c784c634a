"""What the state machines take in and give out."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple


class Frame(NamedTuple):
    """One sender's half-step of one round: the whole replica if `base` is 0, else the change since `base`."""

    sender: str
    round: int
    sequence: int
    base: int
    chunks: list[bytes]


@dataclass(frozen=True)
class Status:
    """A heartbeat. peer.proto describes the fields. Those left out of comparisons are not worth sending early."""

    round: int = field(default=0, compare=False)
    started: bool = False
    reach: int = 0
    waiting: bool = field(default=False, compare=False)


class Goodbye(Enum):
    FINISHED = 1
    STOPPING = 2
    LEAVING = 3


@dataclass(frozen=True)
class Event:
    """Something that this node observed, about `peer` or about itself."""

    round: int
    kind: str
    peer: str | None
    reason: str


@dataclass(frozen=True)
class Decision:
    """How a round ends."""

    round: int
    frames: list[Frame]
    """To be applied to their senders' replicas, in this order."""
    present: list[str]
    """The senders whose replicas are then fit to mix."""
    virtual: dict[str, str]
    """Those of them that are virtual agents, with their hosts."""
    next_round: int
