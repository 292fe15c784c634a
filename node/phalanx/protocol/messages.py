"""What members say to each other. peer.proto describes the fields."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from phalanx.protocol.statements import Signed

WHOLE = "float32"
"""The codec of a frame that holds the whole replica."""
FINE = "int8"
"""The codec of the most exact changes."""


class Frame(NamedTuple):
    """One sender's half-step of one round: the change since `base`.

    A frame is full if `base` is 0. It then holds the whole replica, or else the change from the initial model.
    """

    sender: str
    round: int
    sequence: int
    base: int
    until: int
    chunks: list[bytes]
    codec: str
    moments: bytes = b""
    """In some rounds, a summary of the second moment that the sender's optimiser keeps."""


class ChunkSizes(NamedTuple):
    """Lengths in bytes: of each chunk of a frame, by codec, and of a frame's `moments` if it has any."""

    codecs: dict[str, list[int]]
    moments: int = 0

    @property
    def full(self) -> list[int]:
        return self.codecs[WHOLE]

    @property
    def window(self) -> int:
        """How many frames may be on their way, or waiting to be used. Small ones are acknowledged less often."""
        return max(4, min(32, (256 << 10) // sum(self.codecs[FINE])))


@dataclass(frozen=True)
class Status:
    """A heartbeat. The fields that are left out of comparisons are not worth sending early."""

    round: int = field(default=0, compare=False)
    started: bool = False
    linked_hops: int = 0
    waiting: bool = field(default=False, compare=False)
    diverged: bool = False


class Goodbye(Enum):
    FINISHED = 1
    """It has sent its last frame, and stays for the closing."""
    STOPPING = 2
    LEAVING = 3
    DONE = 4


@dataclass(frozen=True)
class Resync:
    sender: str


@dataclass(frozen=True)
class Taken:
    sender: str
    sequence: int = field(compare=False)


@dataclass(frozen=True)
class Ping:
    number: int


@dataclass(frozen=True)
class Pong:
    number: int


@dataclass(frozen=True)
class Will:
    text: bytes


@dataclass(frozen=True)
class Want:
    model: str
    frozen: str = ""


@dataclass(frozen=True)
class Slice:
    """An outbox cuts one of any length into as many as it takes."""

    model: str
    data: bytes
    last: bool


class Proposal(NamedTuple):
    round: int
    position: int
    stride: int
    wished_steps: int
    bits: int
    step_seconds: float

    def at(self, round: int) -> int:
        """The sender's position at the start of `round`."""
        return self.position + (round - self.round) * self.stride


Control = Proposal | Status | Goodbye | Resync | Taken | Ping | Pong | Will | Want | Slice | list[Signed]
